#pragma once

#include <cuda/std/array>

#include "gpu/bit_cast.cuh"
#include "gpu/runtime.cuh"
#include "ops/lstm/plan.h"

// What the warps of a persistent kernel agree on.

namespace hotlayers::lstm_detail {

/// Makes the compiler compute a value here. It would rather do so where the value is used, which is
/// after a wait, when the whole team depends on every cycle.
template <class Value>
__device__ Value pinned(const Value& value) {
  auto words = cuda::std::bit_cast<cuda::std::array<uint32_t, sizeof(Value) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words) asm volatile("" : "+r"(word));
  return cuda::std::bit_cast<Value>(words);
}

/// A pinned pointer has lost its address space, without which its accesses are slower.
template <class Element>
__device__ Element* in_global(Element* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// Kernels use a packed batch's positions as they are listed, which count from before the window.
__device__ inline int origin_of(const Recurrence& layer) {
  return layer.is_packed ? -layer.lengths.skipped_rows : 0;
}

/// A thread's elements in a buffer of [rows][D][units], which may be absent.
template <class Element>
class InRows {
 public:
  __device__ InRows(const Recurrence& layer, void* buffer, int direction, int unit)
      : first_(pinned(static_cast<Element*>(buffer) +
                      layer.in_rows(origin_of(layer), 0, direction, layer.padded_units(), unit))),
        row_bytes_(pinned<uint32_t>(
            buffer == nullptr ? 0 : layer.directions * layer.padded_units() * sizeof(Element))) {}

  __device__ bool exists() const { return row_bytes_ != 0; }
  /// Unsigned factors make this one instruction.
  __device__ Element* operator[](uint32_t row) const {
    auto* first = reinterpret_cast<std::byte*>(first_);
    return in_global(reinterpret_cast<Element*>(first + uint64_t{row} * row_bytes_));
  }

 private:
  Element* first_;
  uint32_t row_bytes_;
};

struct Launch {
  int first_team = 0;
  std::byte* ring = nullptr;
};

/// A block's share of a layer.
struct Share {
  int direction;
  /// See Recurrence::sequence_at.
  int first_place, first_unit;
  /// A team stops with its longest sequence, and takes at least one step.
  int steps;

  /// All the lanes of a warp call this together.
  __device__ static Share of(const Recurrence& layer, const Plan& plan, const Launch& launch) {
    const int team = launch.first_team + blockIdx.x / plan.blocks;
    const int first = team / layer.directions * plan.tiles * plan.columns;
    const int count = min(plan.tiles * plan.columns, layer.batch - first);
    int longest = 1;
    for (int i = gpu::lane_index(); i < count; i += gpu::kWarpSize) {
      longest = max(longest, layer.length_of(layer.sequence_at(first + i)));
    }
    return {team % layer.directions, first, static_cast<int>(blockIdx.x % plan.blocks * plan.units),
            __reduce_max_sync(gpu::kFullWarp, longest)};
  }
};

/// Every step gives each tile a turn.
struct Turn {
  int step = 0, tile = 0;

  __device__ uint32_t count(const Plan& plan) const {
    return static_cast<uint32_t>(step) * plan.tiles + tile;
  }
  __device__ Turn next(const Plan& plan) const {
    return tile + 1 < plan.tiles ? Turn{step, tile + 1} : Turn{step + 1, 0};
  }
};

/// Where in shared memory a vector lies.
__device__ inline int vector_at(const Plan& plan, int buffer, int column) {
  return plan.vectors_at + buffer * plan.buffer_bytes + column * plan.vector_stride;
}

/// Turns take two buffers of sums in turn, so that one is written while the other is read.
__device__ inline int sums_offset(const Plan& plan, Turn turn) {
  return turn.count(plan) % 2 * plan.sums_bytes;
}

/// Where the product warps and the cell warps meet.
__device__ inline void sync_roles(const Plan& plan) {
  asm volatile("bar.sync 1, %0;" ::"r"(plan.threads) : "memory");
}

/// A thread owns `width` neighbouring items of a block's `count`, but they lie in shared memory
/// with every thread's first item first, so that a warp's accesses are dense. Gives the item at a
/// place.
__device__ inline int item_at(int place, int count, int width) {
  const int thread_bits = __ffs(count) - __ffs(width);  // Both are powers of two.
  return (place * width & (count - 1)) + (place >> thread_bits);
}

}  // namespace hotlayers::lstm_detail
