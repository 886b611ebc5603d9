#include <hotlayers/error.h>
#include <hotlayers/sparse_conv.h>
#include <hotlayers/sparse_map.h>
#include <hotlayers/sparse_pool.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

using Integers = std::vector<int64_t>;
using Gradients = std::tuple<std::optional<Tensor>, std::optional<Tensor>, std::optional<Tensor>>;

/// From [kind, batch size], then a value per axis for each of SparseGeometry's other fields.
SparseGeometry geometry_of(const Integers& flat) {
  constexpr size_t kFields = 6;
  const size_t rank = flat.size() / kFields;
  const auto part = [&](size_t i) { return Dims(std::span(flat).subspan(2 + i * rank, rank)); };
  if (flat.size() % kFields != 2) throw InvalidArgument("sparse_map: the geometry is malformed");
  return {static_cast<SparseGeometry::Kind>(flat[0]),
          flat[1],
          part(0),
          part(1),
          part(2),
          part(3),
          part(4),
          part(5)};
}

SparseMap map_of(const Tensor& storage, const SparseMapShape& shape) {
  return {shape, view_of("sparse_map: the map", storage)};
}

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

Tensor new_map(const Tensor& like, const SparseMapShape& shape) {
  return new_tensor(like, {sparse_map_size(shape)}, ScalarType::Int);
}

Integers output_shape_op(const Integers& geometry) {
  const Dims shape = sparse_output_shape(geometry_of(geometry));
  return {shape.begin(), shape.end()};
}

std::tuple<Tensor, Tensor> find_output_sites_op(const Tensor& indices,
                                                const std::optional<Tensor>& count,
                                                const Integers& flat, int64_t max_rows) {
  Call call("sparse_map: indices", indices);
  const SparseGeometry geometry = geometry_of(flat);
  const int64_t rows = indices.size(0);
  const Tensor output =
      new_tensor(indices, {std::min(max_rows, max_output_sites(geometry, rows)), indices.size(1)});
  const Tensor status = new_status(indices);
  find_output_sites(
      call.with_workspace(find_output_sites_workspace(call.context(), geometry, rows)), geometry,
      sites_of(indices, count), view_of("sparse_map: indices", output), status_of(status));
  return {output, status};
}

std::tuple<Tensor, Optional> sparse_map_op(const Tensor& input,
                                           const std::optional<Tensor>& input_count, bool sorted,
                                           const Tensor& output,
                                           const std::optional<Tensor>& output_count,
                                           bool output_sorted, const Integers& flat, int64_t taps,
                                           bool reports) {
  Call call("sparse_map: indices", input);
  const SparseGeometry geometry = geometry_of(flat);
  const SparseMapShape shape{input.size(0), output.size(0), taps};
  const size_t bytes = build_sparse_map_workspace(call.context(), geometry, shape);
  const Tensor storage = new_map(input, shape);
  const Optional status = reports ? Optional(new_status(input)) : std::nullopt;
  build_sparse_map(call.with_workspace(bytes), geometry, sites_of(input, input_count, sorted),
                   sites_of(output, output_count, output_sorted), map_of(storage, shape),
                   status ? status_of(*status) : nullptr);
  return {storage, status};
}

