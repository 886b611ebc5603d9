#pragma once

#include <functional>
#include <vector>

#include "ops/lstm/plan.h"
#include "ops/lstm/stepwise_tuning.h"

namespace hotlayers::lstm_detail {

/// Whether the rules may fold the projection, for any number of steps and sequences.
bool may_fold(const Problem& problem);

/// Whether the rules may gather the real rows, of this problem or of one with fewer of them.
bool may_gather(const Problem& problem);

/// The plans whose cells are in warps, and for each scope, size of block, number of tiles and
/// overlap that can run the problem, the fewest columns that do not add a wave of teams.
std::vector<Plan> candidate_plans(const Problem& problem, Pass pass, const Target& target);

/// Whether a config's memory is within a budget.
using Fits = std::function<bool(const Config&)>;

/// The shipped rules: the plan or the stepper with the least estimated time. One that `fits` is
/// preferred, unless it is much slower than a step in cuBLAS.
Config choose_config(const Problem& problem, Pass pass, const Target& target,
                     const Fits& fits = nullptr);

}  // namespace hotlayers::lstm_detail
