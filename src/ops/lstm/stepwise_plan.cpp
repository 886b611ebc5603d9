#include "ops/lstm/stepwise_plan.h"

#include <algorithm>

namespace hotlayers::lstm_detail {
namespace {

Tiling tiling_of(const Problem& problem, int units, int rows, int depth, int most_tasks) {
  // A shorter part would leave most of a block's warps idle.
  constexpr int kLeastTrips = kProductWarps / 2;
  const int packets = depth / kVectorWidth * size_of(problem.dtype) / 2;
  const int tiles = problem.directions * ceil_div(units, kWarpUnits);
  const int all_trips = ceil_div(packets, 4);
  const int wanted =
      std::clamp(std::min(most_tasks / tiles, all_trips / kLeastTrips), 1, kMostParts);
  const int trips = ceil_div(all_trips, wanted);
  const int parts = ceil_div(all_trips, trips);
  return {units, rows, packets, parts, trips, tiles * parts};
}

}  // namespace

int backward_step_parts(const Problem& problem) {
  if (problem.dtype != DType::kFloat32) return 1;
  constexpr int kLeastDepth = 512;
  constexpr int64_t kMostSums = 3 << 19;
  const int64_t results = int64_t{problem.batch} * problem.padded_outputs();
  // The rows of each part start at a multiple of 16 bytes.
  const int most = 2 * gates_of(problem.cell());
  for (int parts = most; parts > 1; --parts) {
    const bool is_deep = problem.recurrent_gates() >= parts * kLeastDepth;
    if (most % parts == 0 && is_deep && parts * results <= kMostSums) return parts;
  }
  return 1;
}

CooperativePlan::CooperativePlan(const Problem& problem, Pass pass, int columns,
                                 const DeviceFacts& device)
    : columns(columns),
      shared_bytes(kProductWarps * columns * (kWarpUnits + 1) * kGates * int{sizeof(float)}) {
  const bool forward = pass == Pass::kForward;
  const int units = problem.padded_units();
  const int outputs = problem.padded_outputs();
  if (forward || problem.projects)
    whole = tiling_of(problem, units, forward ? gates_of(problem.cell()) : 1, outputs, 0);
  // Four outputs stand for the gates of a unit, as a wide task reads less of the operand.
  if (!forward || problem.projects) {
    split = tiling_of(problem, outputs / kGates, kGates,
                      forward ? units : problem.recurrent_gates(), device.multiprocessors);
  }
  blocks = std::min(std::max(whole.tasks, split.tasks), device.multiprocessors);

  // The projection is the smaller product, so waiting for its weights would weigh more.
  for (Tiling* tiling : {forward ? &split : &whole, forward ? &whole : &split}) {
    if (tiling->tasks == 0) continue;
    const int64_t trips = int64_t{ceil_div(tiling->tasks, blocks)} * tiling->trips;
    const int room = (device.shared_bytes_per_block - shared_bytes) / tiling->trip_bytes();
    tiling->held = static_cast<int>(std::min<int64_t>(trips, room));
    tiling->held_at = shared_bytes;
    shared_bytes += tiling->held * tiling->trip_bytes();
  }
}

}  // namespace hotlayers::lstm_detail
