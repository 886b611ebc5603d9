#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gpu/barrier.cuh"
#include "gpu/prologue.cuh"
#include "gpu/runtime.cuh"
#include "gpu/tensor_map.cuh"
#include "gpu/wgmma.cuh"
#include "ops/conv2d/launches.h"

// The ring of stages that the sm_90 kernels share. One thread orders the copies into a stage, some
// warps may transform it there, and the consumers only multiply.

namespace hotlayers::conv {

using gpu::kPanelColumns, gpu::kPanelRowBytes;

inline constexpr int kWarpgroupThreads = gpu::kWarpgroupWarps * gpu::kWarpSize;
inline constexpr int kPrologueThreads = kWarpgroupThreads - gpu::kWarpSize;
inline constexpr int kPrologueWarps = kPrologueThreads / gpu::kWarpSize;

struct Ring {
  gpu::Barrier loaded[kMaxStages], transformed[kMaxStages], drained[kMaxStages];

  __device__ void init(int stage, int transforming_warps, int consumer_warps) {
    loaded[stage].init(1);
    transformed[stage].init(transforming_warps);
    drained[stage].init(consumer_warps);
  }
};

/// Each role's place in the ring.
struct Turn {
  uint32_t stage = 0, round = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, ++round;
  }
};

__device__ inline void arrive_as_warp(gpu::Barrier& barrier) {
  __syncwarp();
  if (gpu::lane_index() == 0) barrier.arrive();
}

/// For the one warpgroup of a block that needs it.
__device__ inline void sync_warpgroup() { gpu::sync_threads<kWarpgroupThreads>(); }

/// The images that a kernel gathers from.
struct Source {
  gpu::WindowMap map;
  Walk walk;
  TapTable table;
  gpu::Prologue prologue;

  Source(const AlignedImages& images, const Walk& walk, const TapTable& table, int panel_rows)
      : map(images.view(), {table.origin.y, walk.y.step, walk.y.positions.value()},
            {table.origin.x, walk.x.step, walk.x.positions.value()}, panel_rows),
        walk(walk),
        table(table),
        prologue(images.prologue()) {}

  /// The first pixel of a slot's window.
  __device__ Walk::Position window(int slot) const {
    const Walk::Position at = walk.position(slot);
    return {at.image, table.origin.y + at.y * walk.y.step, table.origin.x + at.x * walk.x.step};
  }

  __device__ void load(void* panel, gpu::Barrier& barrier, Walk::Position window, TapTable::Tap tap,
                       int channel) const {
    map.load(panel, barrier, window.image, window.y, window.x, channel, tap.y, tap.x);
  }

  /// A warpgroup's last three warps call it. A thread keeps to the same 8 channels of every row.
  template <class T, int kRows>
  __device__ void transform(std::byte* panel, int first_slot, TapTable::Tap tap,
                            const gpu::UnitPrologue<T>& apply) const {
    constexpr int kRowsAtOnce = kPrologueThreads / 8;
    constexpr int kBatch = kRows > 64 ? 4 : 3;
    const int thread = threadIdx.x % kWarpgroupThreads - gpu::kWarpSize;
    const auto unit = [&](int row) -> uint4& {
      return reinterpret_cast<uint4*>(panel)[row * 8 + (thread % 8 ^ row % 8)];
    };
#pragma unroll 1
    for (unsigned first = thread / 8; first < kRows; first += kBatch * kRowsAtOnce) {
      uint4 units[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kRowsAtOnce < kRows) units[i] = unit(first + i * kRowsAtOnce);
      }
      uint32_t padding = 0;
      if (table.meets_padding) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Walk::Position at = walk.position(first_slot + first + i * kRowsAtOnce);
          padding |= (walk.source(at, table.offset(tap)) == Walk::kNone) << i;
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint4 result = apply(units[i]);
        const unsigned row = first + i * kRowsAtOnce;
        if (row < kRows && (padding >> i & 1) == 0) unit(row) = result;
      }
    }
  }

  template <class T>
  __device__ gpu::UnitPrologue<T> own_prologue(int first_channel) const {
    return {prologue, first_channel + static_cast<int>(threadIdx.x % 8 * 8)};
  }
};

/// Ends the prologue's work on a stage. wgmma reads through another proxy than the one that wrote.
__device__ inline void publish(gpu::Barrier& transformed) {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  arrive_as_warp(transformed);
}

/// Swizzled panels start at multiples of 1024 bytes.
__device__ inline std::byte* aligned_shared_memory() {
  extern __shared__ __align__(16) std::byte conv_memory[];
  return conv_memory + -gpu::shared_address(conv_memory) % 1024;
}

template <class Body>
void dispatch_half(DType dtype, const Body& body) {
  dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

/// Rounds sums[64 channels][pixel] into rows[pixel][unit of 8 channels ^ pixel % 8]. Each stmatrix
/// transposes 16 channels by 16 pixels.
template <class T, int kTiles, int kRowUnits>
__device__ __forceinline__ void write_transposed(const float (&sums)[kTiles][4],
                                                 uint4 (*rows)[kRowUnits], int first_unit) {
  const int lane = gpu::lane_index();
  const int unit =
      first_unit + threadIdx.x / gpu::kWarpSize % gpu::kWarpgroupWarps * 2 + lane / 8 % 2;
  uint4* mine = &rows[lane / 16 * 8 + lane % 8][unit ^ lane % 8];
#pragma unroll
  for (int i = 0; i < kTiles; i += 2) {
    cute::SM90_U16x8_STSM_T::copy(
        gpu::pack<T>(sums[i][0], sums[i][1]), gpu::pack<T>(sums[i][2], sums[i][3]),
        gpu::pack<T>(sums[i + 1][0], sums[i + 1][1]), gpu::pack<T>(sums[i + 1][2], sums[i + 1][3]),
        *reinterpret_cast<cute::uint128_t*>(mine + i * 8 * kRowUnits));
  }
}

}  // namespace hotlayers::conv
