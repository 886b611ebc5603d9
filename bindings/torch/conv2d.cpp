#include <hotlayers/conv2d.h>
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <vector>

#include "boxed.h"
#include "views.h"

// Images and weights come as the C++ API has them, with the channels last.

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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def(
      "conv2d(Tensor input, Tensor weight, Tensor? prologue, Tensor? scale, Tensor? shift,"
      " Tensor? residual, int[] options, bool relu, bool wants_sums, int flags) -> Tensor[]");
  m.def(
      "conv2d_backward(Tensor input, Tensor weight, Tensor? prologue, Tensor output_grad,"
      " Tensor(a!)? input_grad, Tensor(b!)? weight_grad, int[] options, bool accumulate,"
      " Tensor? output, Tensor? coefficients, Tensor? grad_sums, Tensor? rows, bool relu,"
      " int flags) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("conv2d", boxed<&forward_op>);
  m.impl("conv2d_backward", boxed<&backward_op>);
}

}  // namespace hotlayers::bindings
