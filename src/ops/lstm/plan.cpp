#include "ops/lstm/plan.h"

#include <array>
#include <bit>
#include <ostream>

namespace hotlayers::lstm_detail {
namespace {

int count_resident(const Plan& plan, const DeviceFacts& device) {
  if (plan.scope == Scope::kBlock && plan.in_warps) {
    return device.multiprocessors * (kProductWarps * kWarpUnits / plan.units);
  }
  if (plan.scope == Scope::kBlock) return plan.blocks == 1 ? device.multiprocessors : 0;
  if (plan.blocks == 1) return 0;
  if (plan.scope == Scope::kGrid) return device.multiprocessors / plan.blocks;
  return plan.blocks <= DeviceFacts::kMaxClusterSize ? device.resident_clusters[plan.blocks] : 0;
}

int count_buffers(const Config& config) {
  // A cluster's blocks send the next step's vectors while this step's are still being read.
  if (config.scope == Scope::kCluster) return 2 * config.tiles;
  return config.scope == Scope::kBlock ? config.tiles : 1;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Config& config) {
  constexpr std::array kNames{"stepwise", "block", "cluster", "grid"};
  out << kNames.at(static_cast<size_t>(config.scope)) << (config.folds ? ", folded" : "");
  if (config.in_warps) out << ", in warps";
  if (config.gathers) out << ", gathered";
  if (config.overlap > 1) out << ", " << config.overlap << " layers";
  if (config.window > 0) out << " by " << config.window;
  if (config.stepper == Stepper::kCooperative) return out << ", cooperative, " << config.columns;
  if (config.stepper == Stepper::kFused) {
    return out << ", fused, " << config.units << " units, " << config.columns << " in "
               << config.splits;
  }
  if (config.scope == Scope::kStepwise) return out;
  return out << ", " << config.units << " units, " << config.tiles << " x " << config.columns;
}

Plan::Plan(const Problem& problem, Pass pass, const Config& config, const Target& target)
    : Config(config),
      pass(pass),
      blocks(ceil_div(problem.units, units)),
      teams(problem.directions * ceil_div(problem.batch, columns * tiles)),
      resident_teams(count_resident(*this, target.device) / overlap),
      parts(kProductWarps * kWarpUnits / units),
      width(static_cast<int>(std::bit_ceil<unsigned>(ceil_div(units * columns, kMaxCellThreads)))),
      threads(kProductThreads + round_up(units * columns / width, 32)) {
  const bool forward = pass == Pass::kForward;
  const int slice_units = 32 / size_of(problem.dtype);
  const int unit_bytes = size_of(problem.dtype) * (forward ? 1 : kGates);
  // A message of several packets is spread over all of its block's part of the vector.
  const int depth = width * unit_bytes > 16 ? blocks * units : problem.units;
  slices = ceil_div(depth, parts * slice_units);
  const bool exact = target.is_exact(problem.dtype);
  trades_registers = scope == Scope::kCluster && !exact && slices > register_slices(exact);
  const int held = register_slices(exact) + (trades_registers ? kTradedSlices : 0);
  spilled_slices = slices > held ? slices - held + 1 : 0;
  vector_bytes = blocks * units * unit_bytes;

  // The padding of both strides spreads a warp's accesses over all the banks.
  const int read_bytes = std::max(vector_bytes, parts * slices * slice_units * unit_bytes);
  vector_stride = round_up(read_bytes, 128) + (forward ? 32 : 64);
  sums_stride = units + (forward ? 1 : 4);
  sums_bytes = parts * columns * sums_stride * (forward ? 16 : 4);

  // Clamped, so that a size that is far too large cannot overflow.
  buffer_bytes = columns * std::min(vector_stride, target.device.shared_bytes_per_block);
  vectors_at = 2 * kMaxTiles * sizeof(uint64_t);
  sums_at = vectors_at + count_buffers(config) * buffer_bytes;
  states_at = sums_at + 2 * sums_bytes;
  sequences_at = states_at + tiles * kMaxCellThreads * width * 4;
  weights_at = sequences_at + tiles * kSequenceEntries * 8;
  shared_bytes = weights_at + std::min(spilled_slices, 1024) * kProductThreads * 64;
}

bool Plan::fits(const DeviceFacts& device) const {
  return resident_teams > 0 && width <= kMaxWidth && shared_bytes <= device.shared_bytes_per_block;
}

int64_t Plan::ring_bytes() const {
  if (scope != Scope::kGrid) return 0;
  return int64_t{overlap} * std::min(teams, resident_teams) * kRingSlots * columns * vector_bytes;
}

int most_overlap(const Problem& problem) {
  // Each layer in flight has its weights in the workspace, and no card holds wider ones twice.
  constexpr int kMostUnits = 1024;
  if (problem.directions > 1 || problem.units > kMostUnits) return 1;
  return std::min(problem.layers, kMaxOverlap);
}

int64_t most_ring_bytes(const Problem& problem, const DeviceFacts& device) {
  const int64_t cells = int64_t{device.multiprocessors} * kMaxCellThreads * kMaxWidth;
  const int loops = problem.directions * most_overlap(problem);
  const int64_t columns = loops * (int64_t{problem.batch} + kMaxColumns);
  // A team with a ring has several blocks, so each has fewer units than the layer.
  const auto most_of_a_block = static_cast<int>(std::bit_floor<unsigned>(problem.units - 1));
  if (most_of_a_block < kWarpUnits) return 0;
  const int units = round_up(problem.units, std::min(most_of_a_block, kProductWarps * kWarpUnits));
  return kRingSlots * std::min(columns * units, cells) * size_of(problem.dtype);
}

}  // namespace hotlayers::lstm_detail
