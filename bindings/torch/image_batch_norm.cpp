#include "image_batch_norm.h"

#include <hotlayers/error.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "boxed.h"

namespace hotlayers::bindings {
namespace {

constexpr const char* kOp = "batch_norm";

/// Shows images of the input's shape as [pixels, channels].
TensorView pixels_of(const char* name, const Tensor& images, const Tensor& input) {
  check_shape(kOp, name, images, sizes_of(input));
  const TensorView view = channels_last({kOp, name}, images);
  const int64_t pixels = view.shape[0] * view.shape[1] * view.shape[2];
  const int64_t channels = view.shape[3];
  const Dims steps = contiguous_strides(view.shape);
  for (int axis = 0; axis < 4; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != steps[axis] && pixels * channels > 0) {
      throw InvalidArgument(Name(kOp, name).text() + " has other strides, expected channels-last");
    }
  }
  return {view.data, view.dtype, view.device, {pixels, channels}, {channels, 1}};
}

Tensor new_images_like(const Tensor& input) {
  return new_images(input, channels_last({kOp, "input"}, input).shape);
}

/// Returns the output and the coefficients.
std::tuple<Tensor, Tensor> forward_op(const Tensor& input, const Optional& residual,
                                      const Optional& weight, const Optional& bias,
                                      const Optional& running_mean,
                                      const Optional& running_variance, const Optional& batches,
                                      bool from_batch, double epsilon,
                                      std::optional<double> momentum, int64_t activation,
                                      double negative_slope, int64_t flags) {
  Call call({kOp, "input"}, input, flags);
  Optional sums;
  if (from_batch) {
    const TensorView rows = pixels_of("input", input, input);
    sums = new_tensor(input, {2, rows.shape[1]}, ScalarType::Double);
    const BatchNormSumsArgs args{rows, view_of({kOp, "sums"}, *sums)};
    batch_norm_sums(call.with_workspace(batch_norm_sums_workspace(call.context(), args)), args);
  }
  const NormState norm{weight, bias, running_mean, running_variance, batches, epsilon, momentum};
  const Tensor coefficients = find_coefficients(call.context(), input, sums, norm);
  const BatchNormActivation last = activation_of(activation, negative_slope);
  return {apply_coefficients(call.context(), input, coefficients, residual, last), coefficients};
}

/// Returns the gradients of `sum_gradients`, and then the input's if it is wanted.
Tensors backward_op(const Tensor& input, const Tensor& coefficients, const Tensor& output_grad,
                    const Optional& output, bool wants_input, Wanted weight_type, Wanted bias_type,
                    bool from_batch, int64_t activation, double negative_slope, int64_t flags) {
  Call call({kOp, "input"}, input, flags);
  const SavedNorm saved{input, coefficients, output, activation_of(activation, negative_slope),
                        from_batch};
  Tensors results;
  const auto found = sum_gradients(call, saved, output_grad, weight_type, bias_type, results);
  if (wants_input) results.push_back(input_gradient(call.context(), saved, found));
  return results;
}

}  // namespace

BatchNormActivation activation_of(int64_t kind, double negative_slope) {
  return {static_cast<BatchNormActivation::Kind>(std::min<uint64_t>(kind, UINT8_MAX)),
          negative_slope};
}

TensorView channels_last(Name name, const Tensor& tensor) {
  TensorView view = view_of(name, tensor);
  if (view.shape.size() != 4) {
    throw InvalidArgument(name.text() + " has " + std::to_string(view.shape.size()) +
                          " axes, expected 4");
  }
  for (Dims* dims : {&view.shape, &view.strides}) {
    *dims = Dims{(*dims)[0], (*dims)[2], (*dims)[3], (*dims)[1]};
  }
  return view;
}

