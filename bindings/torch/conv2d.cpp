#include <hotlayers/batch_norm.h>
#include <hotlayers/conv2d.h>
#include <hotlayers/error.h>
#include <torch/csrc/stable/library.h>

#include <optional>
#include <vector>

#include "boxed.h"
#include "image_batch_norm.h"
#include "views.h"

// Images and weights come as the C++ API has them, with the channels last. The operators that have
// a batch norm in their names take torch's own shapes.

namespace hotlayers::bindings {
namespace {

/// The stride, the padding and the dilation, as pairs, and then the groups.
Conv2dOptions options_of(const std::vector<int64_t>& numbers) {
  return {{numbers.at(0), numbers.at(1)},
          {numbers.at(2), numbers.at(3)},
          {numbers.at(4), numbers.at(5)},
          numbers.at(6)};
}

/// From batch norm's coefficients.
std::optional<Conv2dPrologue> prologue_of(const Optional& coefficients) {
  if (!coefficients) return std::nullopt;
  return Conv2dPrologue{row_of("conv2d: prologue", *coefficients, 0),
                        row_of("conv2d: prologue", *coefficients, 1)};
}

/// Returns the output, then the sums if they are wanted.
Tensors forward_op(const Tensor& input, const Tensor& weight, const Optional& prologue,
                   const Optional& scale, const Optional& shift, const Optional& residual,
                   const std::vector<int64_t>& options, bool relu, bool wants_sums, int64_t flags) {
  Call call("conv2d: input", input, flags);
  Conv2dArgs args{.input = view_of("conv2d: input", input),
                  .weight = view_of("conv2d: weight", weight),
                  .options = options_of(options),
                  .prologue = prologue_of(prologue),
                  .scale = view_of("conv2d: scale", scale),
                  .shift = view_of("conv2d: bias", shift),
                  .residual = view_of("conv2d: residual", residual),
                  .relu = relu};
  const Dims shape = conv2d_output_shape(args.input.shape, args.weight.shape, args.options);
  Tensors results{new_tensor(input, Sizes(shape.begin(), shape.end()))};
  args.output = view_of("conv2d: output", results[0]);
  if (wants_sums) {
    args.sums = view_of("conv2d: sums",
                        results.emplace_back(new_tensor(input, {2, shape[3]}, ScalarType::Double)));
  }
  conv2d(call.with_workspace(conv2d_workspace(call.context(), args)), args);
  return results;
}

/// With a batch norm on its running averages. Inference is bound by the host, so this is one call,
/// and takes and returns torch's own shapes.
Tensor inference_op(const Tensor& input, const Tensor& weight, const Optional& prologue,
                    const Optional& residual, const Optional& norm_weight,
                    const Optional& norm_bias, const Tensor& mean, const Tensor& variance,
                    double epsilon, const std::vector<int64_t>& options, bool relu, int64_t flags) {
  Call call("conv2d: input", input, flags);
  Conv2dArgs args{.input = channels_last("conv2d: input", input),
                  .weight = channels_last("conv2d: weight", weight),
                  .options = options_of(options),
                  .prologue = prologue_of(prologue),
                  .relu = relu};
  const Dims shape = conv2d_output_shape(args.input.shape, args.weight.shape, args.options);
  args.batch_norm = {
      view_of("batch_norm: running_mean", mean), view_of("batch_norm: running_var", variance),
      view_of("batch_norm: weight", norm_weight), view_of("batch_norm: bias", norm_bias), epsilon};
  const Tensor output = new_images(input, shape);
  args.output = channels_last("conv2d: output", output);
  if (residual) args.residual = channels_last("conv2d: residual", *residual);
  conv2d(call.with_workspace(conv2d_workspace(call.context(), args)), args);
  return output;
}

/// Writes the gradients that are given. With `coefficients`, a batch norm follows the `output`.
void backward_op(const Tensor& input, const Tensor& weight, const Optional& prologue,
                 const Tensor& output_grad, const Optional& input_grad, const Optional& weight_grad,
                 const std::vector<int64_t>& options, bool accumulate, const Optional& output,
                 const Optional& coefficients, const Optional& grad_sums, const Optional& rows,
                 bool relu, int64_t flags) {
  Call call("conv2d: input", input, flags);
  Conv2dBackwardArgs args{.input = view_of("conv2d: input", input),
                          .weight = view_of("conv2d: weight", weight),
                          .output_grad = view_of("conv2d: output_grad", output_grad),
                          .options = options_of(options),
                          .prologue = prologue_of(prologue),
                          .input_grad = view_of("conv2d: input_grad", input_grad),
                          .accumulate = accumulate,
                          .weight_grad = view_of("conv2d: weight_grad", weight_grad)};
  if (output && coefficients) {
    args.batch_norm = {view_of("conv2d: output", *output),
                       view_of("conv2d: coefficients", *coefficients), relu,
                       view_of("conv2d: grad_sums", grad_sums), rows_of(*output, rows)};
  }
  conv2d_backward(call.with_workspace(conv2d_backward_workspace(call.context(), args)), args);
}

/// Returns the convolution's output, the norm's coefficients, and the norm's output if it `applies`
/// them.
Tensors training_op(const Tensor& input, const Tensor& weight, const Optional& bias,
                    const Optional& norm_weight, const Optional& norm_bias,
                    const Optional& residual, const Optional& prologue, const Optional& mean,
                    const Optional& variance, const Optional& batches, double epsilon,
                    std::optional<double> momentum, bool applies, bool from_batch,
                    const std::vector<int64_t>& options, int64_t activation, double negative_slope,
                    int64_t flags) {
  Call call("conv2d: input", input, flags);
  Conv2dArgs args{.input = channels_last("conv2d: input", input),
                  .weight = channels_last("conv2d: weight", weight),
                  .options = options_of(options),
                  .prologue = prologue_of(prologue),
                  .shift = view_of("conv2d: bias", bias)};
  const Dims shape = conv2d_output_shape(args.input.shape, args.weight.shape, args.options);
  if (from_batch && shape[0] * shape[1] * shape[2] == 1) {
    throw InvalidArgument(
        "batch_norm: there is 1 value for each channel, expected more in training");
  }
  const Tensor output = new_images(input, shape);
  args.output = channels_last("conv2d: output", output);
  Optional sums;
  if (from_batch) sums = new_tensor(input, {2, shape[3]}, ScalarType::Double);
  args.sums = view_of("conv2d: sums", sums);
  conv2d(call.with_workspace(conv2d_workspace(call.context(), args)), args);

  const NormState norm{norm_weight, norm_bias, mean, variance, batches, epsilon, momentum};
  Tensors results{output, find_coefficients(call.context(), output, sums, norm)};
  if (applies) {
    results.push_back(apply_coefficients(call.context(), output, results[1], residual,
                                         activation_of(activation, negative_slope)));
  }
  return results;
}

/// Writes the gradients that are given. Returns those of `sum_gradients`, and then its sums.
Tensors training_backward_op(const Optional& input, const Optional& weight,
                             const Optional& prologue, const Tensor& output,
                             const Tensor& coefficients, const Optional& norm_output,
                             const Tensor& norm_grad, const Optional& input_grad,
                             const Optional& weight_grad, bool accumulate, Wanted weight_type,
                             Wanted bias_type, bool from_batch, const std::vector<int64_t>& options,
                             int64_t activation, double negative_slope, int64_t flags) {
  using Kind = BatchNormActivation::Kind;
  Call call("conv2d: output", output, flags);
  const SavedNorm saved{output, coefficients, norm_output,
                        activation_of(activation, negative_slope), from_batch};
  Tensors results;
  const auto found = sum_gradients(call, saved, norm_grad, weight_type, bias_type, results);
  results.push_back(found.sums);
  if (!input || !weight || !(input_grad || weight_grad)) return results;

  // The convolution's backward pass can take in the norm's, but knows no activation other than
  // ReLU.
  const bool is_relu = found.activation.kind == Kind::kRelu;
  const bool takes_norm = is_relu || found.activation.kind == Kind::kNone;
  const Tensor output_grad =
      takes_norm ? found.output_grad : input_gradient(call.context(), saved, found);
  Conv2dBackwardArgs args{.input = channels_last("conv2d: input", *input),
                          .weight = channels_last("conv2d: weight", *weight),
                          .output_grad = channels_last("conv2d: output_grad", output_grad),
                          .options = options_of(options),
                          .prologue = prologue_of(prologue),
                          .accumulate = accumulate};
  if (input_grad) args.input_grad = channels_last("conv2d: input_grad", *input_grad);
  if (weight_grad) args.weight_grad = channels_last("conv2d: weight_grad", *weight_grad);
  if (takes_norm) {
    const TensorView raw = channels_last("conv2d: output", output);
    args.batch_norm = {raw, view_of("conv2d: coefficients", coefficients), is_relu,
                       view_of("conv2d: grad_sums", from_batch ? Optional(found.sums) : Optional()),
                       raw.shape[0] * raw.shape[1] * raw.shape[2]};
  }
  conv2d_backward(call.with_workspace(conv2d_backward_workspace(call.context(), args)), args);
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def(
      "conv2d(Tensor input, Tensor weight, Tensor? prologue, Tensor? scale, Tensor? shift,"
      " Tensor? residual, int[] options, bool relu, bool wants_sums, int flags) -> Tensor[]");
  m.def(
      "conv_batch_norm_inference(Tensor input, Tensor weight, Tensor? prologue, Tensor? residual,"
      " Tensor? norm_weight, Tensor? norm_bias, Tensor mean, Tensor variance, float epsilon,"
      " int[] options, bool relu, int flags) -> Tensor");
  m.def(
      "conv2d_backward(Tensor input, Tensor weight, Tensor? prologue, Tensor output_grad,"
      " Tensor(a!)? input_grad, Tensor(b!)? weight_grad, int[] options, bool accumulate,"
      " Tensor? output, Tensor? coefficients, Tensor? grad_sums, Tensor? rows, bool relu,"
      " int flags) -> ()");
  m.def(
      "conv_batch_norm(Tensor input, Tensor weight, Tensor? bias, Tensor? norm_weight,"
      " Tensor? norm_bias, Tensor? residual, Tensor? prologue, Tensor(a!)? mean,"
      " Tensor(b!)? variance, Tensor(c!)? batches, float epsilon, float? momentum, bool applies,"
      " bool from_batch, int[] options, int activation, float negative_slope, int flags)"
      " -> Tensor[]");
  m.def(
      "conv_batch_norm_backward(Tensor? input, Tensor? weight, Tensor? prologue, Tensor output,"
      " Tensor coefficients, Tensor? norm_output, Tensor norm_grad, Tensor(a!)? input_grad,"
      " Tensor(b!)? weight_grad, bool accumulate, ScalarType? weight_type, ScalarType? bias_type,"
      " bool from_batch, int[] options, int activation, float negative_slope, int flags)"
      " -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("conv2d", boxed<&forward_op>);
  m.impl("conv_batch_norm_inference", boxed<&inference_op>);
  m.impl("conv2d_backward", boxed<&backward_op>);
  m.impl("conv_batch_norm", boxed<&training_op>);
  m.impl("conv_batch_norm_backward", boxed<&training_backward_op>);
}

}  // namespace hotlayers::bindings
