#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/tensor.h>

#include <cstddef>
#include <optional>

// LayerNorm and RMSNorm over the rows of a [rows, width] matrix.
//
// Views may have any strides. Each may be float16, bfloat16 or float32, whatever the others are,
// and the work is done in float32. If the input is float64, so is everything else. An output may be
// the very same view as an input, and may not overlap one in any other way.

namespace hotlayers {

enum class Norm {
  /// (x - mean) / sqrt(variance + epsilon)
  kLayer,
  /// x / sqrt(mean of x squared + epsilon). Its mean counts as 0.
  kRms,
};

/// output = norm(input + residual) * weight + bias
struct NormalizeArgs {
  Norm kind = Norm::kLayer;
  ConstTensorView input;
  TensorView output;
  /// [width]
  std::optional<ConstTensorView> weight, bias;
  double epsilon = 1e-5;

  /// The sum is rounded before it is normalised: to the type of both terms, or to float32 if they
  /// differ. `sum` receives it, and must have that type.
  std::optional<ConstTensorView> residual;
  std::optional<TensorView> sum;

  /// [rows], contiguous, of the type that the work is done in.
  std::optional<TensorView> mean, inverse_deviation;
};

HOTLAYERS_API void normalize(const Context& context, const NormalizeArgs& args);

/// Reads no data, so the pointers may be null.
HOTLAYERS_API size_t normalize_workspace(const Context& context, const NormalizeArgs& args);

struct NormalizeBackwardArgs {
  Norm kind = Norm::kLayer;
  /// What was normalised: the sum, if there was a residual.
  ConstTensorView input;
  ConstTensorView output_grad;
  std::optional<ConstTensorView> weight;
  /// From the forward pass. RMSNorm needs no mean.
  std::optional<ConstTensorView> mean;
  ConstTensorView inverse_deviation;
  /// What reached the sum by other ways than the output.
  std::optional<ConstTensorView> sum_grad;

  /// Each is overwritten. The first two get the same values, each in its own type.
  std::optional<TensorView> input_grad, residual_grad, weight_grad, bias_grad;
};

HOTLAYERS_API void normalize_backward(const Context& context, const NormalizeBackwardArgs& args);

/// Reads no data, so the pointers may be null.
HOTLAYERS_API size_t normalize_backward_workspace(const Context& context,
                                                  const NormalizeBackwardArgs& args);

}  // namespace hotlayers
