#include "core/matrix.h"
#include "gpu/gather_gemm/column_sums.h"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"

namespace hotlayers::gpu {
namespace {

constexpr int kShareLanes = 128;

/// A block adds eight columns of the sums (blockIdx.y is 0) or of the squares (1).
template <class Sum>
__global__ void __launch_bounds__(kColumnMultiple* kShareLanes)
    add_partial_sums(Epilogue epilogue, GemmConfig config, const int32_t* rows,
                     Matrix<double> sums) {
  __shared__ double totals[kShareLanes][kColumnMultiple];
  const int column = blockIdx.x * kColumnMultiple + threadIdx.x;
  const int shares = ceil_div(*rows, config.tile_rows) * config.warps_per_tile();
  const Sum* partials = static_cast<const Sum*>(epilogue.partial_sums) + column;

  double total = 0;
#pragma unroll 8
  for (int share = threadIdx.y; share < shares; share += kShareLanes) {
    total += partials[(2 * int64_t{share} + blockIdx.y) * epilogue.padded_columns];
  }
  for (int half = kShareLanes / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) totals[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y < half) total += totals[threadIdx.y + half][threadIdx.x];
  }
  if (threadIdx.y == 0 && column < sums.columns) sums(blockIdx.y, column) = total;
}

}  // namespace

void finish_column_sums(const Context& context, const Epilogue& epilogue, const GemmConfig& config,
                        DType dtype, const int32_t* rows, const TensorView& sums) {
  const dim3 grid(epilogue.columns / kColumnMultiple, 2);
  launch(dtype == DType::kFloat64 ? add_partial_sums<double> : add_partial_sums<float>,
         {grid, dim3(kColumnMultiple, kShareLanes), 0, context.stream}, epilogue, config, rows,
         Matrix<double>(sums));
}

}  // namespace hotlayers::gpu
