#pragma once

#include "gpu/runtime.cuh"
#include "ops/norm/tuning.h"

namespace hotlayers::norms {

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

/// Over each group of `lanes` neighbours, a power of two. All of them get the same bits.
__device__ inline float2 sum_lanes(float2 value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    value = value + float2{__shfl_xor_sync(gpu::kFullWarp, value.x, distance),
                           __shfl_xor_sync(gpu::kFullWarp, value.y, distance)};
  }
  return value;
}

/// Adds up pairs over the threads that share a row: by warp, by block, and then by team, whose
/// `Exchange` has
///
///   begin()             by the block, once
///   sum(round, value)   by the block, for the block's value
///
/// Rounds take two buffers in turn. Nobody writes round n + 2 before all have written round n + 1,
/// which they do after reading round n.
template <class Exchange>
class RowSums {
 public:
  __device__ RowSums(const Config& config, const Exchange& exchange)
      : config_(config),
        exchange_(exchange),
        warps_(config.row_threads / gpu::kWarpSize),
        first_warp_(threadIdx.x / config.row_threads * warps_) {
    exchange_.begin();
  }

  __device__ float2 operator()(float2 value) {
    constexpr int kMaxWarps = kMaxThreads / gpu::kWarpSize;
    __shared__ float2 buffers[2][kMaxWarps];
    value = sum_lanes(value, config_.row_threads);
    if (config_.row_threads <= gpu::kWarpSize) return value;

    float2* buffer = buffers[round_ % 2];
    if (gpu::lane_index() == 0) buffer[threadIdx.x / gpu::kWarpSize] = value;
    __syncthreads();
    const int lanes = 1 << (32 - __clz(warps_ - 1));
    const int warp = threadIdx.x & (lanes - 1);
    value = sum_lanes(warp < warps_ ? buffer[first_warp_ + warp] : float2{}, lanes);
    if (config_.blocks > 1) value = exchange_.sum(round_, value);
    ++round_;
    return value;
  }

 private:
  const Config& config_;
  Exchange exchange_;
  int warps_, first_warp_;
  uint32_t round_ = 0;
};

}  // namespace hotlayers::norms
