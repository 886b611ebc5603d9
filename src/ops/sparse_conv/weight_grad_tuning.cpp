#include "ops/sparse_conv/weight_grad_tuning.h"

#include <algorithm>

namespace hotlayers::sparse {
namespace {

int64_t tiles_of(const WeightGradConfig& config, const ConvProblem& problem) {
  return int64_t{ceil_div(problem.input_channels, config.tile)} *
         ceil_div(problem.output_channels, config.tile);
}

/// Whole waves of blocks, since all take equally long. Each block writes a tile of partial sums, so
/// a small problem gets few, and a wide layer no more than four waves.
int blocks_per_tile(const WeightGradConfig& config, const ConvProblem& problem,
                    const DeviceFacts& device) {
  constexpr int kSlotsPerBlock = 1024;
  const int64_t wave = device.multiprocessors * config.blocks_per_sm;
  const int64_t tiles = std::max<int64_t>(tiles_of(config, problem), 1);
  int64_t blocks =
      std::min({problem.rows * problem.taps / kSlotsPerBlock, wave, 4 * wave / tiles}) * tiles;
  if (blocks > wave) blocks -= blocks % wave;
  return static_cast<int>(std::max<int64_t>(blocks / tiles, problem.taps));
}

}  // namespace

std::vector<WeightGradPlan> candidate_plans(const ConvProblem& problem, const DeviceFacts& device) {
  const int element_bytes = size_of(problem.dtype);
  std::vector<WeightGradPlan> plans;
  for (const WeightGradConfig& config : kWeightGradConfigs) {
    const int shared_bytes = config.shared_bytes(element_bytes) + kQueueBytes;
    if (element_bytes <= config.max_element_bytes &&
        shared_bytes <= device.shared_bytes_per_block &&
        (!config.hopper || uses_hopper_path(device, problem.portable))) {
      plans.push_back({config, blocks_per_tile(config, problem, device)});
    }
  }
  return plans;
}

WeightGradPlan plan_weight_grad(const ConvProblem& problem, const DeviceFacts& device) {
  // Of equals, the first in the table wins.
  return std::ranges::min(candidate_plans(problem, device), {}, [&](const WeightGradPlan& plan) {
    return plan.config.cost(tiles_of(plan.config, problem));
  });
}

}  // namespace hotlayers::sparse
