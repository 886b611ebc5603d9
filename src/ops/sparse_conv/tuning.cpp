#include "ops/sparse_conv/tuning.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "gpu/costs.h"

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
  if (problem.is_identity && !config.is_general()) return false;
  if (config.kernel == Kernel::kHopper && problem.dtype == DType::kFloat32 &&
      config.has_tails == problem.allow_tf32)
    return false;
  return config.is_compiled_for(size_of(problem.dtype)) &&
         config.shared_bytes(problem.taps) + gpu::kSignalBytes <= device.shared_bytes_per_block;
}

template <class Body>
void for_each_candidate(const ConvProblem& problem, const DeviceFacts& device, const Body& body) {
  for (GemmConfig config : gpu::kGemmConfigs) {
    if (!can_run(config, problem, device)) continue;
    body(config);
    if (config.kernel != Kernel::kHopper || !config.is_general()) continue;
    for (const int splits : gpu::kGemmSplits) {
      config.splits = splits;
      if (splits <= problem.taps && device.resident_clusters.at(splits) > 0) body(config);
    }
  }
}

/// In microseconds on an H100. A step pays for its barriers, its product and its gather.
double hopper_time(const GemmConfig& config, const ConvProblem& problem,
                   const DeviceFacts& device) {
  const double area = config.tile_rows * config.tile_columns / 16384.0;
  const double step = 0.09 + 0.21 * area * (config.has_tails ? 3 : 1) + config.tile_rows / 1440.0;
  const double steps = problem.taps * ceil_div(input_bytes(problem), config.step_bytes);
  // In 8 bits the widest tile measured no faster than its transpose, and up to 18% slower.
  const double excess = problem.dtype == DType::kInt8 && config.tile_columns == 256 ? 1.18 : 1;
  const double alone = excess * steps * step / config.splits + 0.74 * area;
  const int64_t tiles = ceil_div(problem.rows, config.tile_rows) *
                        ceil_div(problem.output_channels, config.tile_columns);
  // Most tiles lack some taps, so a round of them takes less than the dearest.
  constexpr double kTypical = 0.8;
  if (config.splits == 1)
    return alone * std::max(1.0, kTypical * static_cast<double>(tiles) / device.multiprocessors);
  const auto rounds = static_cast<double>(ceil_div(tiles, device.resident_clusters[config.splits]));
  return (alone + 3.65 + 2.5 * area) * kTypical * std::max(rounds, 1.0);
}

/// Lower is better. Measured on an H100, from 600 to 450,000 rows and 32 to 256 channels, the
/// choice among the kernels for Hopper is within 1% of the fastest on average, and 9% at worst.
std::pair<int, double> rank(const GemmConfig& config, const ConvProblem& problem,
                            const DeviceFacts& device) {
  if (config.kernel == Kernel::kHopper) return {1, hopper_time(config, problem, device)};
  if (config.kernel == Kernel::kStreamed) {
    return {3, gpu::streamed_cost(config, problem.rows, input_bytes(problem),
                                  problem.output_channels, device)};
  }
  // From 64 channels on, wgmma is faster. At 32 it is too, until every block has a few tiles over
  // which to spread the loading of all weights. A second column tile gathers every row again,
  // which only rows in 8 bits are short enough for.
  const bool has_few_rows = problem.rows < 200 * int64_t{device.multiprocessors};
  const int order = config.step_bytes <= (has_few_rows ? 32 : 64) ? 0 : 2;
  if (problem.output_channels <= config.tile_columns) return {order, config.step_weight_bytes()};
  const bool may_repeat =
      problem.dtype == DType::kInt8 && config.tile_columns == 64 && problem.output_channels <= 128;
  return {may_repeat ? order : 4, config.step_weight_bytes()};
}

ConvProblem problem_of(const Context& context, const SparseMap& map, const ConstTensorView& input,
                       const ConstTensorView& output) {
  return {map.shape.output_rows,
          static_cast<int>(map.shape.taps),
          static_cast<int>(input.shape[1]),
          static_cast<int>(output.shape[1]),
          input.dtype,
          context.allow_tf32 && input.dtype == DType::kFloat32,
          context.portable,
          map.is_identity};
}

}  // namespace

ConvProblem ConvProblem::of(const Context& context, const ConvTask& task) {
  ConstTensorView operand = task.features;
  operand.dtype = task.operand_type();
  return problem_of(context, task.map, operand, task.output);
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
  for_each_candidate(problem, device, [&](const GemmConfig& each) { candidates.push_back(each); });
  return candidates;
}

GemmConfig choose_config(const ConvProblem& problem, const DeviceFacts& device) {
  GemmConfig best{};
  std::pair<int, double> lowest{INT_MAX, 0};
  for_each_candidate(problem, device, [&](const GemmConfig& config) {
    if (const auto own = rank(config, problem, device); own < lowest) best = config, lowest = own;
  });
  return best;
}

}  // namespace hotlayers::sparse
