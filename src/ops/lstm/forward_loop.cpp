#include "ops/lstm/forward_loop.h"

#include <algorithm>

#include "ops/lstm/memory_budget.h"

namespace hotlayers::lstm_detail {

ForwardLoop::ForwardLoop(Arena& arena, const Context& context, const Problem& problem,
                         const LoopChoice& choice)
    : loop(arena, context, problem, Pass::kForward, choice) {
  while (std::ssize(slots) < choice.config.overlap) slots.emplace_back(arena, problem);
}

ForwardRoom::ForwardRoom(const Context& context, const Problem& problem,
                         const std::optional<Target>& target, const std::optional<Config>& forced,
                         bool is_training)
    : target_(target),
      forced_(forced),
      bytes_(TimeLoop::most_forward_bytes(context, problem, target, forced) +
             most_overlap(problem) * measure<ForwardLoop::Slot>(problem)) {
  // The rules keep a config that gathers, whatever its memory.
  if (!is_training || forced || may_gather(problem)) return;
  const auto budget = static_cast<size_t>(forward_budget(problem));
  if (bytes_ <= budget) return;
  bytes_ = std::max(budget, measure<ForwardLoop>(context, problem, LoopChoice{{}, target}));
  holds_any_ = false;
}

LoopChoice ForwardRoom::choose_loop(const Context& context, const Problem& problem) const {
  if (holds_any_) return lstm_detail::choose_loop(problem, Pass::kForward, target_, forced_);
  return lstm_detail::choose_loop(problem, Pass::kForward, target_, {}, [&](const Config& config) {
    return measure<ForwardLoop>(context, problem, LoopChoice{config, target_}) <= bytes_;
  });
}

}  // namespace hotlayers::lstm_detail
