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

/// In cycles.
double estimate(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  const bool forward = pass == Pass::kForward;
  const bool exact = target.is_exact(problem.dtype);
  const int spilled = plan.spilled_slices;
  const double bytes = 1.0 * plan.columns * plan.vector_bytes;
  double tile = 250 + plan.slices * (exact ? 200 : 50) + spilled * 100 + plan.width * 50;
  if (!forward) tile += plan.slices * plan.columns * 4;
  double travel = 0;
  if (plan.scope == Scope::kCluster) {
    tile += bytes / 32;
    travel = 300 + 10 * plan.blocks;
  }
  if (plan.scope == Scope::kGrid) {
    tile += 600 + bytes / 32;
    travel = 600;
  }
  const double step = std::max(plan.tiles * tile, tile + travel);
  return ceil_div(plan.teams, plan.resident_teams) * (8000 + (problem.steps + 1) * step);
}

double estimate_stepwise(const Problem& problem, const Target& target) {
  const double cells = 1.0 * problem.directions * problem.batch * problem.units;
  const double rate = target.is_exact(problem.dtype) ? 100 : 2400.0 / size_of(problem.dtype);
  const double work = cells * (kGates * problem.units / rate + 4) / target.device.multiprocessors;
  return problem.steps * (15000 + work);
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
  double least = estimate_stepwise(problem, target);
  for (const Plan& plan : candidate_plans(problem, pass, target)) {
    const double cycles = estimate(problem, pass, plan, target);
    if (cycles >= least) continue;
    least = cycles;
    best = static_cast<const Config&>(plan);
  }
  return best;
}

}  // namespace hotlayers::recurrent
