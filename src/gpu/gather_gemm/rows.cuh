#pragma once

#include "core/gather_table.h"
#include "gpu/async_copy.cuh"
#include "gpu/gather_gemm/operands.h"
#include "gpu/runtime.cuh"

namespace hotlayers::gpu {

inline constexpr int kGroupSlots = GatherTable::kGroupSlots;
inline constexpr int kWordTaps = GatherTable::kWordTaps;
inline constexpr int kNoTap = -1;

/// The sources of four consecutive slots. Negative ones stand for rows of zeros.
using SourceQuad = int4;

__device__ inline int element(SourceQuad quad, int i) {
  return i == 0 ? quad.x : i == 1 ? quad.y : i == 2 ? quad.z : quad.w;
}

/// The address of one byte of each input row.
class RowAddresses {
 public:
  __device__ RowAddresses(const GemmOperands& operands, int column_byte)
      : first_(operands.input + column_byte), pitch_(operands.input_pitch) {
    // Hides the sum, or the compiler would add its two parts again for every row.
    asm("" : "+l"(first_));
  }

  __device__ const std::byte* operator[](uint32_t row) const {
    return first_ + uint64_t{row} * pitch_;
  }

 private:
  const std::byte* first_;
  uint32_t pitch_;
};

/// The `Rows` policy of a sparse map.
struct TableRows {
  GatherTable table;

  /// One quad of slots, and those at fixed distances after it.
  struct Quads {
    const SourceQuad* first;
    int taps;

    __device__ SourceQuad sources(int tap, int groups_on = 0, int quads_on = 0) const {
      return __ldg(first + (groups_on * taps + tap) * (kGroupSlots / 4) + quads_on);
    }
  };

  __device__ int taps() const { return table.taps; }
  __device__ int count() const { return __ldg(table.count); }
  __device__ int destination(int slot) const { return __ldg(table.destinations + slot); }

  /// Which of the taps from 32 * word up the group uses.
  __device__ uint32_t mask(int group, int word) const { return __ldg(&table.mask(group, word)); }

  __device__ Quads quads(int group, int quad) const {
    return {reinterpret_cast<const SourceQuad*>(table.group_sources(group, 0)) + quad, table.taps};
  }

  __device__ void prefetch_sources(int group, int tap) const {
    prefetch_l2(table.group_sources(group, tap));
  }
  __device__ void prefetch_destinations(int group) const {
    prefetch_l2(table.destinations + group * kGroupSlots);
  }
};

/// Removes the highest bit of a mask and gives its place, or kNoTap if there is none.
__device__ inline int take_tap(uint32_t& mask) {
  const int tap = 31 - __clz(mask);
  mask &= ~(1U << (tap & 31));
  return tap;
}

}  // namespace hotlayers::gpu