Tensor find_coefficients(const Context& context, const Tensor& input, const Optional& sums,
                         const NormState& norm) {
  const TensorView rows = pixels_of("input", input, input);
  const bool is_double = rows.dtype == DType::kFloat64;
  Tensor coefficients =
      new_tensor(input, {4, rows.shape[1]}, is_double ? ScalarType::Double : ScalarType::Float);
  batch_norm_coefficients(context,
                          {.sums = view_of({kOp, "sums"}, sums),
                           .rows = rows.shape[0],
                           .coefficients = view_of({kOp, "coefficients"}, coefficients),
                           .weight = view_of({kOp, "weight"}, norm.weight),
                           .bias = view_of({kOp, "bias"}, norm.bias),
                           .running_mean = view_of({kOp, "running_mean"}, norm.running_mean),
                           .running_variance = view_of({kOp, "running_var"}, norm.running_variance),
                           .epsilon = norm.epsilon,
                           .momentum = norm.momentum,
                           .batches = view_of({kOp, "num_batches_tracked"}, norm.batches)});
  return coefficients;
}

Tensor apply_coefficients(const Context& context, const Tensor& input, const Tensor& coefficients,
                          const Optional& residual, BatchNormActivation activation) {
  Tensor output = new_images_like(input);
  BatchNormApplyArgs args{.input = pixels_of("input", input, input),
                          .coefficients = view_of({kOp, "coefficients"}, coefficients),
                          .output = pixels_of("output", output, input),
                          .activation = activation};
  if (residual) args.residual = pixels_of("residual", *residual, input);
  batch_norm_apply(context, args);
  return output;
}

SummedGradients sum_gradients(Call& call, const SavedNorm& saved, const Tensor& output_grad,
                              Wanted weight_type, Wanted bias_type, Tensors& results) {
  const Tensor& input = saved.input;
  const TensorView rows = pixels_of("input", input, input);
  SummedGradients found{new_tensor(saved.coefficients, {2, rows.shape[1]}), output_grad,
                        saved.activation};
  BatchNormGradSumsArgs args{.input = rows,
                             .coefficients = view_of({kOp, "coefficients"}, saved.coefficients),
                             .output_grad = pixels_of("output_grad", output_grad, input),
                             .grad_sums = view_of({kOp, "grad_sums"}, found.sums),
                             .activation = saved.activation};
  const auto gradient = [&](Wanted type) -> Optional {
    if (!type) return std::nullopt;
    return results.emplace_back(new_tensor(input, {rows.shape[1]}, type));
  };
  args.weight_grad = view_of({kOp, "weight_grad"}, gradient(weight_type));
  args.bias_grad = view_of({kOp, "bias_grad"}, gradient(bias_type));
  if (saved.output) {
    found.output_grad = results.emplace_back(new_images_like(input));
    found.activation = {};
    args.output = pixels_of("output", *saved.output, input);
    args.residual_grad = pixels_of("residual_grad", found.output_grad, input);
  }
  batch_norm_grad_sums(call.with_workspace(batch_norm_grad_sums_workspace(call.context(), args)),
                       args);
  return found;
}

Tensor input_gradient(const Context& context, const SavedNorm& saved,
                      const SummedGradients& found) {
  const Tensor& input = saved.input;
  const TensorView rows = pixels_of("input", input, input);
  Tensor input_grad = new_images_like(input);
  BatchNormBackwardArgs args{.input = rows,
                             .coefficients = view_of({kOp, "coefficients"}, saved.coefficients),
                             .output_grad = pixels_of("output_grad", found.output_grad, input),
                             .rows = rows.shape[0],
                             .input_grad = pixels_of("input_grad", input_grad, input),
                             .activation = found.activation};
  if (saved.from_batch) args.grad_sums = view_of({kOp, "grad_sums"}, found.sums);
  batch_norm_backward(context, args);
  return input_grad;
}

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def(
      "image_batch_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias,"
      " Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches, bool from_batch,"
      " float epsilon, float? momentum, int activation, float negative_slope, int flags)"
      " -> (Tensor, Tensor)");
  m.def(
      "image_batch_norm_backward(Tensor input, Tensor coefficients, Tensor output_grad,"
      " Tensor? output, bool wants_input, ScalarType? weight_type, ScalarType? bias_type,"
      " bool from_batch, int activation, float negative_slope, int flags) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("image_batch_norm", boxed<&forward_op>);
  m.impl("image_batch_norm_backward", boxed<&backward_op>);
}

}  // namespace hotlayers::bindings
