// The two passes over the output's gradient that need no product: its column sums, and the sums
// over rows that share a cell.

#include <bit>

#include "core/workspace.h"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/sparse_conv/backends.h"

namespace hotlayers::sparse {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxParts = 512;

/// threadIdx.x picks a column. Part blockIdx.y adds every so-manyth row, and gives `write` its sum.
template <class Sum, class Read, class Write>
__device__ void sum_column(int rows, int columns, const Read& read, const Write& write) {
  __shared__ Sum totals[kThreads];
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  Sum total = 0;
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < rows;
         row += gridDim.y * blockDim.y) {
      total += read(row, column);
    }
  }
  totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;
  for (int other = 1; other < blockDim.y; ++other)
    total += totals[other * blockDim.x + threadIdx.x];
  write(column, total);
}

template <class T>
__global__ void sum_parts(Matrix<const T> values, const int32_t* rows, double* parts) {
  using Sum = gpu::Accumulator<T>;
  sum_column<Sum>(
      *rows, values.columns,
      [&](int64_t row, int column) { return static_cast<Sum>(values(row, column)); },
      [&](int column, Sum total) { parts[blockIdx.y * values.columns + column] = total; });
}

__global__ void add_parts(const double* parts, int count, int columns, DType dtype, void* sums,
                          int64_t stride) {
  sum_column<double>(
      count, columns, [&](int64_t part, int column) { return parts[part * columns + column]; },
      [&](int column, double total) { gpu::store_as(dtype, sums, column * stride, total); });
}

template <class T>
__global__ void merge_cells(GatherTable table, Matrix<const T> from, Matrix<T> merged) {
  const int64_t row = gpu::thread_index() / from.columns;
  if (row >= *table.count) return;
  merge_element<gpu::Accumulator<T>>(table, from, merged, row, gpu::thread_index() % from.columns);
}

}  // namespace

size_t bias_grad_cuda_workspace(int64_t columns) {
  Arena arena;
  arena.take<double>(kMaxParts * columns);
  return arena.bytes_needed();
}

void bias_grad_cuda(const Context& context, const GatherTable& table,
                    const ConstTensorView& output_grad, const TensorView& bias_grad) {
  const gpu::OperatorScope scope(context, "hotlayers::sparse_conv_backward (bias)");
  const int columns = output_grad.shape[1];
  if (columns == 0) return;
  const unsigned width = std::min(std::bit_ceil<unsigned>(columns), 64U);
  const dim3 block(width, kThreads / width);
  const int count = std::clamp<int64_t>(output_grad.shape[0] / (8 * block.y), 1, kMaxParts);
  const int across = ceil_div(columns, width);
  double* parts = Arena(context.workspace).take<double>(int64_t{count} * columns);
  gpu::dispatch_float(output_grad.dtype, [&]<class T>(T) {
    gpu::launch(sum_parts<T>, {dim3(across, count), block, 0, context.stream},
                Matrix<const T>(output_grad), table.count, parts);
  });
  gpu::launch(add_parts, {across, block, 0, context.stream}, parts, count, columns, bias_grad.dtype,
              bias_grad.data, bias_grad.strides[0]);
}

void merge_cells_cuda(const Context& context, const GatherTable& table,
                      const ConstTensorView& output_grad, const TensorView& merged) {
  const gpu::OperatorScope scope(context, "hotlayers::sparse_conv_backward (duplicates)");
  gpu::dispatch_float(output_grad.dtype, [&]<class T>(T) {
    gpu::launch_for_each(merge_cells<T>, output_grad.shape[0] * output_grad.shape[1],
                         context.stream, table, Matrix<const T>(output_grad), Matrix<T>(merged));
  });
}

}  // namespace hotlayers::sparse
