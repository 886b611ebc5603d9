#include "ops/sparse_conv/weight_grad_tuning.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "gpu/costs.h"

namespace hotlayers::sparse {
namespace {

int64_t tiles_of(const WeightGradConfig& config, const ConvProblem& problem) {
  return int64_t{ceil_div(problem.input_channels, config.tile)} *
         ceil_div(problem.output_channels, config.tile);
}

/// More blocks sum sooner, but each writes a tile of partial sums. On an H100, from 600 to 450,000
/// rows, this balance is within 1% of the best on average, and within 17% at worst.
int blocks_per_tile(const WeightGradConfig& config, const ConvProblem& problem,
                    const DeviceFacts& device) {
  const double wave = device.multiprocessors * config.blocks_per_sm;
  const auto tiles = static_cast<double>(std::max<int64_t>(tiles_of(config, problem), 1));
  const bool is_narrow = config.tap_warps > 0;
  const double work = static_cast<double>(problem.rows) * problem.taps * tiles;
  const double pace = size_of(problem.dtype) > 2 ? 4 : 1;
  const double wanted =
      is_narrow ? 3.1 * std::cbrt(work) : 90 * std::cbrt(work * pace / (config.tile * config.tile));
  // All blocks take equally long, so waves must be whole, or a simple fraction.
  const double waves =
      std::clamp(std::exp2(std::floor(std::log2(wanted / wave))), 0.25, std::min(tiles, 4.0));
  const auto blocks = static_cast<int>(waves * wave / tiles);
  if (!is_narrow) return std::max(blocks, problem.taps);
  return problem.taps * std::max(blocks / ceil_div(problem.taps, config.tap_warps), 1);
}

auto runnable_configs(const ConvProblem& problem, const DeviceFacts& device) {
  return kWeightGradConfigs | std::views::filter([&](const WeightGradConfig& config) {
           const int element_bytes = size_of(problem.dtype);
           const int shared_bytes =
               config.shared_bytes(element_bytes) + (config.tap_warps > 0 ? 0 : kQueueBytes);
           return element_bytes <= config.max_element_bytes && problem.taps >= config.tap_warps &&
                  shared_bytes <= device.shared_bytes_per_block &&
                  (!config.hopper || uses_hopper_path(device, problem.portable));
         });
}

}  // namespace

std::vector<WeightGradPlan> candidate_plans(const ConvProblem& problem, const DeviceFacts& device) {
  std::vector<WeightGradPlan> plans;
  for (const WeightGradConfig& config : runnable_configs(problem, device)) {
    plans.push_back({config, blocks_per_tile(config, problem, device)});
  }
  return plans;
}

WeightGradPlan plan_weight_grad(const ConvProblem& problem, const DeviceFacts& device) {
  const auto rank = [&](const WeightGradConfig& config) -> std::pair<int, double> {
    const int64_t tiles = tiles_of(config, problem);
    // The narrow kernel gains only while one tile covers the layer.
    if (config.tap_warps > 0) return {tiles == 1 ? 0 : 2, config.tile};
    return {1, gpu::weight_grad_cost(config, tiles, device)};
  };
  const WeightGradConfig best = std::ranges::min(runnable_configs(problem, device), {}, rank);
  return {best, blocks_per_tile(best, problem, device)};
}

}  // namespace hotlayers::sparse
