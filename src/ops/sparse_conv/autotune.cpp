#include "ops/sparse_conv/autotune.h"

#include <bit>
#include <cstdlib>
#include <iostream>
#include <utility>
#include <vector>

#include "core/tuning_cache.h"
#include "gpu/runtime.h"
#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/tuning.h"

namespace hotlayers::sparse {

gpu::GemmConfig autotuned_config(const Context& context, const ConvTask& task) {
  static TuningCache<std::pair<int, ConvProblem>, gpu::GemmConfig> cache;
  const ConvProblem problem = ConvProblem::of(context, task);
  std::pair key(context.device.index, problem);
  key.second.rows = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(problem.rows)));
  if (const auto winner = cache.find(key)) return *winner;

  const gpu::DeviceGuard guard(context);
  const DeviceFacts& device = device_facts(context.device.index);
  const gpu::GemmConfig by_rule = choose_config(problem, device);
  if (gpu::is_capturing(context)) return by_rule;

  const bool logs = std::getenv("HOTLAYERS_LOG_TUNING") != nullptr;
  std::vector<std::pair<float, gpu::GemmConfig>> times;
  for (const gpu::GemmConfig& config : candidate_configs(problem, device)) {
    const float time = gpu::time_microseconds(context, [&] { conv_cuda(context, task, config); });
    times.emplace_back(time, config);
    if (logs) {
      std::clog << concat("hotlayers: sparse_conv of ", problem, ": ", config, ": ", time, " us",
                          config == by_rule ? " (the rules' choice)\n" : "\n");
    }
  }
  return cache.insert(key, std::ranges::min(times).second);
}

}  // namespace hotlayers::sparse
