#include <cub/block/block_scan.cuh>

#include "gpu/runtime.cuh"
#include "ops/sparse_map/backends.h"

namespace hotlayers::sparse {
namespace {

constexpr int kThreads = 1024;
constexpr int32_t kNone = GatherTable::kNone;

/// A block lists one tap: it spreads the sources by output row, then compacts them in place.
__global__ void __launch_bounds__(kThreads) list_pairs(PairsProblem problem) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scan_storage;
  const GatherTable& table = problem.table;
  const int tap = blockIdx.x;
  int32_t* inputs = problem.inputs(tap);
  int32_t* outputs = problem.outputs(tap);

  for (int row = threadIdx.x; row < problem.output_rows; row += kThreads) {
    inputs[row] = outputs[row] = kNone;
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < *table.count; slot += kThreads) {
    inputs[table.destinations[slot]] = table.source(slot, tap);
  }

  int count = 0;
  for (int first = 0; first < problem.output_rows; first += kThreads) {
    __syncthreads();
    const int row = first + threadIdx.x;
    const int source = row < problem.output_rows ? inputs[row] : kNone;
    if (source != kNone) inputs[row] = kNone;
    int before, total;
    Scan(scan_storage).ExclusiveSum(source != kNone ? 1 : 0, before, total);
    __syncthreads();
    if (source != kNone) {
      inputs[count + before] = source;
      outputs[count + before] = row;
    }
    count += total;
  }
  if (threadIdx.x == 0) problem.counts[tap] = count;
}

}  // namespace

void read_pairs_cuda(const Context& context, const PairsProblem& problem) {
  const gpu::OperatorScope scope(context, "read_sparse_pairs");
  gpu::launch(list_pairs, {problem.table.taps, kThreads, 0, context.stream}, problem);
}

}  // namespace hotlayers::sparse
