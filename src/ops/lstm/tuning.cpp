#include "ops/lstm/tuning.h"

#include <algorithm>
#include <optional>

namespace hotlayers::recurrent {
namespace {

std::optional<Plan> balance(const Problem& problem, Pass pass, Config config,
                            const Target& target) {
  config.columns =
      std::min({kMaxColumns, kMaxWidth * kMaxCellThreads / config.units, problem.batch});
  Plan widest(problem, pass, config, target);
  if (widest.resident_teams == 0) return std::nullopt;
  while (!widest.fits(target.device)) {
    if (--config.columns == 0) return std::nullopt;
    widest = Plan(problem, pass, config, target);
  }
  const int teams = round_up(widest.teams, widest.resident_teams) / problem.directions;
  config.columns = ceil_div(ceil_div(problem.batch, teams), config.tiles);
  if ((config.tiles - 1) * config.columns >= problem.batch) return std::nullopt;
  return Plan(problem, pass, config, target);
}

/// In nanoseconds. The figures are fitted to every plan of 18 shapes, in each type, on an H100.
double estimate(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  const double bytes = 1.0 * plan.columns * plan.vector_bytes;
  double product = 320 + plan.slices * (target.is_exact(problem.dtype) ? 126 : 19);
  product += plan.spilled_slices * 66;
  product += plan.columns * (pass == Pass::kForward ? 14 : 6.7 * plan.slices);
  double busiest = 330 + 58 * plan.width;
  double travel = 0;
  if (plan.scope == Scope::kCluster) {
    busiest = std::max(busiest, bytes / 22);
    travel = 30 + 6 * plan.blocks + bytes / 56;
  }
  if (plan.scope == Scope::kGrid) {
    product += 195 + bytes / 56;
    travel = 295;
  }
  // One tile waits for its own round trip. Several wait for whatever is busiest.
  const double step = std::max(plan.tiles * std::max(busiest, product), product + travel);
  return ceil_div(plan.teams, plan.resident_teams) * (5000 + problem.steps * step);
}

double estimate_stepwise(const Problem& problem, Pass pass, const Target& target) {
  const double cells = 1.0 * problem.directions * problem.batch * problem.units;
  double rate = target.is_exact(problem.dtype) ? 140 : 2800.0 / size_of(problem.dtype);
  if (pass == Pass::kBackward) rate /= 2;
  const double work = cells * kGates * problem.units / rate / target.device.multiprocessors;
  return problem.steps * (12000 + work);
}

}  // namespace

std::vector<Plan> candidate_plans(const Problem& problem, Pass pass, const Target& target) {
  std::vector<Plan> plans;
  if (problem.projects || problem.dtype == DType::kFloat64 || problem.rows() == 0) return plans;
  for (const Scope scope : {Scope::kBlock, Scope::kCluster, Scope::kGrid}) {
    if (scope == Scope::kCluster && !uses_hopper_path(target.device, target.portable)) continue;
    for (int units = kWarpUnits; units <= kProductWarps * kWarpUnits; units *= 2) {
      for (int tiles = 1; tiles <= std::min(kMaxTiles, problem.batch); ++tiles) {
        const auto plan = balance(problem, pass, {scope, units, 0, tiles}, target);
        if (plan) plans.push_back(*plan);
      }
    }
  }
  return plans;
}

Config choose_config(const Problem& problem, Pass pass, const Target& target) {
  Config best;
  double least = estimate_stepwise(problem, pass, target);
  for (const Plan& plan : candidate_plans(problem, pass, target)) {
    const double time = estimate(problem, pass, plan, target);
    if (time >= least) continue;
    least = time;
    best = static_cast<const Config&>(plan);
  }
  return best;
}

}  // namespace hotlayers::recurrent
