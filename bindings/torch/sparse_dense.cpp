#include <hotlayers/sparse_dense.h>
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

SparseSites distinct_if(bool distinct, SparseSites sites) {
  sites.distinct = distinct;
  return sites;
}

Tensor scatter_to_dense_op(const Tensor& features, const Tensor& dense, const Tensor& indices,
                           const std::optional<Tensor>& count, bool distinct) {
  Call call("scatter_to_dense: features", features);
  const TensorView rows = view_of("scatter_to_dense: features", features);
  const TensorView grid = view_of("scatter_to_dense: dense", dense);
  Tensor status = new_status(features);
  scatter_to_dense(
      call.with_workspace(sparse_dense_workspace(call.context(), grid.shape, indices.size(0))),
      distinct_if(distinct, sites_of(indices, count)), rows, grid, status_of(status));
  return status;
}

Tensor gather_from_dense_op(const Tensor& dense, const Tensor& indices,
                            const std::optional<Tensor>& count, bool distinct) {
  Call call("gather_from_dense: dense", dense);
  const TensorView grid = view_of("gather_from_dense: dense", dense);
  const size_t bytes = sparse_dense_workspace(call.context(), grid.shape, indices.size(0));
  Tensor features = new_tensor(dense, {indices.size(0), grid.shape[grid.shape.size() - 1]});
  const Tensor status = new_status(dense);
  gather_from_dense(call.with_workspace(bytes), distinct_if(distinct, sites_of(indices, count)),
                    grid, view_of("gather_from_dense: dense", features), status_of(status));
  return features;
}

std::tuple<Tensor, Tensor> find_dense_sites_op(const Tensor& dense, int64_t capacity) {
  Call call("find_dense_sites: dense", dense);
  const TensorView grid = view_of("find_dense_sites: dense", dense);
  const size_t bytes = find_dense_sites_workspace(call.context(), grid.shape);
  const Tensor indices = new_tensor(dense, {capacity, grid.shape.size() - 1}, ScalarType::Int);
  const Tensor status = new_status(dense);
  find_dense_sites(call.with_workspace(bytes), grid, view_of("find_dense_sites: indices", indices),
                   status_of(status));
  return {indices, status};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def(
      "scatter_to_dense(Tensor features, Tensor(a!) dense, Tensor indices, Tensor? count,"
      " bool distinct) -> Tensor");
  m.def("gather_from_dense(Tensor dense, Tensor indices, Tensor? count, bool distinct) -> Tensor");
  m.def("find_dense_sites(Tensor dense, int capacity) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("scatter_to_dense", boxed<&scatter_to_dense_op>);
  m.impl("gather_from_dense", boxed<&gather_from_dense_op>);
  m.impl("find_dense_sites", boxed<&find_dense_sites_op>);
}

}  // namespace hotlayers::bindings
