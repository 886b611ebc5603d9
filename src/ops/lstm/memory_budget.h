#pragma once

#include "ops/lstm/problem.h"

// Training should peak no higher than torch's on cuDNN.

namespace hotlayers::lstm_detail {

/// The largest backward workspace that is known to stay within torch's peak.
int64_t backward_budget(const Problem& problem);

/// What is left of that beside our rows, for weights and scratch memory.
int64_t spare_bytes(const Problem& problem);

/// What a forward pass may take for its weights and its loop. It never shrinks as the steps or the
/// sequences grow.
int64_t forward_budget(const Problem& problem);

}  // namespace hotlayers::lstm_detail
