#include "ops/lstm/reserve_choice.h"

#include <algorithm>

#include "ops/lstm/backward_buffers.h"
#include "ops/lstm/forward_loop.h"
#include "ops/lstm/memory_budget.h"

namespace hotlayers::lstm_detail {
namespace {

/// The bytes by which the larger pass may exceed cuDNN's peak.
int64_t excess_of(const Context& context, const Problem& problem, const LoopChoice& backward) {
  const size_t forward_bytes = ForwardRoom(context, problem, backward.target, {}, true).bytes();
  const size_t backward_bytes = measure<BackwardBuffers>(context, problem, backward, true);
  return std::max(
      static_cast<int64_t>(forward_bytes) - room_below_cudnn(problem, Pass::kForward),
      static_cast<int64_t>(backward_bytes) - room_below_cudnn(problem, Pass::kBackward));
}

}  // namespace

bool must_recompute_gates(const Context& context, const Problem& problem, const Target& target) {
  // Gathering outranks memory, here as in the choice of a config.
  if (has_room_for_all_rows(problem) || may_gather(problem)) return false;
  // The rules take steps in cuBLAS if nothing else fits, so most calls need not weigh the plans.
  const bool is_bounded = backward_budget(problem) == room_below_cudnn(problem, Pass::kBackward);
  if (is_bounded && excess_of(context, problem, {{}, target}) <= 0) return false;

  const auto excess = [&](const Problem& each) {
    return excess_of(context, each, choose_backward_loop(context, each, target));
  };
  const int64_t kept = excess(problem);
  return kept > 0 && excess(problem.with_recomputed_gates()) < kept;
}

}  // namespace hotlayers::lstm_detail
