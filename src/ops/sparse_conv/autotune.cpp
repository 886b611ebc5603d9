#include "ops/sparse_conv/autotune.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <iostream>
#include <utility>
#include <vector>

#include "core/tuning_cache.h"
#include "gpu/costs.h"
#include "gpu/runtime.h"
#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/tuning.h"

namespace hotlayers::sparse {
namespace {

gpu::GemmConfig config_of(const gpu::GemmConfig& config) { return config; }
WeightGradConfig config_of(const WeightGradPlan& plan) { return plan.config; }

template <class Choice, class Run>
Choice fastest(const Context& context, const ConvProblem& problem, const Choice& by_rule,
               const std::vector<Choice>& candidates, const Run& run) {
  static TuningCache<std::pair<int, ConvProblem>, Choice> cache;
  std::pair key(context.device.index, problem);
  key.second.rows = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(problem.rows)));
  if (const auto winner = cache.find(key)) return *winner;

  const gpu::DeviceGuard guard(context);
  if (gpu::is_capturing(context)) return by_rule;
  const bool logs = std::getenv("HOTLAYERS_LOG_TUNING") != nullptr;
  std::vector<std::pair<float, Choice>> times;
  for (const Choice& each : candidates) {
    const float time = gpu::time_microseconds(context, [&] { run(each); });
    times.emplace_back(time, each);
    if (logs) {
      std::clog << concat("hotlayers: sparse_conv of ", problem, ": ", config_of(each), " [",
                          gpu::index_of(config_of(each)), "]: ", time, " us",
                          each == by_rule ? " (the rules' choice)\n" : "\n");
    }
  }
  return cache.insert(key, std::ranges::min(times).second);
}

}  // namespace

gpu::GemmConfig autotuned_config(const Context& context, const ConvTask& task) {
  const ConvProblem problem = ConvProblem::of(context, task);
  const DeviceFacts& device = device_facts(context.device.index);
  const gpu::GemmConfig by_rule = choose_config(problem, device);
  // A trial must leave no trace: not in running averages, nor in an output that it adds to.
  if (task.residual && task.residual->data == task.output.data) return by_rule;
  ConvTask trial = task;
  trial.coefficients.reset();
  return fastest(context, problem, by_rule, candidate_configs(problem, device),
                 [&](const gpu::GemmConfig& config) { conv_cuda(context, trial, config); });
}

WeightGradPlan autotuned_plan(const Context& context, const WeightGradTask& task) {
  const ConvProblem problem = ConvProblem::of(context, task);
  const DeviceFacts& device = device_facts(context.device.index);
  const WeightGradPlan by_rule = plan_weight_grad(problem, device);
  std::vector<WeightGradPlan> plans = candidate_plans(problem, device);
  // Small tiles on a wide layer cannot win, and would take most of the time.
  const int width = std::min({problem.input_channels, problem.output_channels, 192});
  std::erase_if(plans,
                [&](const auto& plan) { return 3 * plan.config.tile < width && plan != by_rule; });
  const WeightGradPlan winner =
      fastest(context, problem, by_rule, plans,
              [&](const WeightGradPlan& plan) { weight_grad_cuda(context, task, plan); });
  // The workspace was sized for the blocks of this problem, which may have fewer rows.
  const auto own = std::ranges::find(plans, winner.config, &WeightGradPlan::config);
  return own == plans.end() ? by_rule : *own;
}

}  // namespace hotlayers::sparse
