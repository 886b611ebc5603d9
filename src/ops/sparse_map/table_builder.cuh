#pragma once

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
  /// [rank][tap]: the input row.
  int32_t* sources;
  /// [rank]: SlotOrder's key, and the rank itself.
  uint32_t* slot_keys;
  int32_t* ranks;

  __device__ void place(int rank, bool in_use, uint32_t summary) const {
    slot_keys[rank] = in_use ? order.key(rank, summary) : SlotOrder::kUnused;
    ranks[rank] = rank;
  }
};

/// For all the threads of the kernel that fills the draft.
__device__ inline void start_table(const GatherTable& table, int outputs, int inputs) {
  if (blockIdx.x != 0) return;
  for (int tap = threadIdx.x; tap < table.taps; tap += blockDim.x) table.pair_counts[tap] = 0;
  if (threadIdx.x != 0) return;
  *table.count = outputs;
  *table.input_count = inputs;
}

/// Sorts a draft's outputs into slots, and writes the table.
class TableBuilder {
 public:
  TableBuilder(Arena& arena, const Window& window, int outputs);

  const TableDraft& draft() const { return draft_; }

  /// `rows` gives each rank's output row. Null means that they are the same.
  void finish(const GatherTable& table, const int32_t* rows, cudaStream_t stream);

 private:
  SlotOrder order_;
  PairSort<uint32_t> slots_;
  TableDraft draft_;
};

}  // namespace hotlayers::sparse
