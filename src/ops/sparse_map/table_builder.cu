#include <cub/block/block_radix_sort.cuh>

#include "gpu/jobs.cuh"
#include "ops/sparse_map/table_builder.cuh"

namespace hotlayers::sparse {
namespace {

using gpu::kFullWarp;
using gpu::kWarpSize;

constexpr int32_t kNone = GatherTable::kNone;

struct SortJob {
  static constexpr int kThreads = 512;

  const uint32_t* slot_keys;
  int32_t* ranks;
  int rows, bits;

  int blocks() const { return rows > 0 ? 1 : 0; }
};

__global__ void __launch_bounds__(SortJob::kThreads)
    sort_in_block(const __grid_constant__ gpu::Jobs<SortJob> jobs) {
  constexpr int kItems = SlotOrder::kMaxLocalRows / SortJob::kThreads;
  using Sort = cub::BlockRadixSort<uint32_t, SortJob::kThreads, kItems, int32_t, 5>;
  __shared__ Sort::TempStorage storage;
  gpu::await_earlier_kernels();
  const SortJob& job = jobs.mine().job;
  uint32_t keys[kItems];
  int32_t values[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    values[i] = threadIdx.x * kItems + i;
    keys[i] = values[i] < job.rows ? job.slot_keys[values[i]] : UINT32_MAX;
  }
  Sort(storage).SortBlockedToStriped(keys, values, 0, job.bits);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int slot = i * SortJob::kThreads + threadIdx.x;
    if (slot < job.rows) job.ranks[slot] = values[i];
  }
}

struct FillJob {
  static constexpr int kWarps = GatherTable::kSlotPadding / GatherTable::kGroupSlots;
  static constexpr int kThreads = kWarps * kWarpSize;

  TableBuilder::Target target;
  const int32_t *sources, *ranks;

  int blocks() const { return target.table.groups / kWarps; }
};

/// A warp fills one group. The block adds up its pairs first, as all blocks count in one place.
__global__ void __launch_bounds__(FillJob::kThreads, 4)
    fill_tables(const __grid_constant__ gpu::Jobs<FillJob> jobs) {
  __shared__ TransposeTile tiles[FillJob::kWarps];
  __shared__ int warp_pairs[FillJob::kWarps][kWarpSize];
  gpu::await_earlier_kernels();
  const auto [job, block] = jobs.mine();
  const GatherTable table = job.target.table;
  const int32_t* sources = job.sources;
  const int warp = gpu::warp_index();
  const int lane = gpu::lane_index();
  auto& tile = tiles[warp];
  const int group = block * FillJob::kWarps + warp;
  const int slot = group * kWarpSize + lane;
  const int rank = slot < *table.count ? job.ranks[slot] : kNone;
  const int row = rank == kNone || job.target.rows == nullptr ? rank : job.target.rows[rank];

  uint32_t any_taps = 0;
  int row_pairs = 0;
  for (int word = 0; word < table.words; ++word) {
    const int first_tap = word * kWarpSize;
    const int taps = min(kWarpSize, table.taps - first_tap);
    int tap_pairs = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const int64_t other = __shfl_sync(kFullWarp, rank, i);
      const bool exists = other != kNone && lane < taps;
      const int source = exists ? __ldg(sources + other * table.taps + first_tap + lane) : kNone;
      tile[i][lane] = source;
      tap_pairs += source != kNone;
    }
    warp_pairs[warp][lane] = tap_pairs;
    const uint32_t mask = __ballot_sync(kFullWarp, tap_pairs > 0);
    if (lane == 0) table.mask(group, word) = mask;
    any_taps |= mask;
    __syncthreads();
    for (int tap = 0; tap < taps; ++tap) {
      table.group_sources(group, first_tap + tap)[lane] = tile[lane][tap];
      row_pairs += tile[lane][tap] != kNone;
    }
    if (warp == 0) {
      for (int other = 1; other < FillJob::kWarps; ++other) tap_pairs += warp_pairs[other][lane];
      if (tap_pairs > 0) atomicAdd(table.pair_counts + first_tap + lane, tap_pairs);
    }
    if (word + 1 < table.words) __syncthreads();
  }
  table.destinations[slot] = row;
  if (row == kNone) return;
  table.rows[row].pairs = row_pairs;
  if (lane == 0 && any_taps == 0) table.mask(group, 0) = 1;
}

int64_t total_outputs(const std::vector<TableBuilder::Shape>& shapes) {
  int64_t total = 0;
  for (const auto& shape : shapes) total += shape.outputs;
  return total;
}

}  // namespace

TableBuilder::TableBuilder(Arena& arena, const std::vector<Shape>& shapes)
    : slots_(arena, total_outputs(shapes), 32) {
  // The batches fill the pairs from the front, and the small drafts from the back.
  int64_t front = 0, back = total_outputs(shapes);
  for (const auto& [window, outputs] : shapes) {
    SlotOrder order(*window, outputs);
    int64_t first_row = front;
    if (!order.sorts_on_device()) {
      first_row = back -= outputs;
    } else {
      if (batches_.empty() || batches_.back().chunks + order.chunks() > SlotOrder::kMaxChunks) {
        batches_.push_back({.first_row = front});
      }
      Batch& batch = batches_.back();
      batch.drafts.push_back(drafts_.size());
      order.first_chunk = std::exchange(batch.chunks, batch.chunks + order.chunks());
      batch.rows += outputs;
      front += outputs;
    }
    drafts_.push_back({order, static_cast<int>(outputs),
                       arena.take<int32_t>(outputs * window->taps), slots_.keys() + first_row,
                       slots_.values() + first_row});
  }
}

void TableBuilder::finish(const Context& context, const std::vector<Target>& targets) {
  std::vector<SortJob> sorts;
  std::vector<FillJob> fills;
  for (size_t i = 0; i < drafts_.size(); ++i) {
    const TableDraft& draft = drafts_[i];
    if (draft.order.sorts() && !draft.order.sorts_on_device()) {
      sorts.push_back({draft.slot_keys, draft.ranks, draft.rows, draft.order.summary_bits()});
    }
    fills.push_back({targets[i], draft.sources, draft.ranks});
  }
  gpu::launch_jobs(sort_in_block, context, SortJob::kThreads, sorts);
  for (const Batch& batch : batches_) {
    const int bits = SlotOrder::kMaxSummaryBits + std::bit_width(batch.chunks - 1U);
    const int32_t* ranks =
        slots_.run_range(batch.first_row, batch.rows, bits, context.stream).values;
    for (const size_t i : batch.drafts)
      fills[i].ranks = std::exchange(ranks, ranks + drafts_[i].rows);
  }
  gpu::launch_jobs(fill_tables, context, FillJob::kThreads, fills);
}

}  // namespace hotlayers::sparse
