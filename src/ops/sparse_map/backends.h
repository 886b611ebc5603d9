#pragma once

#include <hotlayers/sparse_map.h>

#include "core/gather_table.h"
#include "ops/sparse_map/window.h"

namespace hotlayers::sparse {

struct SitesProblem {
  Window window;
  SiteList input, output;
  SparseStatus* status;
};

struct MapProblem {
  Window window;
  SiteList input, output;
  GatherTable table;
  SparseStatus* status;
};

/// The links of the output at `rank` to the others in its cell.
template <class Key>
HOTLAYERS_HOST_DEVICE void link_duplicates(const MapProblem& problem,
                                           const SortedKeys<Key>& outputs, unsigned rank,
                                           RowFacts& facts) {
  const Key key = outputs.keys[rank];
  const bool has_cell = key != static_cast<Key>(problem.window.output.cells);
  facts.previous = has_cell && !outputs.leads(rank) ? outputs.rows[rank - 1] : GatherTable::kNone;
  facts.next =
      has_cell && outputs.key_at(rank + 1) == key ? outputs.rows[rank + 1] : GatherTable::kNone;
}

struct ReversalProblem {
  Window window;
  SparseMapShape shape;
  GatherTable table, reversed;
  bool merges;

  /// The source by which the gradient of output `row` flows back through `tap`. Rows in one cell
  /// read the same input, which has room for one source a tap. So the first stands for their sum.
  HOTLAYERS_HOST_DEVICE int source(int row, const RowFacts& facts, int tap) const {
    if (tap == window.own_tap()) return row;
    if (facts.previous != GatherTable::kNone) return GatherTable::kNone;
    return merges && facts.next != GatherTable::kNone ? static_cast<int>(shape.output_rows) + row
                                                      : row;
  }
};

struct PairsProblem {
  GatherTable table;
  int output_rows;
  int32_t* pairs;
  int32_t* counts;

  HOTLAYERS_HOST_DEVICE int32_t* inputs(int tap) const {
    return pairs + int64_t{tap} * 2 * output_rows;
  }
  HOTLAYERS_HOST_DEVICE int32_t* outputs(int tap) const { return inputs(tap) + output_rows; }
};

void find_sites_cpu(const SitesProblem& problem);
void build_map_cpu(const MapProblem& problem);
void reverse_map_cpu(const ReversalProblem& problem);
void read_pairs_cpu(const PairsProblem& problem);

size_t find_sites_cuda_workspace(const Context& context, const Window& window, int64_t input_rows);
void find_sites_cuda(const Context& context, const SitesProblem& problem);
size_t build_map_cuda_workspace(const Context& context, const Window& window,
                                const SparseMapShape& shape);
void build_map_cuda(const Context& context, const MapProblem& problem);
size_t reverse_map_cuda_workspace(const Context& context, const Window& window,
                                  const SparseMapShape& shape);
void reverse_map_cuda(const Context& context, const ReversalProblem& problem);
void read_pairs_cuda(const Context& context, const PairsProblem& problem);

}  // namespace hotlayers::sparse
