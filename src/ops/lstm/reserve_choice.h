#pragma once

#include <hotlayers/context.h>

#include "ops/lstm/plan.h"

namespace hotlayers::lstm_detail {

/// Whether training would peak higher than on cuDNN with the gates in the reserve, and lower than
/// that without them.
bool recomputing_pays(const Context& context, const Problem& problem, const Target& target);

}  // namespace hotlayers::lstm_detail
