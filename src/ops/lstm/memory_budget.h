#pragma once

#include "ops/lstm/problem.h"

// Training peaks in the backward pass, and should peak no higher than torch's on cuDNN.

namespace hotlayers::lstm_detail {

/// The largest backward workspace that is known to stay within torch's peak.
int64_t backward_budget(const Problem& problem);

/// What is left of that for weights and scratch memory, where our rows leave least.
int64_t spare_bytes(const Problem& problem);

}  // namespace hotlayers::lstm_detail
