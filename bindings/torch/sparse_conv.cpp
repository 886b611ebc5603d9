#include <hotlayers/error.h>
#include <hotlayers/sparse_conv.h>
#include <torch/csrc/stable/library.h>

#include <numeric>
#include <string>
#include <tuple>
#include <utility>

#include "batch_norm.h"
#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

using Gradients = std::tuple<Optional, Optional, Optional>;

/// hotlayers._sparse.convolution.Layout.
enum class Layout { kKernelFirst, kOutputsFirst, kReinterpreted };

/// A contiguous weight as [taps, Cin / groups, Cout]. Doing this with torch's views would cost more
/// host time than the launches do.
TensorView weight_of(const Tensor& weight, int64_t layout) {
  TensorView view = view_of("sparse_conv: weight", weight);
  const Dims shape = view.shape;
  const int last = shape.size() - 1;
  if (last < 2 || !weight.is_contiguous()) {
    throw InvalidArgument("sparse_conv: weight must be contiguous, with at least 3 dimensions");
  }
  const int first_axis = static_cast<Layout>(layout) == Layout::kKernelFirst ? 0 : 1;
  const int64_t taps = std::accumulate(shape.begin() + first_axis, shape.end() - 2 + first_axis,
                                       int64_t{1}, std::multiplies{});
  view.shape = first_axis == 0 ? Dims{taps, shape[last - 1], shape[last]}
                               : Dims{taps, shape[last], shape[0]};
  view.strides = static_cast<Layout>(layout) == Layout::kOutputsFirst
                     ? Dims{shape[last], 1, taps * shape[last]}
                     : contiguous_strides(view.shape);
  return view;
}

/// A forward pass's arguments, with its new output.
struct Layer {
  Call call;
  TensorView taps;
  Tensor output;
  SparseConvArgs args;

  Layer(const Tensor& features, const Tensor& weight, int64_t layout, const Optional& bias,
        const Tensor& map, int64_t output_rows, int64_t groups, int64_t flags)
      : call("sparse_conv: features", features, flags),
        taps(weight_of(weight, layout)),
        output(new_tensor(features, {output_rows, taps.shape[2]})),
        args{.map = map_of(map, {features.size(0), output_rows, taps.shape[0]}),
             .features = view_of("sparse_conv: features", features),
             .weight = taps,
             .output = view_of("sparse_conv: features", output),
             .groups = groups,
             .shift = view_of("sparse_conv: bias", bias)} {}

  Tensor run() {
    sparse_conv(call.with_workspace(sparse_conv_workspace(call.context(), args)), args);
    return output;
  }
};

Tensor sparse_conv_op(const Tensor& features, const Tensor& weight, int64_t layout,
                      const Optional& bias, const Tensor& map, int64_t output_rows, int64_t groups,
                      int64_t flags) {
  return Layer(features, weight, layout, bias, map, output_rows, groups, flags).run();
}

/// With a batch norm on its running averages, a residual and a ReLU.
Tensor sparse_unit_inference_op(const Tensor& features, const Tensor& weight, int64_t layout,
                                const Optional& bias, const Tensor& map, int64_t output_rows,
                                int64_t groups, int64_t flags, const Optional& norm_weight,
                                const Optional& norm_bias, const Tensor& mean,
                                const Tensor& variance, double epsilon, const Optional& residual,
                                bool relu) {
  Layer layer(features, weight, layout, bias, map, output_rows, groups, flags);
  layer.args.batch_norm = {
      view_of("batch_norm: running_mean", mean), view_of("batch_norm: running_var", variance),
      view_of("batch_norm: weight", norm_weight), view_of("batch_norm: bias", norm_bias), epsilon};
  layer.args.residual = view_of("sparse_conv: residual", residual);
  layer.args.relu = relu;
  return layer.run();
}

/// Without `reversed`, the map is symmetric. Without `bias`, its gradient is not wanted.
Gradients sparse_conv_backward_op(const Tensor& output_grad, const Tensor& features,
                                  const Tensor& weight, int64_t layout, const Tensor& map,
                                  const Optional& reversed, bool distinct, int64_t groups,
                                  bool wants_features, bool wants_weight, int64_t flags,
                                  const Optional& bias) {
  Call call("sparse_conv: features", features, flags);
  const TensorView taps = weight_of(weight, layout);
  const SparseMapShape shape{features.size(0), output_grad.size(0), taps.shape[0]};
  SparseConvBackwardArgs args{.map = map_of(map, shape),
                              .features = view_of("sparse_conv: features", features),
                              .weight = taps,
                              .output_grad = view_of("sparse_conv: the gradient", output_grad),
                              .groups = groups,
                              .symmetric = !reversed};
  if (reversed) args.reversed = map_of(*reversed, reversed_map_shape(shape, distinct));
  Gradients gradients;
  auto& [features_grad, weight_grad, bias_grad] = gradients;
  const char* name = "sparse_conv: a gradient";
  if (wants_features) args.features_grad = view_of(name, features_grad.emplace(new_like(features)));
  if (wants_weight) args.weight_grad = weight_of(weight_grad.emplace(new_like(weight)), layout);
  if (bias) args.bias_grad = view_of(name, bias_grad.emplace(new_like(*bias)));
  sparse_conv_backward(call.with_workspace(sparse_conv_backward_workspace(call.context(), args)),
                       args);
  return gradients;
}

