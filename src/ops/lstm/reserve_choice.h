#pragma once

#include <hotlayers/context.h>

#include "ops/lstm/plan.h"

namespace hotlayers::lstm_detail {

/// Whether training may peak higher than on cuDNN, if the reserve has the gates, and
/// peaks lower without them.
bool must_recompute_gates(const Context& context, const Problem& problem, const Target& target);

}  // namespace hotlayers::lstm_detail
