#pragma once

#include <hotlayers/batch_norm.h>

#include <cstdint>
#include <optional>

#include "views.h"

// Batch norm's steps on channels-last images in torch's own shape, [N, C, H, W]. A model is often
// bound by the host, so an operator runs all the steps of a pass in one call.

namespace hotlayers::bindings {

/// The kind is numbered as in the C++ API, which refuses one that it does not know.
BatchNormActivation activation_of(int64_t kind, double negative_slope);

/// Shows torch's [N, C, H, W] as [N, H, W, C].
TensorView channels_last(Name name, const Tensor& tensor);

/// The tensors and options of torch's module.
struct NormState {
  Optional weight, bias, running_mean, running_variance, batches;
  double epsilon;
  std::optional<double> momentum;
};

/// For images like `input`. With their sums, it updates the running averages.
Tensor find_coefficients(const Context& context, const Tensor& input, const Optional& sums,
                         const NormState& norm);

Tensor apply_coefficients(const Context& context, const Tensor& input, const Tensor& coefficients,
                          const Optional& residual, BatchNormActivation activation);

/// What the backward pass needs of the forward pass.
struct SavedNorm {
  Tensor input, coefficients;
  /// Kept for a ReLU after a residual.
  Optional output;
  BatchNormActivation activation;
  bool from_batch;
};

/// What the first step of the backward pass leaves for the second.
struct SummedGradients {
  Tensor sums;
  /// After a residual, this is from before the ReLU, and no activation is left.
  Tensor output_grad;
  BatchNormActivation activation;
};

/// Appends the gradients whose types are given to `results`, and with an output the residual's.
SummedGradients sum_gradients(Call& call, const SavedNorm& saved, const Tensor& output_grad,
                              Wanted weight_type, Wanted bias_type, Tensors& results);

Tensor input_gradient(const Context& context, const SavedNorm& saved, const SummedGradients& found);

}  // namespace hotlayers::bindings
