#include "ops/lstm/tuning.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace hotlayers::lstm_detail {
namespace {

/// The nanoseconds in which the host launches a product and a cell kernel.
constexpr double kLaunchPair = 12000;
/// The least time of a persistent kernel, and of a product in cuBLAS.
constexpr double kLoadingWeights = 5000, kSmallProduct = 4500;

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
  if (config.overlap > 1 && widest.teams > widest.resident_teams) return std::nullopt;
  const int teams = round_up(widest.teams, widest.resident_teams) / problem.directions;
  config.columns = ceil_div(ceil_div(problem.batch, teams), config.tiles);
  if ((config.tiles - 1) * config.columns >= problem.batch) return std::nullopt;
  return Plan(problem, pass, config, target);
}

/// The nanoseconds of a step. The figures are fitted to every plan of 25 shapes, in each type, on
/// an H100.
double estimate_step(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  const double bytes = 1.0 * plan.columns * plan.vector_bytes;
  double product = 310 + plan.slices * (target.is_exact(problem.dtype) ? 120 : 21);
  product += plan.spilled_slices * 60;
  product += plan.columns * (pass == Pass::kForward ? 18 : 9.4 * plan.slices);
  double busiest = 370 + 15 * plan.width;
  double travel = 0;
  if (plan.scope == Scope::kCluster) {
    busiest = std::max(busiest, bytes / 25);
    travel = 20 + 7 * plan.blocks + bytes / 71;
  }
  if (plan.scope == Scope::kGrid) {
    product += 260 + bytes / 74;
    travel = 270;
  }
  // One tile waits for its own round trip. Several wait for whatever is busiest.
  return std::max(plan.tiles * std::max(busiest, product), product + travel);
}

/// What a window adds to its steps: a launch, and a product for each layer but the first.
double estimate_window(int overlap) { return kLoadingWeights + kSmallProduct * (overlap - 1); }

/// More windows shorten the wait of the last layer for its first, and each has its cost. A window
/// also lasts long enough for the host to issue the next.
int choose_window(const Problem& problem, int overlap, double step) {
  const double best = std::sqrt(problem.steps * estimate_window(overlap) / step / (overlap - 1));
  const double least = std::max(best, kLaunchPair * (2 * overlap - 1) / step);
  return ceil_div(problem.steps, std::max(static_cast<int>(problem.steps / least), 1));
}

/// The nanoseconds for each layer.
double estimate(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  const double step = estimate_step(problem, pass, plan, target);
  if (plan.overlap > 1) {
    const int groups = ceil_div(problem.layers, plan.overlap);
    const int waves = groups * (ceil_div(problem.steps, plan.window) - 1) + problem.layers;
    return waves * (estimate_window(plan.overlap) + plan.window * step) / problem.layers;
  }
  double time = 0;
  // Teams that are resident together take as long as the first of them.
  for (int team = 0; team < plan.teams; team += plan.resident_teams) {
    const int sequence = team / problem.directions * plan.tiles * plan.columns;
    time += kLoadingWeights + problem.rows_of_sequence(sequence) * step;
  }
  return time;
}

/// The nanoseconds of so many multiply-adds in cuBLAS.
double estimate_products(double count, const Problem& problem, const Target& target) {
  const double rate = target.is_exact(problem.dtype) ? 170 : 3800.0 / size_of(problem.dtype);
  return count / rate / target.device.multiprocessors;
}

double estimate_stepwise(const Problem& problem, Pass pass, const Target& target) {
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

/// What a folded projection adds to its loop. It has three products, and four other launches.
double estimate_folding(const Problem& problem, Pass pass, const Target& target) {
  const double weights = 1.0 * problem.directions * problem.units * problem.outputs;
  const auto rows = static_cast<double>(problem.rows() * (pass == Pass::kForward ? 1 : kGates + 1));
  const double products = weights * (rows + 1.0 * kGates * problem.units);
  return 3.5 * kLaunchPair + estimate_products(products, problem, target);
}

/// The balanced plan, with its window if layers overlap.
std::optional<Plan> plan_of(const Problem& problem, Pass pass, const Config& config,
                            const Target& target) {
  std::optional<Plan> plan = balance(problem, pass, config, target);
  if (plan && config.overlap > 1) {
    plan->window =
        choose_window(problem, config.overlap, estimate_step(problem, pass, *plan, target));
  }
  return plan;
}

}  // namespace

bool may_fold(const Problem& problem) {
  // No card holds more on its chip, and a forward pass's workspace must allow for these weights.
  constexpr int64_t kMostBytes = 40 << 20;
  return problem.projects && problem.dtype != DType::kFloat64 &&
         int64_t{problem.padded_gates()} * problem.units * size_of(problem.dtype) <= kMostBytes;
}

bool takes_projected_step(const Problem& problem, int sequences) {
  // Each 32 sequences read the weights again.
  return problem.projects && problem.dtype != DType::kFloat64 && sequences <= 64;
}

bool takes_step_in_warps(const Problem& problem, int inputs, bool suits_gemm, int multiprocessors) {
  // A few sequences are bound by launches or by the weights' bytes, and it has the fewest of both.
  if (problem.batch <= 16) return true;
  if (suits_gemm) return false;
  // It uses no tensor cores, so its arithmetic must take less than the launches that packing adds.
  // A warp's trip over 256 of the depth takes this many nanoseconds of its multiprocessor.
  // Its sums and cells take as long as two more trips.
  constexpr double kTrip = 65;
  const int trips = ceil_div(inputs, 256) + ceil_div(problem.units, 256) + 2;
  const double warps = 1.0 * problem.units * ceil_div(problem.batch, kWarpSequences);
  return warps * trips * kTrip / multiprocessors <= kLaunchPair;
}

std::vector<Plan> candidate_plans(const Problem& problem, Pass pass, const Target& target) {
  std::vector<Plan> plans;
  if (problem.dtype == DType::kFloat64 || problem.rows() == 0) return plans;
  if (problem.projects && !may_fold(problem)) return plans;
  const int overlaps = pass == Pass::kForward ? most_overlap(problem) : 1;
  for (const Scope scope : {Scope::kBlock, Scope::kCluster, Scope::kGrid}) {
    if (scope == Scope::kCluster && !uses_hopper_path(target.device, target.portable)) continue;
    for (int units = kWarpUnits; units <= kProductWarps * kWarpUnits; units *= 2) {
      for (int tiles = 1; tiles <= std::min(kMaxTiles, problem.batch); ++tiles) {
        for (int overlap = 1; overlap <= overlaps; ++overlap) {
          const Config config{scope, units, 0, tiles, problem.projects, overlap};
          if (const auto plan = plan_of(problem, pass, config, target)) plans.push_back(*plan);
        }
      }
    }
  }
  return plans;
}

Config choose_config(const Problem& problem, Pass pass, const Target& target) {
  Config best;
  double least = estimate_stepwise(problem, pass, target);
  if (problem.projects) least -= estimate_folding(problem, pass, target);
  for (const Plan& plan : candidate_plans(problem, pass, target)) {
    const double time = estimate(problem, pass, plan, target);
    if (time >= least) continue;
    least = time;
    best = static_cast<const Config&>(plan);
  }
  return best;
}

}  // namespace hotlayers::lstm_detail
