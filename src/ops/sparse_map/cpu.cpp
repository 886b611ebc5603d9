#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "ops/sparse_map/backends.h"

namespace hotlayers::sparse {
namespace {

constexpr int32_t kNone = GatherTable::kNone;

void start_table(const GatherTable& table, int outputs, int inputs) {
  std::fill_n(table.count, table.size(), 0);
  *table.count = outputs;
  *table.input_count = inputs;
  std::fill(table.destinations, table.group_sources(table.groups, 0), kNone);
  std::fill_n(table.rows, outputs, RowFacts{kNone, kNone, 0});
}

/// Derives the masks and the counts from the sources.
void finish_table(const GatherTable& table) {
  for (int first = 0; first < *table.count; first += GatherTable::kGroupSlots) {
    const int group = first / GatherTable::kGroupSlots;
    uint32_t any = 0;
    for (int tap = 0; tap < table.taps; ++tap) {
      for (int slot = first; slot < first + GatherTable::kGroupSlots; ++slot) {
        if (table.source(slot, tap) == kNone) continue;
        any = table.mask(group, tap / GatherTable::kWordTaps) |= 1U << tap % GatherTable::kWordTaps;
        ++table.pair_counts[tap];
        ++table.rows[table.destinations[slot]].pairs;
      }
    }
    if (any == 0) table.mask(group, 0) = 1;
  }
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
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());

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
  std::optional<CpuSortedSites> others;
  const SortedKeys<uint64_t> outputs =
      window.submanifold ? sorted : others.emplace(window.output, problem.output).sorted();

  // The CPU compacts each tap's pairs as it convolves, so slots need only be in spatial order.
  const int count = problem.output.count();
  start_table(table, count, problem.input.count());
  unsigned duplicate_row = -1;
#pragma omp parallel for reduction(min : duplicate_row)
  for (int slot = 0; slot < count; ++slot) {
    const int row = outputs.rows[slot];
    table.destinations[slot] = row;
    link_duplicates(problem, outputs, slot, table.rows[row]);
    if (table.rows[row].previous != kNone) duplicate_row = std::min<unsigned>(duplicate_row, row);
    window.search(sorted, problem.output.load(row), row,
                  [&](int tap, int source) { table.source(slot, tap) = source; });
  }
  finish_table(table);
  if (problem.status == nullptr) return;
  *problem.status = {count, count, first_invalid_row(window.input, problem.input),
                     static_cast<int>(duplicate_row)};
}

void reverse_map_cpu(const ReversalProblem& problem) {
  const GatherTable& table = problem.table;
  const GatherTable& reversed = problem.reversed;
  start_table(reversed, *table.input_count, *table.count);
  std::iota(reversed.destinations, reversed.destinations + *reversed.count, 0);
  for (int slot = 0; slot < *table.count; ++slot) {
    const int row = table.destinations[slot];
    for (int tap = 0; tap < table.taps; ++tap) {
      const int input = table.source(slot, tap);
      const int source = problem.source(row, table.rows[row], tap);
      if (input != kNone && source != kNone) reversed.source(input, tap) = source;
    }
  }
  finish_table(reversed);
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
