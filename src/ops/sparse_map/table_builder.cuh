#pragma once

#include <vector>

#include "core/gather_table.h"
#include "core/workspace.h"
#include "gpu/sites.cuh"
#include "ops/sparse_map/slot_order.h"

namespace hotlayers::sparse {

/// Lets a warp turn 32 outputs by 32 taps, so that its loads and stores both coalesce.
using TransposeTile = int32_t[gpu::kWarpSize][gpu::kWarpSize + 1];

/// A table before it is laid out. Outputs are ranked in spatial order.
struct TableDraft {
  SlotOrder order;
  int rows;
  /// [rank][tap]: the input row.
  int32_t* sources;
  /// [rank]: SlotOrder's key, and the rank itself.
  uint32_t* slot_keys;
  int32_t* ranks;

  /// A row past the count has a summary of 0.
  __device__ void place(int rank, uint32_t summary) const {
    slot_keys[rank] = order.key(rank, summary);
    ranks[rank] = rank;
  }
};

/// For all the threads of one of the blocks that fill the draft.
__device__ inline void start_table(const GatherTable& table, int outputs, int inputs) {
  for (int tap = threadIdx.x; tap < table.taps; tap += blockDim.x) table.pair_counts[tap] = 0;
  if (threadIdx.x != 0) return;
  *table.count = outputs;
  *table.input_count = inputs;
}

/// Sorts the outputs of several drafts into slots, and writes their tables. A table does not depend
/// on the others that are built with it, so neither do the bits of a sum over its slots.
class TableBuilder {
 public:
  struct Shape {
    const Window* window;
    int64_t outputs;
  };

  struct Target {
    GatherTable table;
    /// Each rank's output row. Null means that they are the same.
    const int32_t* rows;
  };

  TableBuilder(Arena& arena, const std::vector<Shape>& shapes);

  const TableDraft& draft(size_t index) const { return drafts_[index]; }

  /// It takes a target for each draft.
  void finish(const Context& context, const std::vector<Target>& targets);

 private:
  /// Drafts too large to be sorted by a block, which lie side by side and share a device-wide sort.
  struct Batch {
    std::vector<size_t> drafts;
    int64_t first_row = 0, rows = 0;
    int chunks = 0;
  };

  PairSort<uint32_t> slots_;
  std::vector<TableDraft> drafts_;
  std::vector<Batch> batches_;
};

}  // namespace hotlayers::sparse
