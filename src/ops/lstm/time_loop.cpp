#include "ops/lstm/time_loop.h"

#include <algorithm>
#include <functional>
#include <span>

namespace hotlayers::lstm_detail {
namespace {

bool holds_all_steps(const Problem& problem, Pass pass) {
  return pass == Pass::kForward && !problem.recomputes_gates;
}

/// Starts another window before each step at which the last one `is_full`.
template <class Test>
std::vector<Window> cut(const Problem& problem, const Test& is_full) {
  std::vector<Window> windows{{}};
  for (int step = 0, sequences = problem.batch; step < problem.steps; ++step) {
    if (is_full(windows.back())) windows.push_back({step, step, 0});
    while (sequences > 0 && problem.rows_of_sequence(sequences - 1) <= step) --sequences;
    ++windows.back().end;
    windows.back().rows += sequences;
  }
  return windows;
}

/// Layers that overlap keep in step. Other windows are there to save memory, so a packed batch's
/// have equal shares of its rows, most of which come early.
std::vector<Window> cut_windows(const Problem& problem, const Config& config) {
  if (config.window == 0 || config.window >= problem.steps || problem.directions > 1) {
    return {{0, problem.steps, problem.rows()}};
  }
  if (problem.is_packed && config.overlap == 1) return cut_by_rows(problem, config.window);
  return cut(problem, [&](const Window& last) { return last.end - last.first == config.window; });
}

}  // namespace

std::vector<Window> cut_by_rows(const Problem& problem, int steps) {
  const int64_t rows = ceil_div(problem.rows() * steps, int64_t{problem.steps});
  return cut(problem, [&](const Window& last) { return last.rows >= rows; });
}

TimeLoop::TimeLoop(Arena& arena, const Context& context, const Problem& whole, Pass pass,
                   const LoopChoice& choice)
    : pass_(pass),
      config_(choice.config),
      windows_(cut_windows(whole, config_)),
      products_(arena, context, whole, pass, config_.gathers),
      idle_memory_(arena) {
  if (config_.folds) {
    folded_.emplace(arena, products_, whole, pass, config_.overlap,
                    holds_all_steps(whole, pass) ? whole.rows() : most_window_rows());
  }
  const Problem problem = config_.folds ? whole.without_projection() : whole;
  const std::optional<Target>& target = choice.target;
  if (target && config_.scope != Scope::kStepwise) {
    ring_ = arena.take(persistent_.emplace(problem, pass, config_, *target).ring_bytes());
  } else {
    stepwise_.emplace(arena, context, problem, pass, config_, target);
  }
}

size_t TimeLoop::most_forward_bytes(const Context& context, const Problem& problem,
                                    const std::optional<Target>& target,
                                    const std::optional<Config>& forced) {
  const Config stepwise{.gathers = may_gather(problem)};
  Arena persistent;
  const RowProducts products(persistent, context, problem, Pass::kForward, stepwise.gathers);
  if (target) {
    persistent.take(most_ring_bytes(problem, target->device));
    if (may_fold(problem)) {
      persistent.take_span(measure<FoldedProjection>(products, problem, Pass::kForward,
                                                     most_overlap(problem), problem.rows()));
    }
  }
  return std::max(persistent.bytes_needed(),
                  measure<TimeLoop>(context, problem, Pass::kForward,
                                    LoopChoice{forced.value_or(stepwise), target}));
}

void TimeLoop::run(const Context& context, const Wave& stack,
                   const std::function<void(Recurrence&)>& enter,
                   const std::function<void(const Recurrence&)>& leave) const {
  for (const Recurrence& layer : stack) {
    if (folded_) folded_->fold(context, layer);
  }
  // A layer that is left over needs windows only for its buffers' sake.
  const bool is_whole = stack.size == 1 && holds_all_steps(stack.layers[0], pass_);
  const Window whole{0, stack.layers[0].steps, stack.layers[0].rows()};
  const auto cuts = is_whole ? std::span(&whole, 1) : windows_;
  const auto windows = static_cast<int>(cuts.size());
  const bool descends = stack.layers[0].reverse_only != (pass_ == Pass::kBackward);
  for (int lead = 0; lead < windows + stack.size - 1; ++lead) {
    Wave wave;
    for (int i = std::max(lead - windows + 1, 0); i < std::min(lead + 1, stack.size); ++i) {
      const Window& window = cuts[descends ? windows - 1 - (lead - i) : lead - i];
      Recurrence part = stack.layers.at(i).window(window.first, window.end);
      enter(part);
      wave.add(part);
    }
    run_wave(context, wave);
    if (leave) std::ranges::for_each(wave, leave);
  }
}

void TimeLoop::run_wave(const Context& context, const Wave& wave) const {
  if (!folded_) return loop(context, wave);
  Wave plain;
  for (const Recurrence& layer : wave) plain.add(folded_->begin(context, layer));
  loop(context, plain);
  for (const Recurrence& layer : wave) folded_->finish(context, layer);
}

void TimeLoop::loop(const Context& context, const Wave& wave) const {
  if constexpr (kHasCuda) {
    if (persistent_) {
      const Plan& plan = *persistent_;
      if (plan.scope == Scope::kGrid) return recur_in_grid(context, wave, plan, ring_);
      if (plan.scope == Scope::kBlock) {
        return (plan.in_warps ? recur_in_warps : recur_in_blocks)(context, wave, plan);
      }
      return (plan.in_warps ? recur_in_cluster_warps : recur_in_clusters)(context, wave, plan);
    }
  }
  if (!stepwise_) return;
  for (const Recurrence& layer : wave) stepwise_->run(context, layer);
}

}  // namespace hotlayers::lstm_detail
