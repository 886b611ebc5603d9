#pragma once

#include <hotlayers/batch_norm.h>
#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

// Dense convolution, with the parts of batch norm that can ride along. batch_norm.h has the rest.
//
// Images are [batch, height, width, channels], in float16, bfloat16, float32 or float64. Views may
// have any strides. All but contiguous images with a multiple of 8 channels cost a copy.

namespace hotlayers {

/// Each pair is {height, width}.
struct Conv2dOptions {
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 2> padding{0, 0};
  std::array<int64_t, 2> dilation{1, 1};
  int64_t groups = 1;
};

/// Turns the input into relu(input * scale + shift) as it is loaded. Padding stays zero.
struct Conv2dPrologue {
  /// [Cin], contiguous. float64 for a float64 input, and otherwise float32.
  ConstTensorView scale, shift;
};

/// output = relu(batch_norm(scale * convolution + shift) + residual)
struct Conv2dArgs {
  ConstTensorView input;
  /// [Cout, kernel height, kernel width, Cin / groups], of any floating type. It is rounded to the
  /// input's.
  ConstTensorView weight;
  /// It has the input's type, and the shape that conv2d_output_shape gives.
  TensorView output;
  Conv2dOptions options;
  std::optional<Conv2dPrologue> prologue;

  /// [Cout], of any floating type. A bias is a shift.
  std::optional<ConstTensorView> scale, shift;
  /// Like the output, and it may be the very same view.
  std::optional<ConstTensorView> residual;
  bool relu = false;
  /// float64 [2, Cout]: receives each output channel's sum and sum of squares.
  std::optional<TensorView> sums;
  /// It folds into the scale and the shift, at no cost.
  std::optional<FrozenBatchNorm> batch_norm;
};

HOTLAYERS_API Dims conv2d_output_shape(const Dims& input, const Dims& weight,
                                       const Conv2dOptions& options);

HOTLAYERS_API void conv2d(const Context& context, const Conv2dArgs& args);

/// Reads no data, so the pointers may be null. A null pointer counts as aligned.
HOTLAYERS_API size_t conv2d_workspace(const Context& context, const Conv2dArgs& args);

/// The batch norm after a convolution, as batch_norm_backward takes it.
struct Conv2dBatchNorm {
  /// The convolution's output, contiguous.
  ConstTensorView input;
  ConstTensorView coefficients;
  bool relu = false;
  std::optional<ConstTensorView> grad_sums;
  RowCount rows = -1;
};

/// The gradients of a convolution without an epilogue. Each is computed only if given.
struct Conv2dBackwardArgs {
  /// As in the forward pass.
  ConstTensorView input;
  ConstTensorView weight;
  ConstTensorView output_grad;
  Conv2dOptions options;
  std::optional<Conv2dPrologue> prologue;

  /// Like the input. With a prologue, it is the gradient of the prologue's result.
  std::optional<TensorView> input_grad;
  /// Adds to what `input_grad` holds.
  bool accumulate = false;
  /// Shaped like the weight, of any floating type.
  std::optional<TensorView> weight_grad;

  /// With it, `output_grad` is the norm's, and contiguous, and batch_norm_backward is done here.
  std::optional<Conv2dBatchNorm> batch_norm;
};

HOTLAYERS_API void conv2d_backward(const Context& context, const Conv2dBackwardArgs& args);
HOTLAYERS_API size_t conv2d_backward_workspace(const Context& context,
                                               const Conv2dBackwardArgs& args);

}  // namespace hotlayers
