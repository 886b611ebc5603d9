#include <hotlayers/sparse_global_pool.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

Pooling pooling_of(bool is_max) { return is_max ? Pooling::kMax : Pooling::kAverage; }

std::tuple<Tensor, Tensor, Tensor> forward_op(const Tensor& features, const Tensor& indices,
                                              const std::optional<Tensor>& count, bool sorted,
                                              int64_t batch_size,
                                              const std::vector<int64_t>& spatial_shape,
                                              bool is_max) {
  Call call("sparse_global_pool: features", features);
  const TensorView rows = view_of("sparse_global_pool: features", features);
  // Bad sizes are left for the operator to refuse.
  const Dims shape{std::max<int64_t>(batch_size, 0), rows.shape.size() == 2 ? rows.shape[1] : 0};
  const Tensor output = new_tensor(features, shape);
  const Tensor sources = new_tensor(features, shape, ScalarType::Int);
  const Tensor status = new_status(features);
  const SparseGlobalPoolArgs args{sites_of(indices, count, sorted),
                                  batch_size,
                                  Dims(spatial_shape),
                                  pooling_of(is_max),
                                  rows,
                                  view_of("sparse_global_pool: output", output),
                                  view_of("sparse_global_pool: sources", sources)};
  sparse_global_pool(call.with_workspace(sparse_global_pool_workspace(call.context(), args)), args,
                     status_of(status));
  return {output, sources, status};
}

Tensor backward_op(const Tensor& gradient, const Tensor& sources, const Tensor& indices,
                   const std::optional<Tensor>& count, const std::vector<int64_t>& spatial_shape,
                   bool is_max) {
  const char* name = "sparse_global_pool_backward: gradient";
  Tensor rows = new_tensor(gradient, {indices.size(0), sources.size(1)});
  sparse_global_pool_backward(
      Call(name, gradient).context(),
      {sites_of(indices, count), sources.size(0), Dims(spatial_shape), pooling_of(is_max),
       view_of(name, sources), view_of(name, gradient), view_of(name, rows)});
  return rows;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def(
      "sparse_global_pool(Tensor features, Tensor indices, Tensor? count, bool sorted,"
      " int batch_size, int[] spatial_shape, bool is_max) -> (Tensor, Tensor, Tensor)");
  m.def(
      "sparse_global_pool_backward(Tensor gradient, Tensor sources, Tensor indices, Tensor? count,"
      " int[] spatial_shape, bool is_max) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("sparse_global_pool", boxed<&forward_op>);
  m.impl("sparse_global_pool_backward", boxed<&backward_op>);
}

}  // namespace hotlayers::bindings
