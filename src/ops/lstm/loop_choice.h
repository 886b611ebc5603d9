#pragma once

#include <hotlayers/context.h>

#include <optional>

#include "ops/lstm/tuning.h"

namespace hotlayers::lstm_detail {

/// How a call's loops will run, and on what.
struct LoopChoice {
  Config config;
  /// The CPU has none.
  std::optional<Target> target;
};

std::optional<Target> target_of(const Context& context);

/// Without a `forced` config, the shipped rules choose. Their answer is cached, so any `fits` must
/// depend on the other arguments alone.
LoopChoice choose_loop(const Problem& problem, Pass pass, const std::optional<Target>& target,
                       const std::optional<Config>& forced, const Fits& fits = nullptr);

}  // namespace hotlayers::lstm_detail
