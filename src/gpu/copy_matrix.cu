#include "core/matrix.h"
#include "gpu/copy_matrix.h"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"

namespace hotlayers::gpu {
namespace {

constexpr int kRunColumns = 8;

template <class T>
__global__ void copy_runs(Matrix<const T> from, Matrix<T> to, const int32_t* rows) {
  const int64_t runs = ceil_div(to.columns, kRunColumns);
  const int64_t row = thread_index() / runs;
  const int64_t first = thread_index() % runs * kRunColumns;
  if (row >= (rows == nullptr ? to.rows : *rows)) return;
  T run[kRunColumns];
#pragma unroll
  for (int i = 0; i < kRunColumns; ++i)
    run[i] = first + i < from.columns ? from(row, first + i) : T{};
#pragma unroll
  for (int i = 0; i < kRunColumns; ++i) {
    if (first + i < to.columns) to(row, first + i) = run[i];
  }
}

}  // namespace

void copy_matrix(const Context& context, const ConstTensorView& from, const TensorView& to,
                 const int32_t* rows) {
  dispatch_float(from.dtype, [&]<class T>(T) {
    launch_for_each(copy_runs<T>, to.shape[0] * ceil_div(to.shape[1], kRunColumns), context.stream,
                    Matrix<const T>(from), Matrix<T>(to), rows);
  });
}

}  // namespace hotlayers::gpu
