#include <hotlayers/error.h>
#include <hotlayers/sparse_conv.h>
#include <hotlayers/sparse_map.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

using Integers = std::vector<int64_t>;

/// From [kind, batch size, spatial shape..., kernel size..., stride..., padding..., dilation...].
SparseGeometry geometry_of(const Integers& flat) {
  const size_t rank = flat.size() / 5;
  const auto part = [&](size_t i) { return Dims(std::span(flat).subspan(2 + i * rank, rank)); };
  if (flat.size() % 5 != 2) throw InvalidArgument("sparse_map: the geometry is malformed");
  return {static_cast<SparseGeometry::Kind>(flat[0]),
          flat[1],
          part(0),
          part(1),
          part(2),
          part(3),
          part(4)};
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

std::tuple<Tensor, Tensor> sparse_map_op(const Tensor& input,
                                         const std::optional<Tensor>& input_count, bool sorted,
                                         const Tensor& output,
                                         const std::optional<Tensor>& output_count,
                                         const Integers& flat, int64_t taps) {
  Call call("sparse_map: indices", input);
  const SparseGeometry geometry = geometry_of(flat);
  const SparseMapShape shape{input.size(0), output.size(0), taps};
  const size_t bytes = build_sparse_map_workspace(call.context(), geometry, shape);
  const Tensor storage = new_tensor(input, {sparse_map_size(shape)}, ScalarType::Int);
  const Tensor status = new_status(input);
  build_sparse_map(call.with_workspace(bytes), geometry, sites_of(input, input_count, sorted),
                   sites_of(output, output_count), {shape, view_of("sparse_map: map", storage)},
                   status_of(status));
  return {storage, status};
}

Tensor sparse_conv_op(const Tensor& features, const Tensor& weight,
                      const std::optional<Tensor>& bias, const Tensor& map, int64_t output_rows,
                      int64_t groups, int64_t flags) {
  Call call("sparse_conv: features", features, flags);
  Tensor output = new_tensor(features, {output_rows, weight.size(2)});
  const SparseConvArgs args{
      .map = {{features.size(0), output_rows, weight.size(0)}, view_of("sparse_conv: map", map)},
      .features = view_of("sparse_conv: features", features),
      .weight = view_of("sparse_conv: weight", weight),
      .output = view_of("sparse_conv: features", output),
      .groups = groups,
      .shift = view_of("sparse_conv: bias", bias)};
  sparse_conv(call.with_workspace(sparse_conv_workspace(call.context(), args)), args);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def("sparse_output_shape(int[] geometry) -> int[]");
  m.def(
      "find_output_sites(Tensor indices, Tensor? count, int[] geometry, int max_rows)"
      " -> (Tensor, Tensor)");
  m.def(
      "sparse_map(Tensor input, Tensor? input_count, bool sorted, Tensor output,"
      " Tensor? output_count, int[] geometry, int taps) -> (Tensor, Tensor)");
  m.def(
      "sparse_conv(Tensor features, Tensor weight, Tensor? bias, Tensor map, int output_rows,"
      " int groups, int flags) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("sparse_output_shape", boxed<&output_shape_op>);
  m.impl("find_output_sites", boxed<&find_output_sites_op>);
  m.impl("sparse_map", boxed<&sparse_map_op>);
  m.impl("sparse_conv", boxed<&sparse_conv_op>);
}

}  // namespace hotlayers::bindings
