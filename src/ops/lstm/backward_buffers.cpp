#include "ops/lstm/backward_buffers.h"

#include <algorithm>
#include <span>
#include <utility>

#include "ops/lstm/memory_budget.h"
#include "ops/lstm/previous_outputs.h"

namespace hotlayers::lstm_detail {
namespace {

/// Whether each layer is done with its loop before it finds any other gradient.
bool runs_alone(const TimeLoop& loop) {
  return loop.config().overlap == 1 && loop.windows().size() == 1;
}

/// The loop of a lone layer reads the caller's gradient.
bool holds_output_grads(const Problem& problem) {
  return problem.layers > 1 || problem.skips_padding;
}

std::vector<Window> cut_chunks(const Problem& problem, const Config& config) {
  if (problem.directions == 1 || config.window == 0 || problem.rows() == 0) return {};
  return cut_by_rows(problem, config.window);
}

bool lacks_room_for_weights(const Problem& problem) {
  return static_cast<int64_t>(measure<InputWeights>(problem)) + WeightGrads::whole_bytes(problem) >
         spare_bytes(problem);
}

}  // namespace

BackwardBuffers::BackwardBuffers(Arena& arena, const Context& context, const Problem& problem,
                                 const LoopChoice& choice, bool has_weight_grads)
    : lengths(take_lengths(arena, problem)),
      initial_hidden(arena, problem, problem.outputs, problem.dtype),
      hidden_grad(arena, problem, problem.outputs),
      cell_grad(arena, problem, problem.is_gru ? 0 : problem.units),
      loop(arena, context, problem, Pass::kBackward, choice),
      chunks(cut_chunks(problem, choice.config)),
      is_lean(runs_alone(loop) && chunks.empty() && lacks_room_for_weights(problem)),
      defers_input_weights(is_lean && !problem.recomputes_gates),
      weight_grads(problem),
      widest(operands_width(problem)),
      windows_share_operands(problem.recomputes_gates ||
                             (!holds_output_grads(problem) && !runs_alone(loop))),
      grads_width(windows_share_operands ? problem.padded_inputs(1) : widest) {
  // If a layer runs alone, its weights' gradients take the loop's memory. If it is lean, its input
  // weights then take that in turn. So nothing that outlives a loop may be taken before them.
  std::vector<LoopWeights> weights;
  while (std::ssize(weights) < loop.config().overlap) {
    weights.emplace_back(arena, problem, Pass::kBackward);
  }
  Arena after_loop = runs_alone(loop) ? loop.idle_memory() : arena;
  const std::span<const Window> parts = chunks.empty() ? loop.windows() : chunks;
  const int64_t part_rows = std::ranges::max(parts, {}, &Window::rows).rows;
  if (!holds_output_grads(problem) && !problem.recomputes_gates)
    operands = take(after_loop, part_rows * widest, problem.dtype);
  Arena for_grads = after_loop;
  if (has_weight_grads && problem.rows() > 0) {
    weight_grads =
        WeightGrads(for_grads, context, problem, loop, parts, is_lean ? spare_bytes(problem) : 0);
  }
  arena.cover(for_grads);

  const int64_t rows = problem.directions * loop.most_window_rows();
  const int64_t projected_rows = problem.projects ? rows : 0;
  for (const LoopWeights& own : weights) {
    Arena for_input = defers_input_weights ? after_loop : arena;
    const InputWeights input_weights = defers_input_weights
                                           ? InputWeights(for_input, problem, spare_bytes(problem))
                                           : InputWeights(for_input, problem);
    arena.cover(for_input);
    slots.push_back({own, input_weights, take(arena, rows * problem.padded_gates(), problem.dtype),
                     take(arena, projected_rows * problem.padded_units(), problem.dtype),
                     take(arena, projected_rows * problem.padded_outputs(), problem.dtype)});
  }

  if (holds_output_grads(problem))
    operands = output_grads = take(arena, problem.rows() * grads_width, problem.dtype);
  if (problem.recomputes_gates) {
    operands = take(arena, part_rows * widest, problem.dtype);
    recurrent_sums = RecurrentSums(arena, problem, part_rows);
  }
  if (problem.skips_padding) {
    outputs = take(arena, problem.rows() * problem.padded_inputs(1), problem.dtype);
  }
}

LoopChoice choose_backward_loop(const Context& context, const Problem& problem,
                                const std::optional<Target>& target,
                                const std::optional<Config>& forced) {
  return choose_loop(problem, Pass::kBackward, target, forced, [&](const Config& config) {
    const size_t bytes =
        measure<BackwardBuffers>(context, problem, LoopChoice{config, target}, true);
    return std::cmp_less_equal(bytes, backward_budget(problem));
  });
}

}  // namespace hotlayers::lstm_detail
