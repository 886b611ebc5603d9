#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/sparse_global_pool/backends.h"

namespace hotlayers::sparse {
namespace {

/// A warp for each row.
template <class T>
__global__ void spread_gradient(const __grid_constant__ GlobalPool pool, Matrix<const T> pooled,
                                Matrix<T> rows) {
  const int64_t row = gpu::thread_index() / gpu::kWarpSize;
  if (row >= rows.rows) return;
  pool.spread<gpu::Accumulator<T>>(pooled, rows, row, gpu::lane_index(), gpu::kWarpSize);
}

}  // namespace

void global_pool_backward_cuda(const Context& context, const GlobalPool& pool,
                               const ConstTensorView& output_grad,
                               const TensorView& features_grad) {
  const gpu::OperatorScope scope(context, "sparse_global_pool_backward");
  gpu::dispatch_float(output_grad.dtype, [&]<class T>(T) {
    const Matrix<T> rows(features_grad);
    gpu::launch_for_each(spread_gradient<T>, rows.rows * gpu::kWarpSize, context.stream, pool,
                         Matrix<const T>(output_grad), rows);
  });
}

}  // namespace hotlayers::sparse
