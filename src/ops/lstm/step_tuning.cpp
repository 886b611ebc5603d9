#include "ops/lstm/step_tuning.h"

#include <algorithm>
#include <cmath>

#include "ops/lstm/estimates.h"

// Each estimate is of the nanoseconds of one layer's step, fitted to 150 shapes on Hopper.

namespace hotlayers::lstm_detail {
namespace {

bool is_exact(const Problem& problem, const Target& target) {
  return target.is_exact(problem.dtype) || problem.dtype == DType::kFloat64;
}

double count_trips(const Problem& problem) {
  return (problem.widest_inputs() + problem.padded_outputs()) * size_of(problem.dtype) / 64.0;
}

double count_waves(const Problem& problem, const Target& target, int units, int sequences) {
  const int64_t blocks =
      int64_t{ceil_div(problem.units, units)} * ceil_div(problem.batch, sequences);
  return static_cast<double>(ceil_div(blocks, int64_t{target.device.multiprocessors}));
}

double estimate_in_tiles(const Problem& problem, const StepFactors& factors, const Target& target,
                         int groups) {
  const bool exact = is_exact(problem, target);
  const double trip = 1050 + (exact || factors.has_wide_weights ? 400 : 0) +
                      factors.unaligned * 4000 / size_of(problem.dtype);
  const double trips = count_trips(problem);
  const double waves =
      count_waves(problem, target, kWarpUnits, groups * step_tiles(exact) * kMaxColumns);
  // About half of the time in which the weights come from device memory is hidden.
  return waves * (1800 + groups * (1400 + trip * trips / kProductWarps)) +
         estimate_bytes(0.5 * problem.padded_gates() * trips * 64, target);
}

double estimate_staged(const Problem& problem, const StepFactors& factors, const Target& target) {
  // A block that has a multiprocessor to itself still waits for its loads.
  const double waves = std::max(count_waves(problem, target, kStagedUnits, kStagedSequences), 1.7);
  return waves * (7500 + count_trips(problem) * (550 + 130 * factors.unaligned));
}

double estimate_by_cublas(const Problem& problem, const StepFactors& factors,
                          const Target& target) {
  const int widening = factors.has_wide_weights ? 2 : 1;
  const int weight_bytes = size_of(problem.dtype) * widening;
  // On tensor cores, unaligned weights take several times as long.
  const double unaligned = is_exact(problem, target) ? 0 : factors.unaligned;
  const double slowdown = 0.65 * widening * (1 + unaligned * (weight_bytes == 2 ? 11 : 3.3));
  const double weights =
      1.0 * problem.padded_gates() * (problem.widest_inputs() + problem.padded_outputs());
  const double bytes =
      weights * weight_bytes + (38.0 + 12 * widening) * problem.batch * problem.units;
  const int rows = problem.batch == 1 ? 1 : round_up(problem.batch, 64);
  // Wide weights add two launches, which widen the rows.
  const double device = 1.5 * kSmallProduct * widening + estimate_bytes(bytes, target) +
                        slowdown * estimate_products(weights * rows, problem, target);
  return std::max(device, (0.7 + 0.7 * widening) * kLaunchPair);
}

}  // namespace

StepConfig choose_step(const Problem& problem, const StepFactors& factors, const Target& target) {
  StepConfig best;
  double least = INFINITY;
  const auto weigh = [&](const StepConfig& config, double time) {
    if (time >= least) return;
    least = time;
    best = config;
  };
  for (int groups = 1; groups <= kProductWarps; groups *= 2) {
    weigh({groups}, estimate_in_tiles(problem, factors, target, groups));
  }
  if (!factors.suit_gemm) return best;
  weigh({}, estimate_by_cublas(problem, factors, target));
  if (!is_exact(problem, target))
    weigh({.is_staged = true}, estimate_staged(problem, factors, target));
  return best;
}

}  // namespace hotlayers::lstm_detail
