#include <hotlayers/lstm.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "gpu/runtime.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/forward_loop.h"
#include "ops/lstm/layer_input.h"
#include "ops/lstm/memory_budget.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/reserve_choice.h"
#include "ops/lstm/single_step.h"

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
  if (!args.reserve) return problem;
  const Problem with_reserve = check_reserve(check, problem, args.inputs, *args.reserve);
  check.disjoint("reserve", *args.reserve, "input", args.inputs.input);
  check.disjoint("reserve", *args.reserve, "output", args.output);
  return with_reserve;
}

/// That path holds the wide sums of all its sequences, which for thousands of them is too much.
bool trains_by_a_single_step(const Context& context, const Problem& problem) {
  return problem.steps == 1 && std::cmp_less_equal(single_step_workspace(context, problem),
                                                   room_below_cudnn(problem, Pass::kForward));
}

class Forward {
 public:
  Forward(Arena& arena, const Context& context, const LstmArgs& args, const Problem& problem,
          const std::optional<Config>& forced)
      : context_(context),
        args_(args),
        problem_(problem),
        room_(context, problem, target_of(context), forced, args.reserve.has_value()),
        lengths_(take_lengths(arena, problem)),
        hidden_(arena, problem, problem.outputs),
        cell_(arena, problem, problem.units),
        loop_memory_(arena.take_span(room_.bytes())) {
    const bool keeps_inner = problem.layers > 1 && !problem.recomputes_gates &&
                             (!args.reserve || args.inputs.dropout > 0);
    const int width = std::max(copies_input() ? problem.padded_inputs(0) : 0,
                               keeps_inner || problem.skips_padding ? problem.padded_inputs(1) : 0);
    inputs_ = take(arena, problem.rows() * width, problem.dtype);
    const int gates = args.reserve ? 0 : problem.directions * problem.padded_gates();
    gates_ = take(arena, problem.rows() * gates, problem.dtype);
  }

  void run(std::span<const Weights> weights) const {
    Arena arena(loop_memory_);
    const ForwardLoop forward(arena, context_, problem_, room_.choose_loop(context_, problem_));
    const TimeLoop& loop = forward.loop;
    const LstmInputs& inputs = args_.inputs;
    const RowProducts& products = loop.products();
    const Lengths lengths =
        pack_lengths(context_, problem_, inputs.lengths, lengths_, products.gathers());
    products.list_real_rows(context_, lengths);
    Transfers in(Transfers::Way::kIn);
    in.add(hidden_.transfer(inputs.initial_hidden, lengths));
    in.add(cell_.transfer(problem_.is_gru ? inputs.initial_hidden : inputs.initial_cell, lengths));
    if (copies_input()) in.add(rows_transfer(inputs.input, inputs_, lengths));
    if (problem_.skips_padding && args_.reserve && args_.reserve->shape.size() == 3)
      in.add(zeros_for_spare_rows(*args_.reserve));

    for (int first = 0; first < problem_.layers; first += loop.config().overlap) {
      Wave stack;
      for (int slot = 0; slot < std::min(loop.config().overlap, problem_.layers - first); ++slot) {
        const ForwardLoop::Slot& own = forward.slots.at(slot);
        own.input_weights.pack(in, problem_, first + slot, weights);
        own.weights.pack(in, problem_, Pass::kForward, first + slot, weights);
        for_each(context_, problem_.dtype, std::exchange(in, Transfers(Transfers::Way::kIn)));
        stack.add(recurrence_of(forward, first + slot, slot, lengths));
      }
      if (problem_.rows() == 0) continue;
      // The first layer's input is all there, but its gates may have room for one window alone.
      const bool by_windows = problem_.recomputes_gates;
      if (!by_windows) multiply_input(forward, first, stack.layers[0]);
      loop.run(context_, stack, [&](const Recurrence& window) {
        if (window.slot > 0 || by_windows) multiply_input(forward, first + window.slot, window);
      });
    }

    Transfers out(Transfers::Way::kOut);
    if (problem_.skips_padding)
      out.add(rows_transfer(args_.output, inputs_, lengths, problem_.directions));
    if (args_.final_hidden) out.add(hidden_.transfer(args_.final_hidden, lengths));
    if (args_.final_cell) out.add(cell_.transfer(args_.final_cell, lengths));
    for_each(context_, problem_.dtype, out);
  }

 private:
  Reserved kept(int index) const {
    return args_.reserve ? Reserved::of(problem_, *args_.reserve, index)
                         : Reserved{gates_, nullptr, inputs_};
  }

  /// A reserve with room for the padding is cleared there, so that all its bits are the same on
  /// every run.
  Transfer zeros_for_spare_rows(const TensorView& reserve) const {
    const auto width = static_cast<int>(reserve.shape[2]);
    const auto rows = static_cast<int>(reserve.shape[0] * reserve.shape[1] - problem_.rows());
    return {{advance(reserve.data, problem_.rows() * width, problem_.dtype)},
            {},
            Axis::plain(rows, 0),
            Axis::padded(width, 1)};
  }

