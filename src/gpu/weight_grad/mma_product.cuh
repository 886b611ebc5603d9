#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <numeric>

#include "gpu/async_copy.cuh"
#include "gpu/mma.cuh"
#include "gpu/runtime.cuh"

namespace hotlayers::gpu {

/// The weight gradient's product on mma.sync. Pairs are its K, so both operands are read
/// transposed.
template <class Math, class Shape>
class MmaProduct {
 public:
  using Element = typename Math::Element;
  static constexpr int kStepsInFlight = 0;
  static constexpr int kAlignment = 16;

  __device__ static int place(int row, int unit) {
    // The units of a row that trade places, so that eight rows have each unit in other banks.
    constexpr int kSwizzled = sizeof(Element) == 2 ? std::gcd(Shape::kTile / 8, 8) : 1;
    return row * Shape::kRowBytes + 16 * (unit ^ row % 8 * kSwizzled / 8);
  }

  /// A whole warp makes it.
  __device__ MmaProduct() {
    find_places<true>(outputs_at_, first_output());
    find_places<false>(inputs_at_, first_input());
  }

  __device__ void multiply(const std::byte* stage) {
    const std::byte* inputs = stage + Shape::kStageBytes / 2;
#pragma unroll
    for (int first = 0; first < Shape::kPairs; first += Shape::kPairWarps * kMmaPairs) {
      const int rows = first * Shape::kRowBytes;
      uint4 a[kOutputTiles];
#pragma unroll
      for (int m = 0; m < kOutputTiles; ++m) a[m] = load<true>(stage + rows + outputs_at_[m]);
#pragma unroll
      for (int n = 0; n < kInputTiles; ++n) {
        const uint4 b = load<false>(inputs + rows + inputs_at_[n]);
#pragma unroll
        for (int m = 0; m < kOutputTiles; ++m) {
          Math::multiply_add(sums_[m][2 * n], a[m], {b.x, b.y});
          Math::multiply_add(sums_[m][2 * n + 1], a[m], {b.z, b.w});
        }
      }
    }
  }

  /// The warps that split the pairs add up in `scratch`, one after another.
  __device__ void store(Accumulator<Element>* tile, std::byte* scratch) {
    static_assert(Shape::kPairWarps == 1 ||
                  sizeof(Sum) * Shape::kTile * Shape::kTile <= Shape::kStages * Shape::kStageBytes);
    using Two = Vector<Sum, 2>;
    Two* running = reinterpret_cast<Two*>(scratch) + threadIdx.x % kTileThreads;
    for (int turn = 0; turn < Shape::kPairWarps; ++turn) {
      __syncthreads();
      if (turn != pair_warp()) continue;
#pragma unroll
      for (int i = 0; i < kOutputTiles * kInputTiles * 4; ++i) {
        const int m = i / 2 / (2 * kInputTiles), n = i / 2 % (2 * kInputTiles), half = i % 2;
        Two two{sums_[m][n][2 * half], sums_[m][n][2 * half + 1]};
        if (turn > 0)
          two = {two[0] + running[i * kTileThreads][0], two[1] + running[i * kTileThreads][1]};
        const int output = first_output() + 16 * m + 8 * half + lane_index() / 4;
        const int input = first_input() + 8 * n + lane_index() % 4 * 2;
        if (turn < Shape::kPairWarps - 1) {
          running[i * kTileThreads] = two;
        } else {
          two.store(tile + output * Shape::kTile + input);
        }
      }
    }
  }

 private:
  using Sum = Accumulator<Element>;
  static constexpr int kMmaPairs = 32 / sizeof(Element);
  static constexpr int kOutputTiles = Shape::kTile / Shape::kOutputWarps / 16;
  static constexpr int kInputTiles = Shape::kTile / Shape::kInputWarps / 16;
  static constexpr int kTileThreads = Shape::kThreads / Shape::kPairWarps;
  static_assert(Shape::kPairs % (Shape::kPairWarps * kMmaPairs) == 0);

  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int first_output() { return warp() % Shape::kOutputWarps * kOutputTiles * 16; }
  __device__ static int first_input() {
    return warp() / Shape::kOutputWarps % Shape::kInputWarps * kInputTiles * 16;
  }
  __device__ static int pair_warp() { return threadIdx.x / kTileThreads; }

  /// Where this lane's share of each tile's load lies, in the first of this warp's pairs.
  template <bool kFirst, int kTiles>
  __device__ static void find_places(int (&places)[kTiles], int column) {
    const int lane = lane_index(), first = pair_warp() * kMmaPairs;
    if constexpr (sizeof(Element) == 2) {
      const int pair = first + (kFirst ? lane % 8 + lane / 16 * 8 : lane % 16);
      const int unit = column / 8 + (kFirst ? lane / 8 % 2 : lane / 16);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) places[i] = held_in_register(place(pair, unit + 2 * i));
    } else {
      const int at =
          held_in_register<int>(place(first + lane % 4, 0) + (column + lane / 4) * sizeof(Element));
#pragma unroll
      for (int i = 0; i < kTiles; ++i) places[i] = at + 16 * i * sizeof(Element);
    }
  }

  /// Sixteen columns of one instruction's pairs: as its first operand, or as two of its second.
  template <bool kFirst>
  __device__ static uint4 load(const std::byte* from) {
    uint4 words;
    if constexpr (sizeof(Element) == 2) {
      cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(from), words.x,
                                    words.y, words.z, words.w);
      return words;
    } else {
      // A column's second word is four pairs on, or the rest of a float64.
      constexpr int kSecond = sizeof(Element) == 4 ? Shape::kRowBytes : 1;
      constexpr int kEightColumns = 2 * sizeof(Element);
      const auto* mine = reinterpret_cast<const uint32_t*>(from);
      words = {mine[0], mine[kEightColumns], mine[kSecond], mine[kEightColumns + kSecond]};
      return kFirst ? words : uint4{words.x, words.z, words.y, words.w};
    }
  }

  int outputs_at_[kOutputTiles], inputs_at_[kInputTiles];
  Sum sums_[kOutputTiles][2 * kInputTiles][4] = {};
};

}  // namespace hotlayers::gpu
