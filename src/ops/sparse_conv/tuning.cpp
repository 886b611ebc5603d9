#include "ops/sparse_conv/tuning.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace hotlayers::sparse {
namespace {

using gpu::GemmConfig;
using Kernel = GemmConfig::Kernel;

int input_bytes(const ConvProblem& problem) {
  return problem.input_channels * size_of(problem.dtype);
}

bool can_run(const GemmConfig& config, const ConvProblem& problem, const DeviceFacts& device) {
  if (config.kernel == Kernel::kHopper && !uses_hopper_path(device, problem.portable)) return false;
  if (config.kernel == Kernel::kResident && input_bytes(problem) > config.step_bytes) return false;
  return size_of(problem.dtype) <= config.max_element_bytes &&
         config.shared_bytes(problem.taps) + gpu::kSignalBytes <= device.shared_bytes_per_block;
}

/// Lower is better. Measured on an H100, from 3,000 to 440,000 rows and 8 to 384 channels, the
/// choice is within 1% of the fastest config on average, and within 20% at worst.
std::pair<int, double> rank(const GemmConfig& config, const ConvProblem& problem,
                            const DeviceFacts& device) {
  if (config.kernel == Kernel::kResident) {
    // From 64 channels on, wgmma is faster. A second column tile gathers every row again.
    const int order = config.step_bytes <= 64 ? 0 : 2;
    return {problem.output_channels <= config.tile_columns ? order : 4, config.step_weight_bytes()};
  }
  return {config.kernel == Kernel::kHopper ? 1 : 3,
          config.cost(problem.rows, input_bytes(problem), problem.output_channels,
                      device.multiprocessors)};
}

ConvProblem problem_of(const Context& context, const SparseMap& map, const ConstTensorView& input,
                       const ConstTensorView& output) {
  return {map.shape.output_rows,
          static_cast<int>(map.shape.taps),
          static_cast<int>(input.shape[1]),
          static_cast<int>(output.shape[1]),
          input.dtype,
          context.allow_tf32 && input.dtype == DType::kFloat32,
          context.portable};
}

}  // namespace

ConvProblem ConvProblem::of(const Context& context, const ConvTask& task) {
  return problem_of(context, task.map, task.features, task.output);
}

ConvProblem ConvProblem::of(const Context& context, const WeightGradTask& task) {
  return problem_of(context, task.map, task.features, task.output_grad);
}

std::ostream& operator<<(std::ostream& out, const ConvProblem& problem) {
  return out << problem.rows << " rows, " << problem.taps << " taps, " << problem.input_channels
             << " to " << problem.output_channels << " channels, " << problem.dtype
             << (problem.allow_tf32 ? " as TF32" : "");
}

std::vector<GemmConfig> candidate_configs(const ConvProblem& problem, const DeviceFacts& device) {
  std::vector<GemmConfig> candidates;
  std::ranges::copy_if(gpu::kGemmConfigs, std::back_inserter(candidates),
                       [&](const GemmConfig& config) { return can_run(config, problem, device); });
  return candidates;
}

GemmConfig choose_config(const ConvProblem& problem, const DeviceFacts& device) {
  return std::ranges::min(candidate_configs(problem, device), {},
                          [&](const GemmConfig& config) { return rank(config, problem, device); });
}

}  // namespace hotlayers::sparse
