// Builds a GatherTable: sort the inputs by cell, search each output's neighbours, sort the outputs
// into slots, and lay the neighbours out by slot.

#include "core/workspace.h"
#include "gpu/runtime.cuh"
#include "gpu/sites.cuh"
#include "ops/sparse_map/backends.h"
#include "ops/sparse_map/slot_order.h"

namespace hotlayers::sparse {
namespace {

using gpu::kFullWarp;
using gpu::kWarpSize;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int32_t kNone = GatherTable::kNone;

/// The outputs, ranked in spatial order, and what the search found for them.
struct Neighbours {
  /// [rank]: the output row. Null if rows are already in that order.
  const int32_t* rows;
  /// [rank][tap]: the input row.
  int32_t* sources;

  __device__ int row(int rank) const { return rows == nullptr ? rank : rows[rank]; }
};

/// Lets a warp turn 32 outputs by 32 taps, so that its loads and stores both coalesce.
using TransposeTile = int32_t[kWarpSize][kWarpSize + 1];

template <class Key>
__global__ void __launch_bounds__(kThreads, 8)
    search_neighbours(const __grid_constant__ MapProblem problem,
                      const __grid_constant__ SlotOrder order, SortedKeys<Key> sorted,
                      Neighbours neighbours, uint32_t* slot_keys, int32_t* ranks) {
  __shared__ TransposeTile tiles[kWarps];
  auto& tile = tiles[gpu::warp_index()];
  const Window& window = problem.window;
  const int lane = gpu::lane_index();
  const int rank = gpu::thread_index();
  const int first_rank = rank - lane;
  const int warp_ranks = min(problem.output.count() - first_rank, kWarpSize);
  const bool in_use = lane < warp_ranks;

  if (rank == 0) {
    *problem.table.count = problem.output.count();
    problem.status->rows = problem.status->rows_needed = problem.output.count();
  }
  uint32_t summary = 0;
  if (warp_ranks > 0) {
    const int row = neighbours.row(in_use ? rank : first_rank);
    const Site site = problem.output.load(row);
    window.search(sorted, site, row, [&](int tap, int source) {
      const int column = tap % kWarpSize;
      tile[lane][column] = source;
      if (column != kWarpSize - 1 && tap != window.taps - 1) return;

      // The tile is full. Lanes now stand for its taps.
      __syncwarp();
      const int own_tap = tap - column + min(lane, column);
      const uint32_t own_summary = order.tap_summary(own_tap);
      int32_t* to = neighbours.sources + int64_t{first_rank} * window.taps + own_tap;
      for (int i = 0; i < warp_ranks; ++i, to += window.taps) {
        const int found = lane <= column ? tile[i][lane] : kNone;
        if (lane <= column) *to = found;
        const uint32_t bits = __reduce_or_sync(kFullWarp, found == kNone ? 0 : own_summary);
        if (lane == i) summary |= bits;
      }
      __syncwarp();
    });
  }
  if (rank < problem.output.capacity()) {
    slot_keys[rank] = in_use ? order.key(rank, summary) : SlotOrder::kUnused;
    ranks[rank] = rank;
  }
}

/// A warp fills one group.
__global__ void __launch_bounds__(kThreads)
    fill_table(GatherTable table, Neighbours neighbours, const int32_t* ranks) {
  __shared__ TransposeTile tiles[kWarps];
  auto& tile = tiles[gpu::warp_index()];
  const int lane = gpu::lane_index();
  const int group = blockIdx.x * kWarps + gpu::warp_index();
  const int slot = group * kWarpSize + lane;
  const int rank = slot < *table.count ? ranks[slot] : kNone;
  table.destinations[slot] = rank == kNone ? kNone : neighbours.row(rank);

  uint32_t any_taps = 0;
  for (int word = 0; word < table.words; ++word) {
    const int first_tap = word * kWarpSize;
    const int taps = min(kWarpSize, table.taps - first_tap);
    bool tap_used = false;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const int64_t other = __shfl_sync(kFullWarp, rank, i);
      const bool exists = other != kNone && lane < taps;
      const int source =
          exists ? __ldg(neighbours.sources + other * table.taps + first_tap + lane) : kNone;
      tile[i][lane] = source;
      tap_used |= source != kNone;
    }
    __syncwarp();
    for (int tap = 0; tap < taps; ++tap) {
      table.group_sources(group, first_tap + tap)[lane] = tile[lane][tap];
    }
    const uint32_t mask = __ballot_sync(kFullWarp, tap_used);
    if (lane == 0) table.mask(group, word) = mask;
    any_taps |= mask;
    __syncwarp();
  }
  if (lane == 0 && rank != kNone && any_taps == 0) table.mask(group, 0) = 1;
}

template <class Key>
struct Scratch {
  SiteSort<Key> cells;
  PairSort<uint32_t> slots;
  int32_t* sources;

  Scratch(Arena& arena, const Window& window, int input_rows, int output_rows)
      : cells(arena, window.input, input_rows),
        slots(arena, output_rows, SlotOrder(window, output_rows).key_bits()),
        sources(arena.take<int32_t>(int64_t{output_rows} * window.taps)) {}
};

template <class Key>
void build(const Context& context, const MapProblem& problem) {
  const cudaStream_t stream = context.stream;
  const Window& window = problem.window;
  const int inputs = problem.input.capacity();
  const int outputs = problem.output.capacity();
  Arena arena(context.workspace);
  auto [cells, slots, sources] = Scratch<Key>(arena, window, inputs, outputs);
  // A row that reads only itself needs no neighbours and no place among its like.
  const bool pointwise = window.submanifold && window.taps == 1;

  reset_status(problem.status, stream);
  const SortedKeys<Key> sorted = cells.run(problem.input, problem.status, stream);
  const Neighbours neighbours{window.submanifold ? sorted.rows : nullptr, sources};
  gpu::launch(search_neighbours<Key>,
              {ceil_div(std::max(outputs, 1), kThreads), kThreads, 0, stream}, problem,
              SlotOrder(window, outputs), sorted, neighbours, slots.keys(), slots.values());
  if (outputs == 0) return;
  if (!pointwise) slots.run(stream);

  gpu::launch(fill_table, {problem.table.groups / kWarps, kThreads, 0, stream}, problem.table,
              neighbours, slots.values());
}

}  // namespace

size_t build_map_cuda_workspace(const Context& context, const Window& window,
                                const SparseMapShape& shape) {
  const gpu::DeviceGuard guard(context);
  return dispatch_key(window.input, [&]<class Key>(Key) {
    return measure<Scratch<Key>>(window, shape.input_rows, shape.output_rows);
  });
}

void build_map_cuda(const Context& context, const MapProblem& problem) {
  const gpu::OperatorScope scope(context, "hotlayers::build_sparse_map");
  dispatch_key(problem.window.input, [&]<class Key>(Key) { build<Key>(context, problem); });
}

}  // namespace hotlayers::sparse
