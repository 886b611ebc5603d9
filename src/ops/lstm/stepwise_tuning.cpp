#include "ops/lstm/stepwise_tuning.h"

#include <algorithm>
#include <cmath>

#include "ops/lstm/estimates.h"
#include "ops/lstm/stepwise_plan.h"

// Each estimate is of the nanoseconds of one step with so many sequences. They are fitted to every
// stepper at 350 shapes, on an H100.

namespace hotlayers::lstm_detail {
namespace {

/// More weights than this do not stay in L2 from one step to the next.
constexpr double kCachedBytes = 32 << 20;

/// The nanoseconds for each byte of weights that a multiprocessor reads.
double estimate_reading(double all_bytes) { return all_bytes > kCachedBytes ? 0.05 : 0.02; }

double estimate_gemms(const Problem& problem, Pass pass, int sequences, const Target& target) {
  const int products = problem.projects ? 2 : 1;
  const double weights = 1.0 * problem.directions * (gates_of(problem.cell()) + products - 1) *
                         problem.units * problem.outputs;
  const double bytes = weights * size_of(problem.dtype);
  const bool exact = target.is_exact(problem.dtype);
  const bool backward = pass == Pass::kBackward;
  const double latency = 7900 + (backward ? 2600 : 0) + (exact ? 5900 : 0);
  // A cell's gates and output pass through device memory, so a wider type takes longer.
  const double cell_bytes =
      1.0 * sequences * problem.directions * problem.units * size_of(problem.dtype);
  const double multiplying =
      estimate_products(weights * sequences, problem, target) * (exact ? 1.05 : 0.7);
  const double reading =
      (exact ? 1.8 : 1) * estimate_reading(bytes) * bytes / target.device.multiprocessors;
  return std::max(products * kLaunchPair, products * latency +
                                              0.9 * cell_bytes / target.device.multiprocessors +
                                              std::hypot(multiplying, reading));
}

double estimate_cooperative(const Problem& problem, Pass pass, int columns, int sequences,
                            const Target& target) {
  const CooperativePlan plan(problem, pass, columns, target.device);
  const double product = target.is_exact(problem.dtype) ? 1.56 : 0.42;
  double group = 0;
  double unheld_bytes = 0;
  for (const Tiling& tiling : {plan.whole, plan.split}) {
    const double tasks = ceil_div(tiling.tasks, plan.blocks);
    const double trip = std::min(columns, sequences) + product * tiling.rows * columns;
    group += tasks * (910 + 19 * columns + tiling.trips * trip);
    unheld_bytes += (tasks * tiling.trips - tiling.held) * tiling.trip_bytes();
  }
  group += unheld_bytes * estimate_reading(unheld_bytes * plan.blocks);
  const int barriers = (plan.whole.tasks > 0 ? 1 : 0) + (plan.split.tasks > 0 ? 2 : 0);
  const double sums =
      plan.split.tasks > 0 ? 1.0 * sequences * problem.directions * problem.outputs : 0;
  return 1940 * barriers + ceil_div(sequences, columns) * group +
         1.9 * sums / target.device.multiprocessors;
}

int64_t count_tiles(const Problem& problem, const FusedTile& tile, int sequences) {
  return int64_t{problem.directions} * ceil_div(sequences, tile.columns) *
         ceil_div(problem.units, tile.units);
}

double estimate_fused(const Problem& problem, Pass pass, const FusedTile& tile, int sequences,
                      const Target& target) {
  const bool forward = pass == Pass::kForward;
  const int size = size_of(problem.dtype);
  const int gates = gates_of(problem.cell());
  const int width = tile.units * (forward ? gates : 1);
  const int trips = ceil_div(problem.units * size * (forward ? 1 : gates), 128 * tile.splits);
  const int64_t multiprocessors = target.device.multiprocessors;
  const auto blocks = static_cast<double>(
      ceil_div(count_tiles(problem, tile, sequences) * tile.splits, multiprocessors));
  const double cell_bytes = 1.0 * tile.columns * tile.units * size / tile.splits;
  const double block = 1.83 * trips * (tile.columns + width) +
                       (forward ? 0.41 : 0.65) * cell_bytes +
                       (tile.splits > 1 ? 0.14 * tile.columns * width : 0);
  const double waiting = std::ceil(blocks / 2) * 67 * trips;
  const double bytes = 1.0 * problem.directions * gates * problem.units * problem.units * size;
  const double reading = bytes > kCachedBytes ? 1.2 * estimate_bytes(bytes, target) : 0;
  return 2630 + std::max(std::hypot(waiting, blocks * block), reading);
}

double estimate_step(const Problem& problem, Pass pass, const Config& config, int sequences,
                     const Target& target) {
  if (config.stepper == Stepper::kGemm) return estimate_gemms(problem, pass, sequences, target);
  if (config.stepper == Stepper::kFused)
    return estimate_fused(problem, pass, FusedTile::of(config), sequences, target);
  return estimate_cooperative(problem, pass, config.columns, sequences, target);
}

}  // namespace

std::vector<Config> candidate_steppers(const Problem& problem, Pass pass, const Target& target) {
  std::vector<Config> configs{{}};
  if (problem.dtype == DType::kFloat64 || problem.rows() == 0) return configs;
  if (problem.batch <= kMostCooperativeSequences) {
    for (const int columns : kCooperativeColumns) {
      configs.push_back({.columns = columns, .stepper = Stepper::kCooperative});
    }
  }
  if (!uses_hopper_path(target.device, target.portable) || problem.projects ||
      target.is_exact(problem.dtype))
    return configs;
  for (const FusedTile tile : pass == Pass::kForward ? kForwardTiles : kBackwardTiles) {
    // Splitting pays only while all the clusters run at once, and those of four crowd each other.
    const int clusters =
        target.device.resident_clusters.at(tile.splits) * (tile.splits == 2 ? 2 : 1);
    if (tile.splits > 1 && count_tiles(problem, tile, problem.batch) > clusters) continue;
    configs.push_back({.units = tile.units,
                       .columns = tile.columns,
                       .stepper = Stepper::kFused,
                       .splits = tile.splits});
  }
  return configs;
}

double estimate_stepwise(const Problem& problem, Pass pass, const Config& config,
                         const Target& target) {
  if (problem.rows() == 0) return 0;
  // cuBLAS cannot skip the sequences that only the device knows to have ended.
  const double share =
      config.gathers && config.stepper != Stepper::kGemm ? 1 - kExpectedFall / 2 : 1;
  const auto sequences =
      static_cast<int>(std::ceil(share * static_cast<double>(problem.rows()) / problem.steps));
  return kLoadingWeights + problem.steps * estimate_step(problem, pass, config, sequences, target);
}

}  // namespace hotlayers::lstm_detail
