#include "ops/lstm/loop_choice.h"

#include <tuple>

#include "core/tuning_cache.h"

namespace hotlayers::lstm_detail {
namespace {

/// The rules weigh up to three hundred plans, and a call asks up to three times. A packed batch's
/// choice depends on all its lengths, which seldom come again.
Config cached_config(const Problem& problem, Pass pass, const Target& target, const Fits& fits) {
  if (problem.is_packed) return choose_config(problem, pass, target, fits);
  const std::tuple key(problem.steps, problem.batch, problem.inputs, problem.units, problem.outputs,
                       problem.layers, problem.directions, problem.dtype, problem.projects,
                       problem.is_gru, problem.has_bias, problem.has_initial_states,
                       problem.reverse_only, problem.has_device_lengths, problem.may_skip_padding,
                       problem.padding_rows, problem.recomputes_gates, pass, fits != nullptr,
                       target.allow_tf32, target.portable, target.device.multiprocessors,
                       target.device.resident_clusters, target.device.shared_bytes_per_block);
  static TuningCache<std::decay_t<decltype(key)>, Config> cache;
  const std::optional<Config> found = cache.find(key);
  return found ? *found : cache.insert(key, choose_config(problem, pass, target, fits));
}

}  // namespace

std::optional<Target> target_of([[maybe_unused]] const Context& context) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return Target{stream_facts(context), context.allow_tf32, context.portable};
    }
  }
  return std::nullopt;
}

LoopChoice choose_loop(const Problem& problem, Pass pass, const std::optional<Target>& target,
                       const std::optional<Config>& forced, const Fits& fits) {
  if (forced) return {*forced, target};
  return {target ? cached_config(problem, pass, *target, fits) : Config{}, target};
}

}  // namespace hotlayers::lstm_detail
