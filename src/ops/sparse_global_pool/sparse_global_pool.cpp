#include <hotlayers/sparse_global_pool.h>

#include "core/check.h"
#include "ops/sparse_global_pool/backends.h"

namespace hotlayers {
namespace {

/// `rows` are the features, or their gradient.
sparse::GlobalPool checked_pool(const Check& check, const SparseGlobalPool& pool, const char* name,
                                const ConstTensorView& rows) {
  const sparse::Grid grid = sparse::checked_grid(check, pool.batch_size, pool.spatial_shape);
  const sparse::SiteList sites =
      sparse::checked_sites(check, "indices", pool.sites, pool.spatial_shape.size());
  check.floats(name, rows, {sites.capacity(), Check::kAny});
  check.tensor("sources", pool.sources, {pool.batch_size, rows.shape[1]}, {DType::kInt32});
  return {pool.pooling == Pooling::kMax, grid, sites, Matrix<int32_t>(pool.sources)};
}

}  // namespace

size_t sparse_global_pool_workspace(const Context& context, const SparseGlobalPool& pool,
                                    const ConstTensorView& features) {
  const Check check("sparse_global_pool", context, Check::Purpose::kQuery);
  const sparse::GlobalPool problem = checked_pool(check, pool, "features", features);
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return global_pool_cuda_workspace(context, problem, features.dtype);
    }
  }
  return 0;
}

void sparse_global_pool(const Context& context, const SparseGlobalPool& pool,
                        const ConstTensorView& features, const TensorView& output,
                        SparseStatus* status) {
  const Check check("sparse_global_pool", context);
  const sparse::GlobalPool problem = checked_pool(check, pool, "features", features);
  check.tensor("output", output, pool.sources.shape, {features.dtype});
  check.writable("output", output);
  check.writable("sources", pool.sources);
  check.disjoint("output", output, "features", features);
  check.that(status != nullptr, "status is null, expected memory on the device");
  check.workspace(context, sparse_global_pool_workspace(context, pool, features));
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return global_pool_cuda(context, problem, features, output, status);
    }
  }
  global_pool_cpu(problem, features, output, status);
}

void sparse_global_pool_backward(const Context& context, const SparseGlobalPool& pool,
                                 const ConstTensorView& output_grad,
                                 const TensorView& features_grad) {
  const Check check("sparse_global_pool_backward", context);
  const sparse::GlobalPool problem = checked_pool(check, pool, "features_grad", features_grad);
  check.tensor("output_grad", output_grad, pool.sources.shape, {features_grad.dtype});
  check.writable("features_grad", features_grad);
  check.disjoint("features_grad", features_grad, "output_grad", output_grad);
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return global_pool_backward_cuda(context, problem, output_grad, features_grad);
    }
  }
  global_pool_backward_cpu(problem, output_grad, features_grad);
}

}  // namespace hotlayers
