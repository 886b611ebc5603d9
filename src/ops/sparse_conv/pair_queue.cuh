#pragma once

#include <cub/block/block_scan.cuh>

#include "core/gather_table.h"
#include "gpu/async_copy.cuh"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"

namespace hotlayers::sparse {

/// The blocks that work on one tap.
struct TapBlocks {
  int tap, first, count;
};

/// Deals `blocks` to the taps: one each, and the rest by their pairs. So all blocks take equally
/// long, and sweep the rows together, which lets them share the L2 cache. A whole warp calls it,
/// and gets the first tap that `wanted` accepts.
template <class Wanted>
__device__ TapBlocks find_tap_blocks(const GatherTable& table, int blocks, const Wanted& wanted) {
  using gpu::kFullWarp, gpu::kWarpSize;
  if (table.taps == 1) return {0, 0, blocks};
  const int lane = gpu::lane_index();
  // In runs of pairs, so that the sum fits in 32 bits.
  const int run = ceil_div(table.slots() * table.taps, int64_t{1} << 30) + 1;
  const auto load = [&](int tap) {
    return tap < table.taps ? __ldg(table.pair_counts + tap) / run + 1 : 0;
  };
  int total = 0;
  for (int first = 0; first < table.taps; first += kWarpSize) {
    total += __reduce_add_sync(kFullWarp, load(first + lane));
  }
  const auto share = [&](int work) {
    return static_cast<int>(int64_t{work} * (blocks - table.taps) / total);
  };

  for (int first = 0, before = 0;; first += kWarpSize) {
    const int tap = first + lane;
    const int own = load(tap);
    int through = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kFullWarp, through, distance);
      if (lane >= distance) through += earlier;
    }
    through += before;
    const int start = tap + share(through - own);
    const int count = tap + 1 + share(through) - start;
    if (const uint32_t hits = __ballot_sync(kFullWarp, wanted(TapBlocks{tap, start, count}))) {
      const int hit = __ffs(hits) - 1;
      return {first + hit, __shfl_sync(kFullWarp, start, hit), __shfl_sync(kFullWarp, count, hit)};
    }
    before = __shfl_sync(kFullWarp, through, kWarpSize - 1);
  }
}

/// Lists a block's share of one tap's pairs, a batch at a time, in shared memory and a fixed order.
///
/// The tensor cores thus multiply no gaps, and no list of pairs takes up device memory. The block
/// strides over the groups. It first lists those that use the tap, then their pairs.
template <int kThreads>
class PairQueue {
  static constexpr int kBatchGroups = 32;
  static constexpr int kGroupVectors = GatherTable::kGroupSlots / 4;
  static constexpr int kThreadVectors = kBatchGroups * kGroupVectors / kThreads;
  static constexpr int kScanGroups = 512;
  static constexpr int kThreadGroups = kScanGroups / kThreads;
  static constexpr int kCapacity = 2 * kBatchGroups * GatherTable::kGroupSlots;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct alignas(8) Pair {
    int32_t input, output;
  };

  struct Storage {
    Pair pairs[kCapacity];
    int32_t groups[kScanGroups];
    typename Scan::TempStorage scan;
  };

  __device__ PairQueue(const GatherTable& table, const TapBlocks& blocks, int block,
                       Storage& storage)
      : table_(table),
        storage_(storage),
        tap_(blocks.tap),
        next_group_(block - blocks.first),
        group_stride_(blocks.count),
        groups_(ceil_div(table.slots_in_use(), GatherTable::kGroupSlots)) {}

  /// Moves on to the next `wanted` pairs, and says how many there are: fewer only at the end.
  /// Every thread calls it.
  __device__ int take(int wanted) {
    head_ += taken_;
    while (tail_ - head_ < wanted && (listed_ > used_ || next_group_ < groups_)) {
      __syncthreads();  // Everyone is done with what this will overwrite.
      if (listed_ > used_) {
        list_pairs();
      } else {
        list_groups();
      }
      __syncthreads();
    }
    return taken_ = min(tail_ - head_, wanted);
  }

  /// Past what `take` said, they are garbage. They do not wrap around, if it always wants the same
  /// power of two.
  __device__ const Pair* taken() const { return storage_.pairs + (head_ & (kCapacity - 1)); }

 private:
  __device__ void list_groups() {
    const auto group = [&](int i) {
      return next_group_ + (threadIdx.x * kThreadGroups + i) * group_stride_;
    };
    uint32_t used = 0;
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      if (group(i) >= groups_) continue;
      const uint32_t mask =
          table_.is_identity() ? 1 : __ldg(&table_.mask(group(i), tap_ / GatherTable::kWordTaps));
      used |= (mask >> tap_ % GatherTable::kWordTaps & 1) << i;
    }
    int at;
    Scan(storage_.scan).ExclusiveSum(__popc(used), at, listed_);
#pragma unroll
    for (int i = 0; i < kThreadGroups; ++i) {
      if (used >> i & 1) storage_.groups[at++] = group(i);
    }
    used_ = 0;
    next_group_ += kScanGroups * group_stride_;
  }

  __device__ void list_pairs() {
    using SlotVector = gpu::Vector<int32_t, 4>;
    SlotVector inputs[kThreadVectors], outputs[kThreadVectors];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kThreadVectors; ++i) {
      const int vector = threadIdx.x * kThreadVectors + i;
      inputs[i] = {-1, -1, -1, -1};
      if (used_ + vector / kGroupVectors >= listed_) continue;
      const int group = storage_.groups[used_ + vector / kGroupVectors];
      const int first = vector % kGroupVectors * 4;
      if (table_.is_identity()) {
        const int row = group * GatherTable::kGroupSlots + first, rows = table_.slots_in_use();
#pragma unroll
        for (int j = 0; j < 4; ++j) inputs[i][j] = outputs[i][j] = row + j < rows ? row + j : -1;
        continue;
      }
      inputs[i] = SlotVector::load(table_.group_sources(group, tap_) + first);
      outputs[i] = SlotVector::load(table_.destinations + group * GatherTable::kGroupSlots + first);
    }
#pragma unroll
    for (int i = 0; i < 4 * kThreadVectors; ++i) count += inputs[i / 4][i % 4] >= 0;
    int at, total;
    Scan(storage_.scan).ExclusiveSum(count, at, total);
#pragma unroll
    for (int i = 0; i < 4 * kThreadVectors; ++i) {
      if (inputs[i / 4][i % 4] < 0) continue;
      storage_.pairs[(tail_ + at++) & (kCapacity - 1)] = {inputs[i / 4][i % 4],
                                                          outputs[i / 4][i % 4]};
    }
    tail_ += total;
    used_ += kBatchGroups;
    // The next batch would otherwise stall the whole block on device memory.
    if (const int next = used_ + threadIdx.x;
        threadIdx.x < kBatchGroups && next < listed_ && !table_.is_identity()) {
      gpu::prefetch_l2(table_.group_sources(storage_.groups[next], tap_));
      gpu::prefetch_l2(table_.destinations + storage_.groups[next] * GatherTable::kGroupSlots);
    }
  }

  const GatherTable& table_;
  Storage& storage_;
  int tap_;
  int next_group_, group_stride_, groups_;
  /// The groups that `storage_` lists, and how many of them have given their pairs.
  int listed_ = 0, used_ = 0;
  /// The ends of the ring buffer of pairs, and how many pairs the last `take` handed out.
  int head_ = 0, tail_ = 0, taken_ = 0;
};

}  // namespace hotlayers::sparse