  /// Gives the gates of a window of layer `index` their input's share.
  void multiply_input(const ForwardLoop& forward, int index, const Recurrence& window) const {
    const LayerInputs inputs{context_, args_.inputs, problem_, forward.loop.products()};
    const bool by_windows = problem_.recomputes_gates;
    const int64_t skipped = int64_t{window.lengths.skipped_rows} * problem_.padded_inputs(index);
    void* copy = by_windows ? forward.operands : advance(inputs_, skipped, problem_.dtype);
    void* below = index > 0 ? kept(index - 1).outputs : nullptr;
    void* rows =
        index == 0 && !by_windows ? first_input() : inputs.rows_of(index, window, below, copy);
    inputs.multiply(index, window, rows, forward.slots[window.slot].input_weights);
  }

  /// Whether all of the input is copied at the start. Gates that go by windows copy their own rows.
  bool copies_input() const {
    return !problem_.recomputes_gates && !suits_gemm(problem_, args_.inputs.input);
  }

  void* first_input() const {
    return copies_input() ? inputs_ : const_cast<void*>(args_.inputs.input.data);
  }

  Sequences outputs_of(int index) const {
    if (index < problem_.layers - 1) return Sequences::padded(problem_, kept(index).outputs);
    return problem_.skips_padding ? Sequences::padded(problem_, inputs_)
                                  : Sequences::of(problem_, args_.output);
  }

  Recurrence recurrence_of(const ForwardLoop& forward, int index, int slot,
                           const Lengths& lengths) const {
    const LoopWeights& weights = forward.slots[slot].weights;
    Reserved own = kept(index);
    if (problem_.recomputes_gates) own.gates = forward.gates.at(slot);
    Recurrence layer{problem_,       lengths,   weights.recurrent, weights.projection,
                     weights.biases, own.gates, own.cells,         outputs_of(index)};
    layer.hidden_states = hidden_.of_layer(index);
    layer.cell_states = cell_.of_layer(index);
    layer.slot = slot;
    return layer;
  }

  const Context& context_;
  const LstmArgs& args_;
  Problem problem_;
  ForwardRoom room_;
  int32_t* lengths_;
  PackedStates hidden_, cell_;
  std::span<std::byte> loop_memory_;
  /// Each layer's input and gates in turn: a row is spent before the next layer's is written.
  void* inputs_;
  void* gates_;
};

}  // namespace

size_t workspace(const Context& context, const LstmArgs& args, CellKind cell,
                 const std::optional<Config>& forced) {
  const Check check(name_of(cell), context, Check::Purpose::kQuery);
  const SortedBatch batch(check_arguments(check, args, cell), args.inputs, args.reserve);
  const Problem& problem = batch.problem();
  const size_t general = measure<Forward>(context, args, problem, forced);
  if (args.reserve && !trains_by_a_single_step(context, problem)) return general;
  // Which path runs depends on addresses, which a query does not know.
  return std::max(general, single_step_workspace(context, problem));
}

void run(const Context& context, const LstmArgs& args, CellKind cell,
         const std::optional<Config>& forced) {
  const Check check(name_of(cell), context);
  const SortedBatch batch(check_arguments(check, args, cell), args.inputs, args.reserve);
  Problem problem = batch.problem();
  // A workspace that was sized without the lengths has no room to gather the real rows.
  problem.has_device_lengths =
      problem.has_device_lengths &&
      context.workspace.size() >= measure<Forward>(context, args, problem, forced);
  const std::vector<Weights> weights =
      check_weights(check, "weights", problem, args.inputs.weights);
  // A workspace that was sized for training on more steps may have no room for a single one's path.
  const bool may_step =
      !args.reserve || (trains_by_a_single_step(context, problem) &&
                        context.workspace.size() >= single_step_workspace(context, problem));
  const auto step =
      may_step && !forced ? plan_single_step(context, problem, args, weights) : std::nullopt;
  check.workspace(context, step ? single_step_workspace(context, problem)
                                : measure<Forward>(context, args, problem, forced));
  gpu::in_scope(context, name_of(cell), [&] {
    if (step) return run_single_step(context, problem, args, weights, *step);
    Arena arena(context.workspace);
    Forward(arena, context, args, problem, forced).run(weights);
  });
}

int64_t reserve_width_for(const Context& context, const LstmInputs& inputs, CellKind cell) {
  const Check check(name_of(cell), context, Check::Purpose::kQuery);
  const SortedBatch batch(Problem::of(check, inputs, cell), inputs, std::nullopt);
  const Problem& problem = batch.problem();
  const std::optional<Target> target = target_of(context);
  const bool recomputes = target && must_recompute_gates(context, problem, *target);
  return (recomputes ? problem.with_recomputed_gates() : problem).reserve_width(problem.layers);
}

}  // namespace lstm_detail

int64_t lstm_reserve_width_for(const Context& context, const LstmInputs& inputs) {
  return lstm_detail::reserve_width_for(context, inputs, lstm_detail::CellKind::kLstm);
}

void lstm(const Context& context, const LstmArgs& args) {
  lstm_detail::run(context, args, lstm_detail::CellKind::kLstm);
}

size_t lstm_workspace(const Context& context, const LstmArgs& args) {
  return lstm_detail::workspace(context, args, lstm_detail::CellKind::kLstm);
}

}  // namespace hotlayers
