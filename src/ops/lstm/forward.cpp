#include <hotlayers/lstm.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/gemm.h"
#include "gpu/runtime.h"
#include "ops/lstm/dropout.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/single_step.h"
#include "ops/lstm/time_loop.h"

namespace hotlayers {
namespace lstm_detail {
namespace {

const char* name_of(CellKind cell) { return cell == CellKind::kGru ? "gru" : "lstm"; }

Problem check_arguments(const Check& check, const LstmArgs& args, CellKind cell) {
  const Problem problem = Problem::of(check, args.inputs, cell);
  check.tensor("output", args.output, problem.output_shape(), {problem.dtype});
  check.writable("output", args.output);
  check_state(check, "final_hidden", problem, args.final_hidden, problem.outputs);
  check_state(check, "final_cell", problem, args.final_cell, problem.units);
  if (args.final_hidden) check.writable("final_hidden", *args.final_hidden);
  if (args.final_cell) check.writable("final_cell", *args.final_cell);
  if (args.reserve) {
    check_reserve(check, problem, *args.reserve);
    check.disjoint("reserve", *args.reserve, "input", args.inputs.input);
    check.disjoint("reserve", *args.reserve, "output", args.output);
  }
  return problem;
}

class Forward {
 public:
  Forward(Arena& arena, const Context& context, const LstmArgs& args, const Problem& problem,
          const std::optional<Config>& forced)
      : context_(context),
        args_(args),
        problem_(problem),
        forced_(forced),
        lengths_(take_lengths(arena, problem)),
        hidden_(arena, problem, problem.outputs),
        cell_(arena, problem, problem.units),
        loop_memory_(arena.take_span(TimeLoop::most_forward_bytes(context, problem, forced))),
        gemm_workspace_(take_gemm_workspace(arena, context, 0, 0)) {
    while (std::ssize(weights_) < most_overlap(problem)) {
      weights_.emplace_back(arena, problem, Pass::kForward);
    }
    const bool keeps_inner = problem.layers > 1 && (!args.reserve || args.inputs.dropout > 0);
    const int width =
        std::max(suits_gemm(problem, args.inputs.input) ? 0 : problem.padded_inputs(0),
                 keeps_inner ? problem.padded_inputs(1) : 0);
    inputs_ = take(arena, problem.rows() * width, problem.dtype);
    const int gates = args.reserve ? 0 : problem.directions * problem.padded_gates();
    gates_ = take(arena, problem.rows() * gates, problem.dtype);
  }

  void run(std::span<const Weights> weights) const {
    Arena arena(loop_memory_);
    const TimeLoop loop(arena, context_, problem_, Pass::kForward, forced_);
    const LstmInputs& inputs = args_.inputs;
    const Lengths lengths = pack_lengths(context_, problem_, inputs.lengths, lengths_);
    Transfers in(Transfers::Way::kIn);
    in.add(hidden_.transfer(inputs.initial_hidden));
    in.add(cell_.transfer(problem_.is_gru ? inputs.initial_hidden : inputs.initial_cell));
    if (!suits_gemm(problem_, inputs.input)) {
      in.add(input_transfer(inputs.input, inputs_, lengths.of_sequences));
    }

    for (int first = 0; first < problem_.layers; first += loop.config().overlap) {
      const int count = std::min(loop.config().overlap, problem_.layers - first);
      for (int i = 0; i < count; ++i) {
        weights_.at(i).pack(in, problem_, Pass::kForward, first + i, weights);
        for_each(context_, problem_.dtype, std::exchange(in, Transfers(Transfers::Way::kIn)));
      }
      if (problem_.rows() > 0) run_layers(loop, first, count, lengths);
    }

    Transfers out(Transfers::Way::kOut);
    if (args_.final_hidden) out.add(hidden_.transfer(args_.final_hidden));
    if (args_.final_cell) out.add(cell_.transfer(args_.final_cell));
    for_each(context_, problem_.dtype, out);
  }

 private:
  Reserved kept(int index) const {
    return args_.reserve ? Reserved::of(problem_, *args_.reserve, index)
                         : Reserved{gates_, nullptr, inputs_};
  }

