#include "ops/lstm/tuning.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "ops/lstm/estimates.h"
#include "ops/sparse_conv/task.h"

namespace hotlayers::lstm_detail {
namespace {

/// The multiply-adds of a layer's input. Writing a gate takes as long as 200 of them.
double count_input_products(const Problem& problem) {
  return static_cast<double>(problem.rows()) * problem.directions * problem.padded_gates() *
         (problem.widest_inputs() + 200);
}

/// Sorting takes each sequence a pass over all the others, and the kernels of a sparse convolution
/// have a limit too.
bool can_gather(const Problem& problem) {
  constexpr int kMostSequences = 1 << 15;
  return may_gather(problem) && problem.batch <= kMostSequences &&
         std::max(problem.directions * problem.padded_gates(), problem.widest_inputs()) <=
             sparse::kMaxChannels;
}

/// The steps of a sequence, by its place in the order.
double expected_steps(const Problem& problem, int place) {
  return problem.rows_of_sequence(place) *
         (can_gather(problem) ? 1 - kExpectedFall * place / problem.batch : 1);
}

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

/// The nanoseconds of a step, if each warp takes its products and then its cells.
double estimate_step_in_warps(const Problem& problem, const Plan& plan, const Target& target) {
  if (plan.scope == Scope::kCluster) {
    return 195 + 140.0 * plan.units / 32 + 17 * plan.columns + (plan.columns > 4 ? 80 : 0);
  }
  const int teams = std::min(plan.teams, plan.resident_teams) * plan.overlap;
  const int warps = ceil_div(teams, target.device.multiprocessors) * plan.units / kWarpUnits;
  const int slices = plan.units * size_of(problem.dtype) / 32;
  // Each further warp on a scheduler adds its products.
  return 70 + 17.5 * slices + 23 * plan.columns +
         (ceil_div(warps, 4) - 1) * (14 * slices + 5 * plan.columns);
}

/// The nanoseconds of a step. The figures are fitted to every plan of 25 shapes, in each type, on
/// an H100.
double estimate_step(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  if (plan.in_warps) return estimate_step_in_warps(problem, plan, target);
  const double bytes = 1.0 * plan.columns * plan.vector_bytes;
  double product = 310 + plan.slices * (target.is_exact(problem.dtype) ? 120 : 21);
  product += plan.spilled_slices * 60 + (plan.trades_registers ? 45 : 0);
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

/// The nanoseconds that the device and the host spend on a wave of windows, beside its steps.
struct WaveCost {
  double device, host;

  WaveCost(const Problem& problem, Pass pass, int overlap) {
    // Each window has small products and copies. The first layer's input is multiplied at once.
    const int products = pass == Pass::kForward ? overlap * (problem.projects ? 3 : 1) - 1
                                                : overlap * (problem.projects ? 10 : 4);
    device = kLoadingWeights + kSmallProduct * products;
    host = kLaunchPair * (overlap + products) * (pass == Pass::kForward ? 1 : 0.7);
  }
};

/// The longest window with which a backward pass that overlaps takes no more memory than one that
/// does not, but for a small allowance. It has more weights in flight, and fewer rows.
int longest_backward_window(const Problem& problem, int overlap) {
  constexpr double kAllowance = 2 << 20;
  const double size = size_of(problem.dtype);
  const double gates = problem.padded_gates();
  const double units = problem.projects ? problem.padded_units() : 0;
  const double outputs = problem.padded_outputs();
  const double weights = gates * (problem.widest_inputs() + outputs) + units * outputs;
  // Each has its weights, their float32 gradients, and a folded projection.
  const double slot = weights * (size + 4) + gates * units * size;
  const double row = (gates + (problem.projects ? units + outputs : 0)) * size;
  // The gradients can no longer take the place of the loop's weights, and of a fold's rows.
  const auto rows = static_cast<double>(problem.rows());
  const double loop =
      gates * outputs + (problem.projects ? units * (gates + outputs) + rows * outputs : 0);
  const double spare = row * rows + kAllowance - (overlap - 1) * slot - loop * size;
  return count_while(problem.steps, [&](int step) {
    return overlap * row * static_cast<double>(problem.rows_before(step + 1)) <= spare;
  });
}

/// More windows shorten the wait of the last layer for its first, and each has its cost. A window
/// also lasts long enough for the host to issue the next.
int choose_window(const Problem& problem, const WaveCost& cost, int overlap, double step,
                  int longest) {
  const double best = std::sqrt(problem.steps * cost.device / step / (overlap - 1));
  const double least = std::max(best, cost.host / step);
  const int windows = static_cast<int>(problem.steps / least);
  return ceil_div(problem.steps, std::max(windows, ceil_div(problem.steps, longest)));
}

/// The nanoseconds for each layer.
double estimate(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  const double step = estimate_step(problem, pass, plan, target);
  if (plan.overlap > 1) {
    const WaveCost cost(problem, pass, plan.overlap);
    const int groups = ceil_div(problem.layers, plan.overlap);
    const int waves = groups * (ceil_div(problem.steps, plan.window) - 1) + problem.layers;
    return waves * std::max(cost.device + plan.window * step, cost.host) / problem.layers;
  }
  double time = 0;
  // Teams that are resident together take as long as the first of them.
  for (int team = 0; team < plan.teams; team += plan.resident_teams) {
    const int place = team / problem.directions * plan.tiles * plan.columns;
    time += kLoadingWeights + expected_steps(problem, place) * step;
  }
  return time;
}

/// What a folded projection adds to its loop. It has three products, and four other launches.
double estimate_folding(const Problem& problem, Pass pass, const Target& target) {
  const double weights = 1.0 * problem.directions * problem.units * problem.outputs;
  const auto rows = static_cast<double>(problem.rows() * (pass == Pass::kForward ? 1 : kGates + 1));
  const double products = weights * (rows + 1.0 * kGates * problem.units);
  return 3.5 * kLaunchPair + estimate_products(products, problem, target);
}

/// Products that gather take up to a third longer than cuBLAS where there is no padding. So they
/// must be a good share of the time, unless sorting lets later waves of teams end sooner.
bool gathering_pays(const Problem& problem, Pass pass, const Plan& plan, const Target& target) {
  if (plan.overlap > 1 || !can_gather(problem)) return false;
  return plan.teams > plan.resident_teams ||
         estimate_products(count_input_products(problem), problem, target) >
             0.3 * estimate(problem, pass, plan, target);
}

/// Each lane has one cell, or two.
std::vector<Config> configs_in_warps(const Problem& problem, Pass pass, const Target& target) {
  std::vector<Config> configs;
  if (pass == Pass::kBackward || target.is_exact(problem.dtype)) return configs;
  const int slices = ceil_div(problem.units * size_of(problem.dtype), 32);
  const auto add = [&](Scope scope, int units, int columns) {
    configs.push_back({.scope = scope,
                       .units = units,
                       .columns = columns,
                       .tiles = 1,
                       .folds = problem.projects,
                       .in_warps = true});
  };
  if (slices <= kMaxWarpSlices) {
    const auto units =
        static_cast<int>(std::bit_ceil<unsigned>(std::max(problem.units, kWarpUnits)));
    for (const int columns : {2, 4}) add(Scope::kBlock, units, columns);
  } else if (slices <= 2 * kMaxWarpSlices && uses_hopper_path(target.device, target.portable)) {
    for (const int units : {32, 64}) {
      for (const int columns : {1, 2, 3, 4, 6, 8}) {
        if (columns == 1 || columns < problem.batch + 2) add(Scope::kCluster, units, columns);
      }
    }
  }
  return configs;
}

/// Adds the balanced plans in which so many layers overlap.
void add_plans(const Problem& problem, Pass pass, const Target& target, int overlap,
               std::vector<Plan>& plans) {
  const bool is_bounded = pass == Pass::kBackward && overlap > 1;
  const int longest = is_bounded ? longest_backward_window(problem, overlap) : problem.steps;
  if (longest == 0) return;
  const WaveCost cost(problem, pass, overlap);
  const auto add = [&](Plan plan) {
    if (overlap > 1) {
      const double step = estimate_step(problem, pass, plan, target);
      plan.window = choose_window(problem, cost, overlap, step, longest);
    }
    plan.gathers = gathering_pays(problem, pass, plan, target);
    plans.push_back(plan);
  };
  for (Config config : configs_in_warps(problem, pass, target)) {
    config.overlap = overlap;
    const Plan plan(problem, pass, config, target);
    if (plan.resident_teams >= (overlap > 1 ? plan.teams : 1)) add(plan);
  }
  for (const Scope scope : {Scope::kBlock, Scope::kCluster, Scope::kGrid}) {
    if (scope == Scope::kCluster && !uses_hopper_path(target.device, target.portable)) continue;
    for (int units = kWarpUnits; units <= kProductWarps * kWarpUnits; units *= 2) {
      for (int tiles = 1; tiles <= std::min(kMaxTiles, problem.batch); ++tiles) {
        const Config config{scope, units, 0, tiles, problem.projects, overlap};
        if (const std::optional<Plan> plan = balance(problem, pass, config, target)) add(*plan);
      }
    }
  }
}

struct Timed {
  Config config;
  /// The nanoseconds for each layer.
  double time;
  int64_t ring_bytes = 0;
};

std::vector<Timed> time_candidates(const Problem& problem, Pass pass, const Target& target) {
  std::vector<Timed> all;
  for (Config config : candidate_steppers(problem, pass, target)) {
    config.gathers = can_gather(problem);
    all.push_back({config, estimate_stepwise(problem, pass, config, target)});
  }
  const double folding = problem.projects ? estimate_folding(problem, pass, target) : 0;
  for (const Plan& plan : candidate_plans(problem, pass, target)) {
    all.push_back({static_cast<const Config&>(plan),
                   estimate(problem, pass, plan, target) + folding, plan.ring_bytes()});
  }
  return all;
}

/// Of plans with the same overlap, a slower one can only save memory by a smaller ring.
void drop_plans_that_save_nothing(std::vector<Timed>& all) {
  std::ranges::sort(all, {}, &Timed::time);
  std::array<int64_t, kMaxOverlap + 1> least_ring{};
  least_ring.fill(std::numeric_limits<int64_t>::max());
  std::vector<Timed> kept;
  for (const Timed& each : all) {
    if (each.config.scope != Scope::kStepwise) {
      int64_t& least = least_ring.at(each.config.overlap);
      if (each.ring_bytes >= least) continue;
      least = each.ring_bytes;
    }
    kept.push_back(each);
  }
  all = std::move(kept);
}

/// Layers that run one way may go in windows. They then hold the gates' gradients of one alone, and
/// any gates that the reserve lacks. With such a reserve, other layers may have smaller operands.
void add_windows(const Problem& problem, Pass pass, std::vector<Timed>& all) {
  constexpr int kMostWindows = 16;
  const bool one_way = problem.directions == 1;
  const bool saves_memory = pass == Pass::kBackward ? one_way || problem.recomputes_gates
                                                    : one_way && problem.recomputes_gates;
  if (!saves_memory) return;
  const WaveCost cost(problem, pass, 1);
  for (const Timed& whole : std::vector(all)) {
    if (whole.config.gathers || whole.config.overlap > 1) continue;
    for (int windows = 2; windows <= std::min(problem.steps, kMostWindows); windows *= 2) {
      Timed cut{whole.config,
                std::max(whole.time + (windows - 1) * cost.device, (windows - 1) * cost.host)};
      cut.config.window = ceil_div(problem.steps, windows);
      all.push_back(cut);
    }
  }
}

}  // namespace

bool may_fold(const Problem& problem) {
  // No card holds more on its chip, and a forward pass's workspace must allow for these weights.
  constexpr int64_t kMostBytes = 40 << 20;
  return problem.projects && problem.dtype != DType::kFloat64 &&
         int64_t{problem.padded_gates()} * problem.units * size_of(problem.dtype) <= kMostBytes;
}

bool may_gather(const Problem& problem) {
  // Fewer cannot repay the launches that sort and list the rows.
  constexpr double kLeastProducts = 8e9;
  return problem.has_device_lengths && problem.dtype != DType::kFloat64 &&
         count_input_products(problem) * problem.layers >= kLeastProducts;
}

std::vector<Plan> candidate_plans(const Problem& problem, Pass pass, const Target& target) {
  std::vector<Plan> plans;
  if (problem.dtype == DType::kFloat64 || problem.rows() == 0) return plans;
  if (problem.projects && !may_fold(problem)) return plans;
  for (int overlap = 1; overlap <= most_overlap(problem); ++overlap) {
    add_plans(problem, pass, target, overlap, plans);
  }
  return plans;
}

Config choose_config(const Problem& problem, Pass pass, const Target& target, const Fits& fits) {
  std::vector<Timed> all = time_candidates(problem, pass, target);
  const Timed fastest = std::ranges::min(all, {}, &Timed::time);
  // Gathering saves time that no estimate counts, and cuDNN has nothing like it.
  if (!fits || fastest.config.gathers || fits(fastest.config)) return fastest.config;

  // Memory comes first, as long as we keep up with cuDNN, whose steps are those of the first
  // stepper. The host's own time hides a small loss in a short call.
  constexpr double kMostSlowdown = 1.25;
  constexpr double kUnnoticed = 50000;
  const double longest = kMostSlowdown * all.front().time + kUnnoticed;
  drop_plans_that_save_nothing(all);
  add_windows(problem, pass, all);
  std::ranges::sort(all, {}, &Timed::time);
  for (const Timed& each : all) {
    if (each.time < longest && fits(each.config)) return each.config;
  }
  return fastest.config;
}

}  // namespace hotlayers::lstm_detail
