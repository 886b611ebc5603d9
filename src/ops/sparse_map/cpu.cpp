#include <algorithm>
#include <utility>
#include <vector>

#include "ops/sparse_map/backends.h"

namespace hotlayers::sparse {
namespace {

constexpr int32_t kNone = GatherTable::kNone;

void fill_masks(const GatherTable& table, int group, bool in_use) {
  uint32_t any = 0;
  for (int word = 0; word < table.words; ++word) table.mask(group, word) = 0;
  for (int tap = 0; tap < table.taps; ++tap) {
    const int32_t* sources = table.group_sources(group, tap);
    if (*std::max_element(sources, sources + GatherTable::kGroupSlots) == kNone) continue;
    any = table.mask(group, tap / GatherTable::kWordTaps) |= 1U << tap % GatherTable::kWordTaps;
  }
  if (in_use && any == 0) table.mask(group, 0) = 1;
}

}  // namespace

void find_sites_cpu(const SitesProblem& problem) {
  const Window& window = problem.window;
  std::vector<int64_t> keys;
  for (int row = 0; row < problem.input.count(); ++row) {
    window.reach_outputs(problem.input.load(row), [&](int, int64_t key) {
      if (key != window.output.cells) keys.push_back(key);
    });
  }
  const int invalid_row = first_invalid_row(window.input, problem.input);
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());

  const auto needed = static_cast<int>(std::min<size_t>(keys.size(), kInt32Max));
  const int rows = std::min(needed, problem.output.capacity());
  for (int row = 0; row < rows; ++row) problem.output.store(row, window.output.site(keys[row]));
  *problem.status = {rows, needed, invalid_row, -1};
}

void build_map_cpu(const MapProblem& problem) {
  const Window& window = problem.window;
  const GatherTable& table = problem.table;

  const CpuSortedSites inputs(window.input, problem.input);
  const SortedKeys<uint64_t> sorted = inputs.sorted();

  // The CPU compacts each tap's pairs as it convolves, so slots need only be in spatial order.
  const int outputs = problem.output.count();
  std::fill_n(table.count, GatherTable::kHeaderSize, 0);
  *table.count = outputs;
#pragma omp parallel for
  for (int group = 0; group < table.groups; ++group) {
    const int first = group * GatherTable::kGroupSlots;
    std::fill_n(table.destinations + first, GatherTable::kGroupSlots, kNone);
    std::fill(table.group_sources(group, 0), table.group_sources(group + 1, 0), kNone);
    for (int slot = first; slot < std::min(first + GatherTable::kGroupSlots, outputs); ++slot) {
      const int row = window.submanifold ? sorted.rows[slot] : slot;
      table.destinations[slot] = row;
      window.search(sorted, problem.output.load(row), row,
                    [&](int tap, int source) { table.source(slot, tap) = source; });
    }
    fill_masks(table, group, first < outputs);
  }
  *problem.status = {outputs, outputs, first_invalid_row(window.input, problem.input)};
}

void read_pairs_cpu(const PairsProblem& problem) {
  const GatherTable& table = problem.table;
#pragma omp parallel for
  for (int tap = 0; tap < table.taps; ++tap) {
    int32_t* inputs = problem.inputs(tap);
    int32_t* outputs = problem.outputs(tap);
    std::fill(inputs, outputs + problem.output_rows, kNone);
    for (int slot = 0; slot < *table.count; ++slot) {
      inputs[table.destinations[slot]] = table.source(slot, tap);
    }
    int count = 0;
    for (int row = 0; row < problem.output_rows; ++row) {
      const int32_t source = std::exchange(inputs[row], kNone);
      if (source == kNone) continue;
      inputs[count] = source;
      outputs[count++] = row;
    }
    problem.counts[tap] = count;
  }
}

}  // namespace hotlayers::sparse
