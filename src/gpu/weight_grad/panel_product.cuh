#pragma once

#include "gpu/runtime.cuh"
#include "gpu/wgmma.cuh"

// A warpgroup's share of a weight gradient. Each operand lies as panels, with a row for each pair.

namespace hotlayers::gpu {

/// sums[input][output] += input x output_grad over a step's pairs. They are the product's depth, so
/// wgmma reads both operands transposed, as they lie. The addresses are of the first panels. It
/// returns when all but the last `kStepsInFlight` steps are done.
template <class T, int kPairs, int kStepsInFlight = 0, int kPanels, int kTiles>
__device__ __forceinline__ void add_pairs(float (&sums)[kPanels][kTiles][4], uint32_t input,
                                          uint32_t output_grad) {
  constexpr int kPanelBytes = kPairs * kPanelRowBytes;
  const uint64_t inputs = swizzled_tile_descriptor(input, kPanelBytes);
  const uint64_t outputs = swizzled_tile_descriptor(output_grad, kPanelBytes);
  if constexpr (kStepsInFlight == 0) pin_registers(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int at = 0; at < kPanelBytes; at += 16 * kPanelRowBytes) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      wgmma<T, Major::MN>(sums[i], advance_descriptor(inputs, i * kPanelBytes + at),
                          advance_descriptor(outputs, at));
    }
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<kStepsInFlight>();
}

/// Writes what add_pairs has summed as [output][input], with `row` inputs to an output.
template <int kPanels, int kTiles>
__device__ __forceinline__ void store_partial_sums(float (&sums)[kPanels][kTiles][4], float* to,
                                                   int row) {
  pin_registers(sums);
  const int lane = lane_index();
  to += lane % 4 * 2 * row + warp_index() % kWarpgroupWarps * 16 + lane / 4;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile, to += 8 * row) {
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      to[i % 2 * row + i / 4 * kPanelColumns + i / 2 % 2 * 8] = sums[i / 4][tile][i % 4];
    }
  }
}

}  // namespace hotlayers::gpu
