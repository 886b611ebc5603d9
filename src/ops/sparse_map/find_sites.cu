// The sites of a regular convolution: list every output that each input reaches, sort, and drop
// the repeats.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "core/workspace.h"
#include "gpu/runtime.cuh"
#include "gpu/sites.cuh"
#include "ops/sparse_map/backends.h"

namespace hotlayers::sparse {
namespace {

template <class Key>
__global__ void list_reached_outputs(const __grid_constant__ SitesProblem problem, Key* keys) {
  const int64_t row = gpu::thread_index();
  const int capacity = problem.input.capacity();
  if (row >= capacity) return;
  Site site{.batch = -1};
  if (row < problem.input.count()) {
    site = problem.input.load(row);
    if (!problem.window.input.contains(site)) report_invalid_row(problem.status, row);
  }
  problem.window.reach_outputs(
      site, [&](int i, int64_t key) { keys[int64_t{i} * capacity + row] = static_cast<Key>(key); });
}

template <class Key>
__global__ void write_sites(const __grid_constant__ SitesProblem problem, const Key* keys,
                            const int64_t* distinct) {
  const Grid& grid = problem.window.output;
  const int capacity = problem.output.capacity();
  int64_t needed = *distinct;
  if (needed > 0 && keys[needed - 1] == grid.cells) --needed;

  const int64_t row = gpu::thread_index();
  if (row == 0) {
    problem.status->rows = min(needed, int64_t{capacity});
    problem.status->rows_needed = min(needed, kInt32Max);
  }
  if (row < capacity && row < needed) problem.output.store(row, grid.site(keys[row]));
}

template <class Key>
struct Scratch {
  int64_t candidates;
  cub::DoubleBuffer<Key> keys;
  int64_t* distinct;
  size_t cub_bytes = 0;
  void* cub_storage;

  Scratch(Arena& arena, const Window& window, int64_t input_rows)
      : candidates(input_rows * window.reach),
        keys{arena.take<Key>(candidates), arena.take<Key>(candidates)},
        distinct(arena.take<int64_t>(1)) {
    size_t select_bytes = 0;
    gpu::check(cub::DeviceRadixSort::SortKeys(nullptr, cub_bytes, keys, candidates, 0,
                                              key_bits(window.output)));
    gpu::check(cub::DeviceSelect::Unique(nullptr, select_bytes, keys.Current(), keys.Alternate(),
                                         distinct, candidates));
    cub_bytes = std::max(cub_bytes, select_bytes);
    cub_storage = arena.take(cub_bytes);
  }
};

}  // namespace

size_t find_sites_cuda_workspace(const Context& context, const Window& window, int64_t input_rows) {
  const gpu::DeviceGuard guard(context);
  return dispatch_key(window.output,
                      [&]<class Key>(Key) { return measure<Scratch<Key>>(window, input_rows); });
}

void find_sites_cuda(const Context& context, const SitesProblem& problem) {
  const gpu::OperatorScope scope(context, "find_output_sites");
  const cudaStream_t stream = context.stream;
  dispatch_key(problem.window.output, [&]<class Key>(Key) {
    Arena arena(context.workspace);
    Scratch<Key> scratch(arena, problem.window, problem.input.capacity());
    auto& keys = scratch.keys;

    reset_status(problem.status, stream);
    gpu::launch_for_each(list_reached_outputs<Key>, problem.input.capacity(), stream, problem,
                         keys.Current());
    gpu::check(cub::DeviceRadixSort::SortKeys(scratch.cub_storage, scratch.cub_bytes, keys,
                                              scratch.candidates, 0,
                                              key_bits(problem.window.output), stream));
    gpu::check(cub::DeviceSelect::Unique(scratch.cub_storage, scratch.cub_bytes, keys.Current(),
                                         keys.Alternate(), scratch.distinct, scratch.candidates,
                                         stream));
    gpu::launch_for_each(write_sites<Key>, std::max(problem.output.capacity(), 1), stream, problem,
                         keys.Alternate(), scratch.distinct);
  });
}

}  // namespace hotlayers::sparse
