#pragma once

#include "gpu/gather_gemm/int8_epilogue.cuh"
#include "gpu/gather_gemm/layouts.cuh"
#include "gpu/gather_gemm/operands.h"
#include "gpu/gather_gemm/rows.cuh"
#include "gpu/mma.cuh"
#include "gpu/prologue.cuh"

namespace hotlayers::gpu {

/// One warp's product for one group of slots, on mma.sync.
///
/// No other warp needs its input rows, so they go from global memory straight to the tensor cores'
/// registers. Lane (g, t) loads the t-th piece of the rows of slots 4g to 4g + 3, and ends with
/// results for slots 8t to 8t + 7.
template <class Math, class Shape, class Rows>
class WarpTile {
  static constexpr int kSliceBytes = MmaLayout::slice_bytes(Shape::kStepBytes);
  static constexpr int kSlices = Shape::kStepBytes / kSliceBytes;
  static constexpr int kPieceBytes = kSliceBytes / 4;
  static constexpr int kParts = kPieceBytes / 8;
  static constexpr int kTiles = Shape::kColumns / 16;
  using Piece = std::conditional_t<kParts == 2, uint4, uint2>;

 public:
  /// This lane's part of one step of its four rows.
  struct Fragment {
    Piece pieces[kSlices][4];
  };

  __device__ WarpTile(const Rows& rows, int group)
      : rows_(rows), reader_(rows.source_reader(group, lane_index() / 4)), group_(group) {
    rows.prefetch_destinations(group);
  }

  __device__ SourceVector sources(int tap, int first_tap = 0) const {
    return tap == kNoTap ? SourceVector{-1, -1, -1, -1} : reader_.sources(first_tap + tap);
  }

  __device__ static Fragment gather(const GemmOperands& operands, SourceVector sources, int step) {
    const int first = step * Shape::kStepBytes + lane_index() % 4 * kPieceBytes;
    const RowAddresses input(operands, first);
    Fragment fragment;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint32_t source = element(sources, row);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        // Lanes past the end of the row treat every source as missing.
        const uint32_t limit = first + slice * kSliceBytes < operands.input_bytes ? INT32_MAX : 0;
        load_or_zero(fragment.pieces[slice][row], input[source] + slice * kSliceBytes, source,
                     limit);
      }
    }
    return fragment;
  }

  /// For the fragment that `gather` gave. Missing rows stay zero.
  __device__ static void apply(const Prologue& prologue, Fragment& fragment, SourceVector sources,
                               int step) {
    using T = typename Math::Element;
    const int first = step * Shape::kStepBytes + lane_index() % 4 * kPieceBytes;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const UnitPrologue<T> transform(prologue, (first + slice * kSliceBytes) / sizeof(T));
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        Piece& piece = fragment.pieces[slice][row];
        if (element(sources, row) >= 0) piece = transform(piece);
      }
    }
  }

  /// `weights` is one packed step in shared memory.
  __device__ void multiply(const Fragment& fragment, const std::byte* weights) {
    const uint4* units = reinterpret_cast<const uint4*>(weights) + lane_index();
#pragma unroll
    for (int i = 0; i < kSlices * kTiles * kParts; ++i) {
      const uint4 unit = units[i * kWarpSize];
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        Math::multiply_add(result_.sums[row][i / kParts % kTiles], unit,
                           part_of(fragment.pieces[i / kParts / kTiles][row], i % kParts));
      }
    }
  }

  __device__ void finish(const Epilogue& epilogue, int column_tile) {
#pragma unroll
    for (int row = 0; row < MmaLayout::kRows; ++row) {
      result_.destinations[row] =
          rows_.destination(group_ * kGroupSlots + lane_index() % 4 * MmaLayout::kRows + row);
    }
    result_.finish(epilogue, column_tile, group_);
  }

 private:
  /// Only the load is predicated. From an `if`, the compiler would also put each address behind its
  /// predicate, and the loads would leave one by one.
  __device__ static void load_or_zero(Piece& to, const std::byte* from, uint32_t source,
                                      uint32_t limit) {
    to = {};
    if constexpr (kParts == 2) {
      asm volatile(
          "{ .reg .pred exists; setp.lt.u32 exists, %5, %6;\n"
          "  @exists ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
          : "l"(from), "r"(source), "r"(limit));
    } else {
      asm volatile(
          "{ .reg .pred exists; setp.lt.u32 exists, %3, %4;\n"
          "  @exists ld.global.nc.v2.b32 {%0, %1}, [%2]; }"
          : "+r"(to.x), "+r"(to.y)
          : "l"(from), "r"(source), "r"(limit));
    }
  }

  __device__ static uint2 part_of(uint2 piece, int) { return piece; }
  __device__ static uint2 part_of(uint4 piece, int part) {
    return part == 0 ? uint2{piece.x, piece.y} : uint2{piece.z, piece.w};
  }

  const Rows& rows_;
  typename Rows::SourceReader reader_;
  int group_;
  WarpResult<typename Math::Element, MmaLayout, MmaLayout::kRows, Shape::kColumns> result_;
};

}  // namespace hotlayers::gpu