// Networks are bound by the host, so a unit with a batch's own statistics is one call a pass.

/// Returns the output, the convolution's own, and the norm's coefficients.
std::tuple<Tensor, Tensor, Tensor> sparse_unit_op(
    const Tensor& features, const Tensor& weight, int64_t layout, const Optional& bias,
    const Tensor& map, int64_t output_rows, int64_t groups, int64_t flags,
    const Optional& norm_weight, const Optional& norm_bias, const Optional& mean,
    const Optional& variance, const Optional& batches, double epsilon,
    std::optional<double> momentum, const Optional& residual, bool relu) {
  Layer layer(features, weight, layout, bias, map, output_rows, groups, flags);
  const Tensor sums = new_tensor(features, {2, layer.taps.shape[2]}, ScalarType::Double);
  layer.args.sums = view_of("sparse_conv: sums", sums);
  const Tensor raw = layer.run();
  const Tensor coefficients = batch_norm_coefficients_op(
      raw, sums, {}, norm_weight, norm_bias, mean, variance, batches, epsilon, momentum, flags);
  return {batch_norm_apply_op(raw, coefficients, residual, relu, flags), raw, coefficients};
}

/// Returns the gradients of the features and the weight, and then those that
/// batch_norm_grad_sums_op finds.
std::tuple<Optional, Optional, Tensors> sparse_unit_backward_op(
    const Tensor& output_grad, const Tensor& features, const Tensor& weight, int64_t layout,
    const Tensor& map, const Optional& reversed, bool distinct, int64_t groups, bool wants_features,
    bool wants_weight, int64_t flags, const Tensor& raw, const Tensor& coefficients,
    const Optional& output, bool relu, Wanted weight_type, Wanted bias_type) {
  Tensors found = batch_norm_grad_sums_op(raw, coefficients, output_grad, output, relu, weight_type,
                                          bias_type, flags);
  const Tensor raw_grad = batch_norm_backward_op(
      raw, coefficients, output ? found.back() : output_grad, found[0], {}, relu && !output, flags);
  auto [features_grad, weight_grad, bias_grad] =
      sparse_conv_backward_op(raw_grad, features, weight, layout, map, reversed, distinct, groups,
                              wants_features, wants_weight, flags, {});
  found.erase(found.begin());
  return {std::move(features_grad), std::move(weight_grad), std::move(found)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  const std::string forward =
      "(Tensor features, Tensor weight, int layout, Tensor? bias, Tensor map, int output_rows,"
      " int groups, int flags";
  const std::string backward =
      "(Tensor output_grad, Tensor features, Tensor weight, int layout, Tensor map,"
      " Tensor? reversed, bool distinct, int groups, bool wants_features, bool wants_weight,"
      " int flags";
  const auto define = [&](const std::string& schema) { m.def(schema.c_str()); };
  define("sparse_conv" + forward + ") -> Tensor");
  define("sparse_conv_backward" + backward + ", Tensor? bias) -> (Tensor?, Tensor?, Tensor?)");
  define("sparse_unit_inference" + forward +
         ", Tensor? norm_weight, Tensor? norm_bias, Tensor mean, Tensor variance, float epsilon,"
         " Tensor? residual, bool relu) -> Tensor");
  define("sparse_unit" + forward +
         ", Tensor? norm_weight, Tensor? norm_bias, Tensor(a!)? mean, Tensor(b!)? variance,"
         " Tensor(c!)? batches, float epsilon, float? momentum, Tensor? residual, bool relu)"
         " -> (Tensor, Tensor, Tensor)");
  define("sparse_unit_backward" + backward +
         ", Tensor raw, Tensor coefficients, Tensor? output, bool relu, ScalarType? weight_type,"
         " ScalarType? bias_type) -> (Tensor?, Tensor?, Tensor[])");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("sparse_conv", boxed<&sparse_conv_op>);
  m.impl("sparse_conv_backward", boxed<&sparse_conv_backward_op>);
  m.impl("sparse_unit_inference", boxed<&sparse_unit_inference_op>);
  m.impl("sparse_unit", boxed<&sparse_unit_op>);
  m.impl("sparse_unit_backward", boxed<&sparse_unit_backward_op>);
}

}  // namespace hotlayers::bindings
