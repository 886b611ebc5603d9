#include <hotlayers/batch_norm.h>
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "boxed.h"
#include "flattener.h"
#include "image_batch_norm.h"
#include "views.h"

// Batch norm's steps. A tensor's last axis has the channels, and all its others are rows.

namespace hotlayers::bindings {
namespace {

constexpr const char* kOp = "batch_norm";

Tensor batch_norm_sums_op(const Tensor& input, int64_t flags) {
  Flattener flat(kOp, input, 1);
  Call call({kOp, "input"}, input, flags);
  Tensor sums = new_tensor(input, {2, flat.row()[0]}, ScalarType::Double);
  const BatchNormSumsArgs args{flat.matrix("input", input), view_of({kOp, "sums"}, sums)};
  batch_norm_sums(call.with_workspace(batch_norm_sums_workspace(call.context(), args)), args);
  return sums;
}

/// Of `input` it takes only the shape, the type and the device.
Tensor batch_norm_coefficients_op(const Tensor& input, const Optional& sums, const Optional& rows,
                                  const Optional& weight, const Optional& bias,
                                  const Optional& running_mean, const Optional& running_variance,
                                  const Optional& batches, double epsilon,
                                  std::optional<double> momentum, int64_t flags) {
  const bool is_double = input.scalar_type() == ScalarType::Double;
  Tensor coefficients = new_tensor(input, {4, Flattener(kOp, input, 1).row()[0]},
                                   is_double ? ScalarType::Double : ScalarType::Float);
  batch_norm_coefficients(Call({kOp, "input"}, input, flags).context(),
                          {.sums = view_of({kOp, "sums"}, sums),
                           .rows = rows_of(input, rows),
                           .coefficients = view_of({kOp, "coefficients"}, coefficients),
                           .weight = view_of({kOp, "weight"}, weight),
                           .bias = view_of({kOp, "bias"}, bias),
                           .running_mean = view_of({kOp, "running_mean"}, running_mean),
                           .running_variance = view_of({kOp, "running_var"}, running_variance),
                           .epsilon = epsilon,
                           .momentum = momentum,
                           .batches = view_of({kOp, "num_batches_tracked"}, batches)});
  return coefficients;
}

Tensor batch_norm_apply_op(const Tensor& input, const Tensor& coefficients,
                           const Optional& residual, bool relu, int64_t flags, int64_t activation,
                           double negative_slope) {
  Flattener flat(kOp, input, 1);
  Tensor output = new_like(input);
  batch_norm_apply(Call({kOp, "input"}, input, flags).context(),
                   {.input = flat.matrix("input", input),
                    .coefficients = view_of({kOp, "coefficients"}, coefficients),
                    .output = flat.matrix("output", output),
                    .residual = flat.matrix("residual", residual),
                    .relu = relu,
                    .activation = activation_of(activation, negative_slope)});
  return output;
}

/// Returns the sums, then the gradients whose types are given, then with an output the residual's.
Tensors batch_norm_grad_sums_op(const Tensor& input, const Tensor& coefficients,
                                const Tensor& output_grad, const Optional& output, bool relu,
                                Wanted weight_type, Wanted bias_type, int64_t flags,
                                int64_t activation, double negative_slope) {
  Flattener flat(kOp, input, 1);
  Call call({kOp, "input"}, input, flags);
  Tensors results{new_tensor(coefficients, {2, flat.row()[0]})};
  BatchNormGradSumsArgs args{.input = flat.matrix("input", input),
                             .coefficients = view_of({kOp, "coefficients"}, coefficients),
                             .output_grad = flat.matrix("output_grad", output_grad),
                             .relu = relu,
                             .output = flat.matrix("output", output),
                             .grad_sums = view_of({kOp, "grad_sums"}, results[0]),
                             .activation = activation_of(activation, negative_slope)};
  const auto gradient = [&](Wanted type) -> Optional {
    if (!type) return std::nullopt;
    return results.emplace_back(new_tensor(input, {flat.row()[0]}, type));
  };
  args.weight_grad = view_of({kOp, "weight_grad"}, gradient(weight_type));
  args.bias_grad = view_of({kOp, "bias_grad"}, gradient(bias_type));
  if (output)
    args.residual_grad = flat.matrix("residual_grad", results.emplace_back(new_like(input)));
  batch_norm_grad_sums(call.with_workspace(batch_norm_grad_sums_workspace(call.context(), args)),
                       args);
  return results;
}

Tensor batch_norm_backward_op(const Tensor& input, const Tensor& coefficients,
                              const Tensor& output_grad, const Optional& grad_sums,
                              const Optional& rows, bool relu, int64_t flags, int64_t activation,
                              double negative_slope) {
  Flattener flat(kOp, input, 1);
  Tensor input_grad = new_like(input);
  batch_norm_backward(Call({kOp, "input"}, input, flags).context(),
                      {.input = flat.matrix("input", input),
                       .coefficients = view_of({kOp, "coefficients"}, coefficients),
                       .output_grad = flat.matrix("output_grad", output_grad),
                       .relu = relu,
                       .grad_sums = view_of({kOp, "grad_sums"}, grad_sums),
                       .rows = rows_of(input, rows),
                       .input_grad = flat.matrix("input_grad", input_grad),
                       .activation = activation_of(activation, negative_slope)});
  return input_grad;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def("batch_norm_sums(Tensor input, int flags) -> Tensor");
  m.def(
      "batch_norm_coefficients(Tensor input, Tensor? sums, Tensor? rows, Tensor? weight,"
      " Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches,"
      " float epsilon, float? momentum, int flags) -> Tensor");
  m.def(
      "batch_norm_apply(Tensor input, Tensor coefficients, Tensor? residual, bool relu, int flags,"
      " int activation=0, float negative_slope=0.) -> Tensor");
  m.def(
      "batch_norm_grad_sums(Tensor input, Tensor coefficients, Tensor output_grad, Tensor? output,"
      " bool relu, ScalarType? weight_type, ScalarType? bias_type, int flags,"
      " int activation=0, float negative_slope=0.) -> Tensor[]");
  m.def(
      "batch_norm_backward(Tensor input, Tensor coefficients, Tensor output_grad,"
      " Tensor? grad_sums, Tensor? rows, bool relu, int flags, int activation=0,"
      " float negative_slope=0.) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("batch_norm_sums", boxed<&batch_norm_sums_op>);
  m.impl("batch_norm_coefficients", boxed<&batch_norm_coefficients_op>);
  m.impl("batch_norm_apply", boxed<&batch_norm_apply_op>);
  m.impl("batch_norm_grad_sums", boxed<&batch_norm_grad_sums_op>);
  m.impl("batch_norm_backward", boxed<&batch_norm_backward_op>);
}

}  // namespace hotlayers::bindings
