#pragma once

#include <vector>

#include "ops/lstm/plan.h"

namespace hotlayers::lstm_detail {

/// Each stepper that can run the problem, in each of its shapes. cuBLAS comes first.
std::vector<Config> candidate_steppers(const Problem& problem, Pass pass, const Target& target);

/// The nanoseconds for each layer.
double estimate_stepwise(const Problem& problem, Pass pass, const Config& config,
                         const Target& target);

}  // namespace hotlayers::lstm_detail
