#include "ops/lstm/forward_loop.h"

#include <algorithm>

#include "ops/lstm/memory_budget.h"

namespace hotlayers::lstm_detail {

ForwardLoop::ForwardLoop(Arena& arena, const Context& context, const Problem& problem,
                         const LoopChoice& choice)
    : loop(arena, context, problem, Pass::kForward, choice) {
  while (std::ssize(slots) < choice.config.overlap) slots.emplace_back(arena, problem);
  if (!problem.recomputes_gates) return;
  const int64_t rows = loop.most_window_rows();
  for (int slot = 0; slot < choice.config.overlap; ++slot) {
    gates.at(slot) = take(arena, rows * problem.directions * problem.padded_gates(), problem.dtype);
  }
  operands = take(arena, rows * problem.widest_inputs(), problem.dtype);
}

ForwardRoom::ForwardRoom(const Context& context, const Problem& problem,
                         const std::optional<Target>& target, const std::optional<Config>& forced,
                         bool is_training)
    : target_(target), forced_(forced) {
  if (problem.recomputes_gates) {
    const LoopChoice choice = fastest_within(context, problem, forward_budget(problem));
    forced_ = choice.config;
    bytes_ = measure<ForwardLoop>(context, problem, choice);
    return;
  }
  bytes_ = TimeLoop::most_forward_bytes(context, problem, target, forced) +
           most_overlap(problem) * measure<ForwardLoop::Slot>(problem);
  // The rules keep a config that gathers, whatever its memory.
  if (!is_training || forced || may_gather(problem)) return;
  const auto budget = static_cast<size_t>(forward_budget(problem));
  if (bytes_ <= budget) return;
  bytes_ = std::max(budget, measure<ForwardLoop>(context, problem, LoopChoice{{}, target}));
  holds_any_ = false;
}

LoopChoice ForwardRoom::choose_loop(const Context& context, const Problem& problem) const {
  return holds_any_ ? lstm_detail::choose_loop(problem, Pass::kForward, target_, forced_)
                    : fastest_within(context, problem, bytes_);
}

LoopChoice ForwardRoom::fastest_within(const Context& context, const Problem& problem,
                                       size_t bytes) const {
  const auto fits = [&](const Config& config) {
    return measure<ForwardLoop>(context, problem, LoopChoice{config, target_}) <= bytes;
  };
  return lstm_detail::choose_loop(problem, Pass::kForward, target_, forced_, fits);
}

}  // namespace hotlayers::lstm_detail