Tensor reverse_sparse_map_op(const Tensor& map, const Integers& flat, int64_t input_rows,
                             int64_t output_rows, int64_t taps, bool distinct) {
  Call call("sparse_map: the map", map);
  const SparseGeometry geometry = geometry_of(flat);
  const SparseMapShape shape{input_rows, output_rows, taps};
  const SparseMapShape reversed_shape = reversed_map_shape(shape, distinct);
  Tensor reversed = new_map(map, reversed_shape);
  reverse_sparse_map(
      call.with_workspace(reverse_sparse_map_workspace(call.context(), geometry, shape)), geometry,
      map_of(map, shape), map_of(reversed, reversed_shape));
  return reversed;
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

std::tuple<Tensor, Tensor> sparse_conv_sums_op(const Tensor& features, const Tensor& weight,
                                               int64_t layout, const Optional& bias,
                                               const Tensor& map, int64_t output_rows,
                                               int64_t groups, int64_t flags) {
  Layer layer(features, weight, layout, bias, map, output_rows, groups, flags);
  const Tensor sums = new_tensor(features, {2, layer.taps.shape[2]}, ScalarType::Double);
  layer.args.sums = view_of("sparse_conv: sums", sums);
  return {layer.run(), sums};
}

Tensor sparse_conv_norm_op(const Tensor& features, const Tensor& weight, int64_t layout,
                           const Optional& bias, const Tensor& map, int64_t output_rows,
                           int64_t groups, int64_t flags, const Optional& norm_weight,
                           const Optional& norm_bias, const Tensor& mean, const Tensor& variance,
                           double epsilon, const Optional& residual, bool relu) {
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
                                  const Tensor& weight, int64_t layout,
                                  const std::optional<Tensor>& bias, const Tensor& map,
                                  const std::optional<Tensor>& reversed, bool distinct,
                                  int64_t groups, bool wants_features, bool wants_weight,
                                  int64_t flags) {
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

Tensor sparse_pool_op(const Tensor& features, const Tensor& map, int64_t output_rows, int64_t taps,
                      bool is_max) {
  Tensor output = new_tensor(features, {output_rows, features.size(1)});
  sparse_pool(
      Call("sparse_pool: features", features).context(),
      {map_of(map, {features.size(0), output_rows, taps}),
       is_max ? Pooling::kMax : Pooling::kAverage, view_of("sparse_pool: features", features),
       view_of("sparse_pool: features", output), is_max});
  return output;
}

/// With `features` and `output` for a maximum, and without for an average.
Tensor sparse_pool_backward_op(const Tensor& output_grad, const std::optional<Tensor>& features,
                               const std::optional<Tensor>& output, const Tensor& map,
                               const Tensor& reversed, bool distinct, int64_t input_rows,
                               int64_t taps) {
  const SparseMapShape shape{input_rows, output_grad.size(0), taps};
  Tensor features_grad = new_tensor(output_grad, {input_rows, output_grad.size(1)});
  sparse_pool_backward(Call("sparse_pool: the gradient", output_grad).context(),
                       {map_of(map, shape), features ? Pooling::kMax : Pooling::kAverage,
                        view_of("sparse_pool: features", features).value_or(TensorView()),
                        view_of("sparse_pool: output", output).value_or(TensorView()),
                        view_of("sparse_pool: the gradient", output_grad),
                        map_of(reversed, reversed_map_shape(shape, distinct)),
                        view_of("sparse_pool: the gradient", features_grad)});
  return features_grad;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def("sparse_output_shape(int[] geometry) -> int[]");
  m.def(
      "find_output_sites(Tensor indices, Tensor? count, int[] geometry, int max_rows)"
      " -> (Tensor, Tensor)");
  m.def(
      "sparse_map(Tensor input, Tensor? input_count, bool sorted, Tensor output,"
      " Tensor? output_count, bool output_sorted, int[] geometry, int taps, bool reports)"
      " -> (Tensor, Tensor?)");
  const std::string layer =
      "(Tensor features, Tensor weight, int layout, Tensor? bias, Tensor map, int output_rows,"
      " int groups, int flags";
  m.def(("sparse_conv" + layer + ") -> Tensor").c_str());
  m.def(("sparse_conv_sums" + layer + ") -> (Tensor, Tensor)").c_str());
  m.def(("sparse_conv_norm" + layer +
         ", Tensor? norm_weight, Tensor? norm_bias, Tensor mean, Tensor variance, float epsilon,"
         " Tensor? residual, bool relu) -> Tensor")
            .c_str());
  m.def(
      "reverse_sparse_map(Tensor map, int[] geometry, int input_rows, int output_rows, int taps,"
      " bool distinct) -> Tensor");
  m.def(
      "sparse_conv_backward(Tensor output_grad, Tensor features, Tensor weight, int layout, "
      "Tensor? bias,"
      " Tensor map, Tensor? reversed, bool distinct, int groups, bool wants_features,"
      " bool wants_weight, int flags) -> (Tensor?, Tensor?, Tensor?)");
  m.def(
      "sparse_pool(Tensor features, Tensor map, int output_rows, int taps, bool is_max) -> Tensor");
  m.def(
      "sparse_pool_backward(Tensor output_grad, Tensor? features, Tensor? output, Tensor map,"
      " Tensor reversed, bool distinct, int input_rows, int taps) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("sparse_output_shape", boxed<&output_shape_op>);
  m.impl("find_output_sites", boxed<&find_output_sites_op>);
  m.impl("sparse_map", boxed<&sparse_map_op>);
  m.impl("sparse_conv", boxed<&sparse_conv_op>);
  m.impl("sparse_conv_sums", boxed<&sparse_conv_sums_op>);
  m.impl("sparse_conv_norm", boxed<&sparse_conv_norm_op>);
  m.impl("reverse_sparse_map", boxed<&reverse_sparse_map_op>);
  m.impl("sparse_conv_backward", boxed<&sparse_conv_backward_op>);
  m.impl("sparse_pool", boxed<&sparse_pool_op>);
  m.impl("sparse_pool_backward", boxed<&sparse_pool_backward_op>);
}

}  // namespace hotlayers::bindings
