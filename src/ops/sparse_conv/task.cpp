#include "ops/sparse_conv/task.h"

#include <algorithm>

#include "core/gather_table.h"
#include "ops/sparse_conv/autotune.h"
#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/tuning.h"

namespace hotlayers::sparse {

void check_layer(const Check& check, const SparseMap& map, const ConstTensorView& features,
                 const ConstTensorView& weight, int64_t groups) {
  constexpr int64_t kMaxChannels = 1 << 19;
  check_map(check, map);
  check.floats("features", features, {map.shape.input_rows, Check::kAny});
  check.floats("weight", weight, {map.shape.taps, Check::kAny, Check::kAny});
  const int64_t inputs = features.shape[1];
  const int64_t outputs = weight.shape[2];
  check.that(inputs <= kMaxChannels && outputs <= kMaxChannels, "the layer has ", inputs, " and ",
             outputs, " channels, expected at most ", kMaxChannels);
  check.that(groups >= 1 && groups <= kMaxChannels && outputs % groups == 0, "groups is ", groups,
             ", expected a divisor of the ", outputs, " output channels");
  check.that(weight.shape[1] * groups == inputs, "features has ", inputs,
             " channels, expected the weight's ", weight.shape[1] * groups);
}

size_t conv_workspace(const Context& context, const ConvTask& task) {
  size_t bytes = 0;
  if constexpr (kHasCuda) {
    if (!context.device.is_cuda()) return bytes;
    const auto problem = ConvProblem::of(context, task);
    const DeviceFacts& device = device_facts(context.device.index);
    if (!context.autotune) return conv_cuda_workspace(task, choose_config(problem, device));
    for (const gpu::GemmConfig& config : candidate_configs(problem, device)) {
      bytes = std::max(bytes, conv_cuda_workspace(task, config));
    }
  }
  return bytes;
}

void run_conv(const Context& context, const ConvTask& task) {
  if (task.output.shape[1] == 0) return;
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return conv_cuda(context, task,
                       context.autotune ? autotuned_config(context, task)
                                        : choose_config(ConvProblem::of(context, task),
                                                        device_facts(context.device.index)));
    }
  }
  conv_cpu(task);
}

}  // namespace hotlayers::sparse
