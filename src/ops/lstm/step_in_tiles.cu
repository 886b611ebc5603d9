// A single step's products and cells in one launch. A block takes 16 units of some sequences. Its
// warps take trips of 64 bytes along the depth of the caller's matrices, and round what they read
// to the input's type on its way into their fragments.

#include "ops/lstm/numerics.cuh"
#include "ops/lstm/single_step.h"
#include "ops/lstm/tile_sums.cuh"

namespace hotlayers::lstm_detail {
namespace {

template <class Math, class Work>
using SumsOf = TileSums<Math, Work::kRows,
                        step_tiles(std::is_same_v<Math, gpu::Float32Math> ||
                                   std::is_same_v<Math, gpu::Float64Math>)>;

/// A warp's trip along `8 kCount` rows, from element `first` on. `row_of` numbers them in the
/// matrix. Lane (g, t) gets packet t of rows g, g + 8 and so on, with zeros past the depth.
template <class T, class Stored, int kCount, class RowOf>
__device__ gpu::Vector<uint4, kCount> load_trip(const Matrix& matrix, int first,
                                                const RowOf& row_of, T* staging) {
  const auto row = [&](int index) {
    return static_cast<const Stored*>(matrix.buffer.data) + row_of(index) * matrix.stride;
  };
  const int lane = gpu::lane_index();
  gpu::Vector<uint4, kCount> packets{};
  if (matrix.is_aligned) {
    const int k = first + lane % 4 * kPacket<T>;
    if (k >= matrix.columns) return packets;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto stored = gpu::Vector<Stored, kPacket<T>>::load(row(i * 8 + lane / 4) + k);
      if constexpr (std::is_same_v<Stored, T>) {
        packets[i] = cuda::std::bit_cast<uint4>(stored);
      } else {
        packets[i] = cuda::std::bit_cast<uint4>(gpu::convert<T>(stored));
      }
    }
    return packets;
  }

  // Rows that are not aligned pass through shared memory, so that each load is still dense.
  constexpr int kRowsAtOnce = gpu::kWarpSize / kTripDepth<T>, kLoads = 8 * kCount / kRowsAtOnce;
  const int k = first + lane % kTripDepth<T>;
  Stored stored[kLoads] = {};
  if (k < matrix.columns) {
    const int64_t at = k * matrix.column_stride;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) stored[i] = row(i * kRowsAtOnce + lane / kTripDepth<T>)[at];
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) staging[i * gpu::kWarpSize + lane] = static_cast<T>(stored[i]);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    packets[i] = reinterpret_cast<uint4*>(staging)[i * gpu::kWarpSize + lane];
  __syncwarp();
  return packets;
}

template <int kCount, class T, class RowOf>
__device__ auto load_any(const Matrix& matrix, int first, const RowOf& row_of, T* staging) {
  using Real = gpu::Accumulator<T>;
  return !std::is_same_v<T, Real> && matrix.buffer.wide
             ? load_trip<T, Real, kCount>(matrix, first, row_of, staging)
             : load_trip<T, T, kCount>(matrix, first, row_of, staging);
}

template <class Math, class Work>
__global__ void __launch_bounds__(kProductThreads, 1)
    single_step(const __grid_constant__ Work work, int groups) {
  using T = typename Math::Element;
  using Sums = SumsOf<Math, Work>;
  extern __shared__ __align__(16) std::byte memory[];
  auto* partials = reinterpret_cast<typename Sums::Partial*>(memory);
  auto* staging = reinterpret_cast<T*>(partials + gpu::warp_index());
  static_assert(sizeof(*partials) >= 64 * std::max(Sums::kColumns, Work::kRows * kWarpUnits));

  // Neighbouring blocks take the same units, and so find their weights in L2.
  const int parts = kProductWarps / groups, block_columns = groups * Sums::kColumns;
  const int unit_blocks = ceil_div(work.batch, block_columns);
  const int first_unit = blockIdx.x / unit_blocks * kWarpUnits;
  const int first_sequence = blockIdx.x % unit_blocks * block_columns;
  const int warp_sequence = first_sequence + gpu::warp_index() / parts * Sums::kColumns;
  gpu::await_earlier_kernels();

  Sums sums;
  int trip = gpu::warp_index() % parts;
#pragma unroll 1
  for (const Factors& factors : work.factors) {
    // Past the last sequence or unit, and for the sum that the weights lack, lanes repeat a row.
    const auto sequence_of = [&](int index) { return min(warp_sequence + index, work.batch - 1); };
    const auto weights_of = [&](int index) {
      return gate_of(index / kWarpUnits, factors.gap) * work.width +
             min(first_unit + index % kWarpUnits, work.width - 1);
    };
    const int trips = ceil_div(factors.rows.columns, kTripDepth<T>);
#pragma unroll 1
    for (; trip < trips; trip += parts) {
      const int first = trip * kTripDepth<T>;
      const auto columns = load_any<Sums::kColumns / 8>(factors.rows, first, sequence_of, staging);
      const auto weights = load_any<2 * Work::kRows>(factors.weights, first, weights_of, staging);
#pragma unroll
      for (int row = 0; row < Work::kRows; ++row) {
        if (row != factors.gap) sums.add(row, weights[2 * row], weights[2 * row + 1], columns);
      }
    }
    trip -= trips;
  }

  sums.finish(partials, parts, work.batch - first_sequence, work.padded_width() - first_unit,
              [&](int column, int unit, const typename Sums::Sums& totals) {
                std::array<AlignedVector<gpu::Accumulator<T>, 1>, Work::kRows> each;
                for (int row = 0; row < Work::kRows; ++row) each[row][0] = totals[row];
                work.template finish<GpuNumerics<T>>(first_sequence + column, first_unit + unit,
                                                     each);
              });
}

}  // namespace

template <class Work>
void step_in_tiles(const Context& context, DType dtype, const Work& work, int groups) {
  gpu::dispatch_math(dtype, context.allow_tf32, [&]<class Math>(Math) {
    using Sums = SumsOf<Math, Work>;
    const int blocks =
        ceil_div(work.width, kWarpUnits) * ceil_div(work.batch, groups * Sums::kColumns);
    const gpu::LaunchShape shape{blocks, kProductThreads,
                                 kProductWarps * sizeof(typename Sums::Partial), context.stream};
    gpu::launch(single_step<Math, Work>,
                shape.with_dependent_launch(gpu::supports_dependent_launch(context)), work, groups);
  });
}

template void step_in_tiles(const Context&, DType, const SingleCells&, int);
template void step_in_tiles(const Context&, DType, const SingleProjection&, int);

}  // namespace hotlayers::lstm_detail
