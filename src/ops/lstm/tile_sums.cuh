#pragma once

#include "gpu/mma.cuh"
#include "gpu/runtime.cuh"
#include "ops/lstm/plan.h"

namespace hotlayers::lstm_detail {

/// The elements of a *packet* of 16 bytes, and of a *trip*, which is four of them along the depth.
template <class T>
constexpr int kPacket = 16 / sizeof(T);
template <class T>
constexpr int kTripDepth = 4 * kPacket<T>;

/// A warp's products of 16 units, each with `kRows` rows of weights, and `kTiles` tiles of
/// sequences. A block's warps form *groups*. Each group has sequences of its own, and its warps
/// share out the depth.
template <class Math, int kRows, int kTiles>
class TileSums {
  using Real = gpu::Accumulator<typename Math::Element>;

 public:
  static constexpr int kColumns = kTiles * kMaxColumns;
  using Sums = gpu::Vector<Real, kRows>;
  /// A warp's shared memory, which it may use for anything until `share`.
  using Partial = Sums[kColumns][kWarpUnits + 1];

  /// Lane (g, t) brings packet t of the weights of units g and g + 8, and of each tile's column g.
  __device__ void add(int row, uint4 low, uint4 high, const gpu::Vector<uint4, kTiles>& columns) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4 b = columns[tile];
      Math::multiply_add(c_[row][tile], {low.x, high.x, low.y, high.y}, {b.x, b.y});
      Math::multiply_add(c_[row][tile], {low.z, high.z, low.w, high.w}, {b.z, b.w});
    }
  }

  /// The whole block calls it, and can then read all the warps' sums.
  __device__ void share(Partial* partials) const {
    const int group = gpu::lane_index() / 4, member = gpu::lane_index() % 4;
    Partial& own = partials[gpu::warp_index()];
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      Sums& sums = own[i / 4 * 8 + 2 * member + i % 2][i % 4 / 2 * 8 + group];
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row] = c_[row][i / 4][i % 4];
    }
    __syncthreads();
  }

  /// Adds up what so many warps have shared.
  __device__ static Sums total(const Partial* partials, int parts, int column, int unit) {
    Sums sums{};
    for (int part = 0; part < parts; ++part) {
      const Sums partial = partials[part][column][unit];
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row] += partial[row];
    }
    return sums;
  }

  /// Adds up the sums of each group's `parts` warps, and calls `take(column, unit, sums)` for the
  /// block's first `columns` and `units`.
  template <class Take>
  __device__ void finish(Partial* partials, int parts, int columns, int units,
                         const Take& take) const {
    share(partials);
    const int unit = threadIdx.x % kWarpUnits;
    if (unit >= units) return;
    columns = min(columns, kProductWarps / parts * kColumns);
    for (int column = threadIdx.x / kWarpUnits; column < columns;
         column += kProductThreads / kWarpUnits) {
      take(column, unit,
           total(partials + column / kColumns * parts, parts, column % kColumns, unit));
    }
  }

 private:
  Real c_[kRows][kTiles][4] = {};
};

}  // namespace hotlayers::lstm_detail
