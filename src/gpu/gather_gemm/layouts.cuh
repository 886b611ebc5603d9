#pragma once

#include "gpu/runtime.cuh"

// How each kind of tensor-core instruction wants its weights, and where it leaves its results.
//
// A lane's results are scattered over the packed columns. The weights are packed in an order that
// makes them adjacent in the output, so the epilogue stores whole sectors straight from registers:
// `kLanes` lanes hold a span of a row side by side, each a vector of `kVectorWidth` columns.

namespace hotlayers::gpu {

/// Where 8 bytes of a packed step come from: a column of the tile, and a byte of the step.
struct WeightPosition {
  int column, byte;
};

/// mma.sync, with the weights as its first operand. Its second takes consecutive registers from one
/// row, just as a wide load leaves them. The other way round, every product needs four moves.
struct MmaLayout {
  static constexpr int kLanes = 8;
  static constexpr int kRows = 8;
  /// Lanes that hold the same columns differ in these bits.
  static constexpr int kRowLaneBits = 0b00011;

  __host__ __device__ static constexpr int vector_width(int columns) {
    return min_of((columns & -columns) / kLanes, 8);
  }
  /// A row's four lanes load this much of it at once.
  __host__ __device__ static constexpr int slice_bytes(int step_bytes) {
    return min_of(step_bytes, 64);
  }
  __device__ static int lane_in_span() { return lane_index() / 4; }

  /// `sums` is [8 slots][16 columns][4].
  template <class Sums>
  __device__ static auto& at(Sums& sums, int row, int column) {
    return sums[row % 4][column / 2][column % 2 * 2 + row / 4];
  }

  /// A step is [slice][16 columns][8 bytes of a lane's load][lane], in units of 16 bytes.
  __device__ static WeightPosition weight_position(int unit, int half, int columns,
                                                   int step_bytes) {
    const int lane = unit % kWarpSize;
    const int parts = slice_bytes(step_bytes) / 32;
    const int part = unit / kWarpSize % parts;
    const int tile = unit / kWarpSize / parts % (columns / 16);
    const int slice = unit / kWarpSize / parts / (columns / 16);
    const int own = 2 * tile + half;
    const int length = vector_width(columns);
    return {(own / length * kLanes + lane / 4) * length + own % length,
            ((slice * 4 + lane % 4) * parts + part) * 8};
  }
  __device__ static uint4 weight_unit(uint2 first, uint2 second) {
    return {first.x, second.x, first.y, second.y};
  }

 private:
  __host__ __device__ static constexpr int min_of(int a, int b) { return a < b ? a : b; }
};

/// wgmma, with the weights as its second operand.
struct WgmmaLayout {
  static constexpr int kLanes = 4;
  static constexpr int kRowLaneBits = 0b11100;

  __host__ __device__ static constexpr int vector_width(int) { return 8; }
  __device__ static int lane_in_span() { return lane_index() % 4; }

  /// `sums` is [subtile of 64 slots][8 columns][4].
  template <class Sums>
  __device__ static auto& at(Sums& sums, int row, int column) {
    return sums[row / 2][column / 2][row % 2 * 2 + column % 2];
  }

  /// A step is [column][128 bytes], swizzled.
  __device__ static WeightPosition weight_position(int unit, int half) {
    const int packed = unit / 8;
    const int within = packed % 32;
    return {packed - within + within % 8 / 2 * 8 + within / 8 * 2 + within % 2,
            (unit % 8 ^ packed % 8) * 16 + half * 8};
  }
  __device__ static uint4 weight_unit(uint2 first, uint2 second) {
    return {first.x, first.y, second.x, second.y};
  }
};

}  // namespace hotlayers::gpu
