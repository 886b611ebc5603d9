#pragma once

#include "ops/lstm/recurrence.h"

// Training should peak no higher than torch's on cuDNN.

namespace hotlayers::lstm_detail {

/// The most that a pass's loop and buffers are known to have below torch's peak. It is negative if
/// the reserve alone is too large.
int64_t room_below_cudnn(const Problem& problem, Pass pass);

/// Whether a backward pass has room for all its rows at once, however many they are.
bool has_room_for_all_rows(const Problem& problem);

/// The room of a backward pass, or what it needs with small windows if that is more.
int64_t backward_budget(const Problem& problem);

/// What is left of that beside our rows, for weights and scratch memory.
int64_t spare_bytes(const Problem& problem);

/// What a forward pass may take for its weights and its loop. If the reserve has the gates,
/// that never shrinks as the steps or the sequences grow.
int64_t forward_budget(const Problem& problem);

}  // namespace hotlayers::lstm_detail