  /// Takes `count` layers through time, each a window behind the one below it.
  void run_layers(const TimeLoop& loop, int first, int count, const Lengths& lengths) const {
    const int steps = problem_.steps;
    const int window = count > 1 ? loop.config().window : steps;
    const int windows = ceil_div(steps, window);
    multiply_input(first, weights_[0], 0, steps);
    for (int lead = 0; lead < windows + count - 1; ++lead) {
      Wave wave;
      for (int i = std::max(lead - windows + 1, 0); i < std::min(lead + 1, count); ++i) {
        const int begin = (lead - i) * window;
        const int end = begin + std::min(window, steps - begin);
        if (i > 0) multiply_input(first + i, weights_[i], begin, end);
        wave.layers.at(wave.size++) =
            recurrence_of(first + i, weights_[i], lengths).window(begin, end);
      }
      loop.run(context_, wave);
    }
  }

  /// Gives a layer's gates their input's share, from step `begin` to before `end`.
  void multiply_input(int index, const PackedWeights& weights, int begin, int end) const {
    const DType dtype = problem_.dtype;
    const int64_t skipped = problem_.rows_before(begin);
    const int64_t rows = problem_.rows_before(end) - skipped;
    const int width = problem_.padded_inputs(index);
    const int gates = problem_.directions * problem_.padded_gates();
    const void* input = index == 0 ? first_input() : kept(index - 1).outputs;
    if (index > 0 && args_.inputs.dropout > 0) {
      const Dropout whole(problem_, args_.inputs, index - 1, kept(index - 1).outputs, inputs_);
      for_each(context_, dtype, whole.part(skipped * width, (skipped + rows) * width, dtype));
      input = inputs_;
    }
    plan_gemm(context_, {.dtype = dtype,
                         .a = {advance(input, skipped * width, dtype), rows, width},
                         .b = GemmOperand{weights.input, gates, width}.transposed(),
                         .c = {advance(kept(index).gates, skipped * gates, dtype), rows, gates},
                         .workspace = gemm_workspace_})();
  }

  const void* first_input() const {
    return suits_gemm(problem_, args_.inputs.input) ? args_.inputs.input.data : inputs_;
  }

  Recurrence recurrence_of(int index, const PackedWeights& weights, const Lengths& lengths) const {
    const Reserved own = kept(index);
    Recurrence layer{problem_,       lengths,   weights.recurrent, weights.projection,
                     weights.biases, own.gates, own.cells};
    layer.sequences = index == problem_.layers - 1 ? Sequences::of(problem_, args_.output)
                                                   : Sequences::padded(problem_, own.outputs);
    layer.hidden_states = hidden_.of_layer(index);
    layer.cell_states = cell_.of_layer(index);
    return layer;
  }

  const Context& context_;
  const LstmArgs& args_;
  Problem problem_;
  std::optional<Config> forced_;
  int32_t* lengths_;
  PackedStates hidden_, cell_;
  /// For each layer in flight.
  std::vector<PackedWeights> weights_;
  std::span<std::byte> loop_memory_, gemm_workspace_;
  /// Each layer's input and gates in turn: a row is spent before the next layer's is written.
  void* inputs_;
  void* gates_;
};

}  // namespace

size_t workspace(const Context& context, const LstmArgs& args, CellKind cell,
                 const std::optional<Config>& forced) {
  const Check check(name_of(cell), context, Check::Purpose::kQuery);
  const Problem problem = check_arguments(check, args, cell);
  // Which path runs depends on addresses, which a query does not know.
  return std::max(measure<Forward>(context, args, problem, forced),
                  single_step_workspace(context, problem));
}

void run(const Context& context, const LstmArgs& args, CellKind cell,
         const std::optional<Config>& forced) {
  const Check check(name_of(cell), context);
  const Problem problem = check_arguments(check, args, cell);
  const std::vector<Weights> weights =
      check_weights(check, "weights", problem, args.inputs.weights);
  const bool is_single = !forced && is_single_step(context, problem, args, weights);
  check.workspace(context, is_single ? single_step_workspace(context, problem)
                                     : measure<Forward>(context, args, problem, forced));
  gpu::in_scope(context, name_of(cell), [&] {
    if (is_single) return run_single_step(context, problem, args, weights);
    Arena arena(context.workspace);
    Forward(arena, context, args, problem, forced).run(weights);
  });
}

}  // namespace lstm_detail

void lstm(const Context& context, const LstmArgs& args) {
  lstm_detail::run(context, args, lstm_detail::CellKind::kLstm);
}

size_t lstm_workspace(const Context& context, const LstmArgs& args) {
  return lstm_detail::workspace(context, args, lstm_detail::CellKind::kLstm);
}

}  // namespace hotlayers
