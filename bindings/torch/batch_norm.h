#pragma once

#include "views.h"

// Batch norm's steps, for operators that take several in one call. A tensor's last axis has the
// channels, and all its others are rows.

namespace hotlayers::bindings {

/// Of `input` it takes only the shape, the type and the device.
Tensor batch_norm_coefficients_op(const Tensor& input, const Optional& sums, const Optional& rows,
                                  const Optional& weight, const Optional& bias,
                                  const Optional& running_mean, const Optional& running_variance,
                                  const Optional& batches, double epsilon,
                                  std::optional<double> momentum, int64_t flags);

Tensor batch_norm_apply_op(const Tensor& input, const Tensor& coefficients,
                           const Optional& residual, bool relu, int64_t flags);

/// Returns the sums, then the gradients whose types are given, then with an output the residual's.
Tensors batch_norm_grad_sums_op(const Tensor& input, const Tensor& coefficients,
                                const Tensor& output_grad, const Optional& output, bool relu,
                                Wanted weight_type, Wanted bias_type, int64_t flags);

Tensor batch_norm_backward_op(const Tensor& input, const Tensor& coefficients,
                              const Tensor& output_grad, const Optional& grad_sums,
                              const Optional& rows, bool relu, int64_t flags);

}  // namespace hotlayers::bindings
