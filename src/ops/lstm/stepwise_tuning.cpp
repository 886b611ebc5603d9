#include "ops/lstm/stepwise_tuning.h"

#include <algorithm>
#include <span>

#include "ops/lstm/estimates.h"
#include "ops/lstm/stepwise_plan.h"

namespace hotlayers::lstm_detail {
namespace {

double estimate_gemms(const Problem& problem, Pass pass, const Target& target) {
  const double weights =
      1.0 * problem.directions * (problem.projects ? kGates + 1 : kGates) * problem.units;
  const auto rows = static_cast<double>(problem.rows());
  const double cells = rows * problem.directions * problem.units / target.device.multiprocessors;
  // A cell's gates and output pass through device memory, so a wider type takes longer.
  const double cell = 1 + 0.6 * size_of(problem.dtype);
  const double device = kSmallProduct * problem.steps + cell * cells +
                        estimate_products(weights * problem.outputs * rows, problem, target);
  const double launches = (problem.projects ? 2 : 1) * kLaunchPair * problem.steps;
  return std::max(launches, device * (pass == Pass::kForward ? 1 : 1.3));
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
  if (uses_hopper_path(target.device, target.portable) && !problem.projects &&
      !target.is_exact(problem.dtype)) {
    using Tiles = std::span<const FusedTile>;
    for (const FusedTile tile : pass == Pass::kForward ? Tiles(kForwardTiles) : Tiles(kBackwardTiles)) {
      for (int splits = 1; splits <= kMostSplits; splits *= 2) {
        const int blocks = problem.directions * ceil_div(problem.batch, tile.columns) * ceil_div(problem.units, tile.units) * splits;
        if (splits > 1 && blocks > 4 * target.device.multiprocessors) break;
        configs.push_back({.units = tile.units, .columns = tile.columns, .stepper = Stepper::kFused, .splits = splits});
      }
    }
  }
  return configs;
}

double estimate_stepwise(const Problem& problem, Pass pass, const Config& config,
                         const Target& target) {
  return estimate_gemms(problem, pass, target);
}

}  // namespace hotlayers::lstm_detail
