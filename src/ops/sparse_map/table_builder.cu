#include "ops/sparse_map/table_builder.cuh"

namespace hotlayers::sparse {
namespace {

using gpu::kFullWarp;
using gpu::kWarpSize;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int32_t kNone = GatherTable::kNone;

/// A warp fills one group.
__global__ void __launch_bounds__(kThreads) fill_table(GatherTable table, const int32_t* sources,
                                                       const int32_t* ranks, const int32_t* rows) {
  __shared__ TransposeTile tiles[kWarps];
  auto& tile = tiles[gpu::warp_index()];
  const int lane = gpu::lane_index();
  const int group = blockIdx.x * kWarps + gpu::warp_index();
  const int slot = group * kWarpSize + lane;
  const int rank = slot < *table.count ? ranks[slot] : kNone;
  const int row = rank == kNone || rows == nullptr ? rank : rows[rank];
  table.destinations[slot] = row;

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
    __syncwarp();
    for (int tap = 0; tap < taps; ++tap) {
      table.group_sources(group, first_tap + tap)[lane] = tile[lane][tap];
      row_pairs += tile[lane][tap] != kNone;
    }
    if (tap_pairs > 0) atomicAdd(table.pair_counts + first_tap + lane, tap_pairs);
    const uint32_t mask = __ballot_sync(kFullWarp, tap_pairs > 0);
    if (lane == 0) table.mask(group, word) = mask;
    any_taps |= mask;
    __syncwarp();
  }
  if (row == kNone) return;
  table.rows[row].pairs = row_pairs;
  if (lane == 0 && any_taps == 0) table.mask(group, 0) = 1;
}

}  // namespace

TableBuilder::TableBuilder(Arena& arena, const Window& window, int outputs)
    : order_(window, outputs),
      slots_(arena, outputs, order_.key_bits()),
      draft_{order_, arena.take<int32_t>(int64_t{outputs} * window.taps), slots_.keys(),
             slots_.values()} {}

void TableBuilder::finish(const GatherTable& table, const int32_t* rows, cudaStream_t stream) {
  if (table.groups == 0) return;
  if (table.taps > 1) slots_.run(stream);  // With one tap, there is none to skip.
  gpu::launch(fill_table, {table.groups / kWarps, kThreads, 0, stream}, table, draft_.sources,
              slots_.values(), rows);
}

}  // namespace hotlayers::sparse
