// Builds a map: sort the sites by cell, and search each output's neighbours among the inputs.

#include <optional>

#include "core/workspace.h"
#include "gpu/runtime.cuh"
#include "gpu/sites.cuh"
#include "ops/sparse_map/backends.h"
#include "ops/sparse_map/table_builder.cuh"

namespace hotlayers::sparse {
namespace {

using gpu::kFullWarp;
using gpu::kWarpSize;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int32_t kNone = GatherTable::kNone;

template <class Key>
__global__ void __launch_bounds__(kThreads, 8)
    search_neighbours(const __grid_constant__ MapProblem problem,
                      const __grid_constant__ TableDraft draft, SortedKeys<Key> inputs,
                      SortedKeys<Key> outputs) {
  __shared__ TransposeTile tiles[kWarps];
  auto& tile = tiles[gpu::warp_index()];
  const Window& window = problem.window;
  const int lane = gpu::lane_index();
  const int rank = gpu::thread_index();
  const int first_rank = rank - lane;
  const int warp_ranks = min(problem.output.count() - first_rank, kWarpSize);
  const bool in_use = lane < warp_ranks;

  start_table(problem.table, problem.output.count(), problem.input.count());
  SparseStatus* status = problem.status;
  if (rank == 0 && status != nullptr) status->rows = status->rows_needed = problem.output.count();
  uint32_t summary = 0;
  if (warp_ranks > 0) {
    const int row = outputs.rows[in_use ? rank : first_rank];
    if (in_use) {
      RowFacts& facts = problem.table.rows[row];
      link_duplicates(problem, outputs, rank, facts);
      if (facts.previous != kNone && status != nullptr) {
        atomicMin(reinterpret_cast<unsigned*>(&status->duplicate_row), row);
      }
    }
    const Site site = problem.output.load(row);
    window.search(inputs, site, row, [&](int tap, int source) {
      const int column = tap % kWarpSize;
      tile[lane][column] = source;
      if (column != kWarpSize - 1 && tap != window.taps - 1) return;

      // The tile is full. Lanes now stand for its taps.
      __syncwarp();
      const int lane_tap = tap - column + min(lane, column);
      const uint32_t lane_summary = draft.order.tap_summary(lane_tap);
      int32_t* to = draft.sources + int64_t{first_rank} * window.taps + lane_tap;
      for (int i = 0; i < warp_ranks; ++i, to += window.taps) {
        const int found = lane <= column ? tile[i][lane] : kNone;
        if (lane <= column) *to = found;
        const uint32_t bits = __reduce_or_sync(kFullWarp, found == kNone ? 0 : lane_summary);
        if (lane == i) summary |= bits;
      }
      __syncwarp();
    });
  }
  if (rank < problem.output.capacity()) draft.place(rank, in_use, summary);
}

template <class Key>
struct Scratch {
  SiteSort<Key> inputs;
  std::optional<SiteSort<Key>> outputs;
  TableBuilder builder;

  Scratch(Arena& arena, const Window& window, int input_rows, int output_rows)
      : inputs(arena, window.input, input_rows), builder(arena, window, output_rows) {
    if (!window.submanifold) outputs.emplace(arena, window.output, output_rows);
  }
};

template <class Key>
void build(const Context& context, const MapProblem& problem) {
  const cudaStream_t stream = context.stream;
  Arena arena(context.workspace);
  Scratch<Key> scratch(arena, problem.window, problem.input.capacity(), problem.output.capacity());

  if (problem.status != nullptr) reset_status(problem.status, stream);
  const SortedKeys<Key> inputs = scratch.inputs.run(problem.input, problem.status, stream);
  const SortedKeys<Key> outputs =
      scratch.outputs ? scratch.outputs->run(problem.output, nullptr, stream) : inputs;
  const int blocks = ceil_div(std::max(problem.output.capacity(), 1), kThreads);
  gpu::launch(search_neighbours<Key>, {blocks, kThreads, 0, stream}, problem,
              scratch.builder.draft(), inputs, outputs);
  scratch.builder.finish(problem.table, outputs.rows, stream);
}

const Grid& larger_grid(const Window& window) {
  return window.input.cells > window.output.cells ? window.input : window.output;
}

}  // namespace

size_t build_map_cuda_workspace(const Context& context, const Window& window,
                                const SparseMapShape& shape) {
  const gpu::DeviceGuard guard(context);
  return dispatch_key(larger_grid(window), [&]<class Key>(Key) {
    return measure<Scratch<Key>>(window, shape.input_rows, shape.output_rows);
  });
}

void build_map_cuda(const Context& context, const MapProblem& problem) {
  const gpu::OperatorScope scope(context, "build_sparse_map");
  dispatch_key(larger_grid(problem.window), [&]<class Key>(Key) { build<Key>(context, problem); });
}

}  // namespace hotlayers::sparse
