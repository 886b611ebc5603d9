#include <hotlayers/lstm.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "gpu/runtime.h"
#include "ops/lstm/dropout.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/previous_outputs.h"
#include "ops/lstm/time_loop.h"
#include "ops/lstm/weight_grads.h"

namespace hotlayers {
namespace lstm_detail {
namespace {

const char* name_of(CellKind cell) {
  return cell == CellKind::kGru ? "gru_backward" : "lstm_backward";
}

Problem check_arguments(const Check& check, const LstmBackwardArgs& args, CellKind cell) {
  const Problem problem = Problem::of(check, args.inputs, cell);
  check.tensor("output", args.output, problem.output_shape(), {problem.dtype});
  check_reserve(check, problem, args.inputs, args.reserve);
  if (args.output_grad) {
    check.tensor("output_grad", *args.output_grad, problem.output_shape(), {problem.dtype});
  }
  check_state(check, "final_hidden_grad", problem, args.final_hidden_grad, problem.outputs);
  check_state(check, "final_cell_grad", problem, args.final_cell_grad, problem.units);
  check_state(check, "initial_hidden_grad", problem, args.initial_hidden_grad, problem.outputs);
  check_state(check, "initial_cell_grad", problem, args.initial_cell_grad, problem.units);
  if (args.initial_hidden_grad) check.writable("initial_hidden_grad", *args.initial_hidden_grad);
  if (args.initial_cell_grad) check.writable("initial_cell_grad", *args.initial_cell_grad);
  if (args.input_grad) {
    check.tensor("input_grad", *args.input_grad, problem.input_shape(), {problem.dtype});
    check.writable("input_grad", *args.input_grad);
  }
  return problem;
}

std::vector<Weights> check_weight_grads(const Check& check, const Problem& problem,
                                        std::span<const TensorView> views) {
  if (views.empty()) return {};
  const std::vector<ConstTensorView> readable(views.begin(), views.end());
  std::vector<Weights> grads = check_weights(check, "weight_grads", problem, readable);
  for (const TensorView& view : views) check.writable("weight_grads", view);
  return grads;
}

/// What a layer in flight has of its own. Its rows are those of one window, so layers that overlap
/// need less of them than one that runs alone.
struct Slot {
  LoopWeights weights;
  InputWeights input_weights;
  void *gate_grads, *unprojected, *projected_grads;
};

/// Whether each layer is done with its loop before it finds any other gradient.
bool runs_alone(const Problem& problem, const TimeLoop& loop) {
  return loop.config().overlap == 1 && loop.window() >= problem.steps;
}

/// Whether a layer's input weights and all its wide gradients are too much to hold at once.
bool is_lean(const Problem& problem, const TimeLoop& loop) {
  return runs_alone(problem, loop) &&
         static_cast<int64_t>(measure<InputWeights>(problem)) + WeightGrads::whole_bytes(problem) >
             spare_bytes(problem);
}

class Backward {
 public:
  Backward(Arena& arena, const Context& context, const LstmBackwardArgs& args,
           const Problem& problem, const std::optional<Config>& forced)
      : context_(context),
        args_(args),
        problem_(problem),
        lengths_(take_lengths(arena, problem)),
        initial_hidden_(arena, problem, problem.outputs),
        hidden_grad_(arena, problem, problem.outputs),
        cell_grad_(arena, problem, problem.units),
        loop_(arena, context, problem, Pass::kBackward, forced),
        is_lean_(is_lean(problem, loop_)),
        weight_grads_(problem),
        widest_(std::max(problem.widest_inputs(),
                         problem.directions * PreviousOutputs::width(problem))) {
    take_slots(arena);
    operands_ = take(arena, problem.rows() * widest_, problem.dtype);
    if (problem.skips_padding) {
      outputs_ = take(arena, problem.rows() * problem.padded_inputs(1), problem.dtype);
    }
  }

  void run(std::span<const Weights> weights, std::span<const Weights> weight_grads) const {
    const Lengths lengths =
        pack_lengths(context_, problem_, args_.inputs.lengths, lengths_, gathers());
    loop_.products().list_real_rows(context_, lengths);
    Transfers in = transfers_in(lengths);
    for (int top = problem_.layers - 1; top >= 0; top -= loop_.config().overlap) {
      Wave stack;
      for (int slot = 0; slot < std::min(loop_.config().overlap, top + 1); ++slot) {
        slots_[slot].weights.pack(in, problem_, Pass::kBackward, top - slot, weights);
        if (!is_lean_) slots_[slot].input_weights.pack(in, problem_, top - slot, weights);
        for_each(context_, problem_.dtype, std::exchange(in, Transfers(Transfers::Way::kIn)));
        stack.add(recurrence_of(top - slot, slot, lengths));
      }
      if (problem_.rows() > 0) run_stack(top, stack, weights, weight_grads);
      for (int slot = 0; slot < stack.size; ++slot) {
        Transfers out = slot == top ? transfers_out(lengths) : Transfers(Transfers::Way::kOut);
        if (!weight_grads.empty()) weight_grads_.unpack(out, top - slot, slot, weight_grads);
        for_each(context_, problem_.dtype, out);
      }
    }
  }

 private:
  /// If a layer runs alone, its weights' gradients take the loop's memory. If it is lean, its input
  /// weights then take that in turn. So nothing that outlives a loop may be taken before them.
  void take_slots(Arena& arena) {
    const int overlap = loop_.config().overlap;
    std::vector<LoopWeights> weights;
    while (std::ssize(weights) < overlap) weights.emplace_back(arena, problem_, Pass::kBackward);
    Arena for_grads = runs_alone(problem_, loop_) ? loop_.idle_memory() : arena;
    if (!args_.weight_grads.empty() && problem_.rows() > 0) {
      weight_grads_ =
          WeightGrads(for_grads, context_, problem_, loop_, is_lean_ ? spare_bytes(problem_) : 0);
    }
    arena.cover(for_grads);

    const int64_t rows =
        problem_.directions * problem_.rows_before(std::min(loop_.window(), problem_.steps));
    const int64_t projected_rows = problem_.projects ? rows : 0;
    for (const LoopWeights& own : weights) {
      Arena for_input = is_lean_ ? loop_.idle_memory() : arena;
      const InputWeights input_weights(for_input, problem_);
      arena.cover(for_input);
      slots_.push_back({own, input_weights,
                        take(arena, rows * problem_.padded_gates(), problem_.dtype),
                        take(arena, projected_rows * problem_.padded_units(), problem_.dtype),
                        take(arena, projected_rows * problem_.padded_outputs(), problem_.dtype)});
    }
  }

  Reserved kept(int index) const { return Reserved::of(problem_, args_.reserve, index); }
  bool is_last(int index) const { return index == problem_.layers - 1; }
  bool gathers() const { return loop_.products().gathers(); }

  /// A product that gathers would leave no zeros in its padding, which a transfer does.
  bool multiplies_into(const TensorView& input_grad) const {
    return suits_gemm(problem_, input_grad) && !gathers();
  }

  void* operands_of(const Recurrence& window) const {
    return advance(operands_, int64_t{window.lengths.skipped_rows} * widest_, problem_.dtype);
  }

  /// Between all the windows' operands and a view of the caller's.
  Transfer with_operands(const ConstTensorView& view, const Lengths& lengths, int parts) const {
    Transfer transfer = rows_transfer(view, operands_, lengths, parts);
    transfer.row_stride = widest_;
    return transfer;
  }

  Transfers transfers_in(const Lengths& lengths) const {
    Transfers in(Transfers::Way::kIn);
    in.add(initial_hidden_.transfer(args_.inputs.initial_hidden, lengths));
    in.add(hidden_grad_.transfer(args_.final_hidden_grad, lengths));
    in.add(cell_grad_.transfer(args_.final_cell_grad, lengths));
    if (!problem_.skips_padding) return in;
    in.add(rows_transfer(args_.output, outputs_, lengths, problem_.directions));
    if (args_.output_grad) in.add(with_operands(*args_.output_grad, lengths, problem_.directions));
    return in;
  }

  Transfers transfers_out(const Lengths& lengths) const {
    Transfers out(Transfers::Way::kOut);
    if (args_.input_grad && !multiplies_into(*args_.input_grad)) {
      out.add(with_operands(*args_.input_grad, lengths, 1));
    }
    if (args_.initial_hidden_grad)
      out.add(hidden_grad_.transfer(args_.initial_hidden_grad, lengths));
    if (args_.initial_cell_grad) out.add(cell_grad_.transfer(args_.initial_cell_grad, lengths));
    return out;
  }

  Sequences output_grad() const {
    if (!args_.output_grad) return {};
    return problem_.skips_padding ? Sequences::padded(problem_, operands_, widest_)
                                  : Sequences::of(problem_, *args_.output_grad);
  }

  Sequences outputs_of(int index) const {
    if (!is_last(index)) return Sequences::padded(problem_, kept(index).outputs);
    return problem_.skips_padding ? Sequences::padded(problem_, outputs_)
                                  : Sequences::of(problem_, args_.output);
  }

  Recurrence recurrence_of(int index, int slot, const Lengths& lengths) const {
    const Slot& own = slots_[slot];
    return {problem_,
            lengths,
            own.weights.recurrent,
            own.weights.projection,
            nullptr,
            kept(index).gates,
            kept(index).cells,
            is_last(index) ? output_grad() : Sequences{},
            hidden_grad_.of_layer(index),
            cell_grad_.of_layer(index),
            own.gate_grads,
            own.unprojected,
            own.projected_grads,
            slot};
  }

  /// Takes the layers from `top` down through time.
  void run_stack(int top, const Wave& stack, std::span<const Weights> weights,
                 std::span<const Weights> weight_grads) const {
    std::array<bool, kMaxOverlap> has_begun{};
    const auto enter = [&](Recurrence& window) {
      if (!is_last(top - window.slot))
        window.sequences = Sequences::padded(problem_, operands_of(window));
    };
    loop_.run(context_, stack, enter, [&](const Recurrence& window) {
      if (!weight_grads.empty()) {
        find_weight_grads(top - window.slot, stack.layers.at(window.slot), window,
                          std::exchange(has_begun.at(window.slot), true), weight_grads);
      }
      find_input_grad(top - window.slot, window, weights);
    });
  }

  void find_weight_grads(int index, const Recurrence& layer, const Recurrence& window,
                         bool accumulate, std::span<const Weights> grads) const {
    for_each(context_, problem_.dtype,
             PreviousOutputs{layer, outputs_of(index), initial_hidden_.of_layer(index),
                             window.lengths.skipped_rows, window.rows(), operands_of(window)});
    const auto find = [&](WeightMatrix matrix, void* right) {
      weight_grads_.find(context_, loop_.products(), matrix, index, window, accumulate, right,
                         grads);
    };
    find(WeightMatrix::kRecurrent, operands_of(window));
    find(WeightMatrix::kInput, input_of(index, window));
    if (problem_.projects) find(WeightMatrix::kProjection, window.unprojected);
  }

  /// What a window of the layer read, with zeros in any padding that a product will read.
  void* input_of(int index, const Recurrence& window) const {
    const LstmInputs& inputs = args_.inputs;
    const DType dtype = problem_.dtype;
    const Lengths& lengths = window.lengths;
    void* copy = operands_of(window);
    if (index > 0) {
      void* outputs = advance(kept(index - 1).outputs,
                              int64_t{lengths.skipped_rows} * problem_.padded_inputs(index), dtype);
      if (inputs.dropout == 0) return outputs;
      for_each(context_, dtype, Dropout(problem_, inputs, index - 1, outputs, copy).of(window));
      return copy;
    }
    const ConstTensorView input = window.part_of(inputs.input);
    const bool reads_padding = lengths.of_sequences != nullptr && !problem_.is_packed && !gathers();
    if (!reads_padding && suits_gemm(problem_, input)) return const_cast<void*>(input.data);
    Transfers in(Transfers::Way::kIn);
    in.add(rows_transfer(input, copy, lengths));
    for_each(context_, dtype, in);
    return copy;
  }

  void find_input_grad(int index, const Recurrence& window,
                       std::span<const Weights> weights) const {
    const int gates = problem_.directions * problem_.padded_gates();
    const int width = problem_.padded_inputs(index);
    GemmOperand result{operands_of(window), window.rows(), width, index == 0 ? widest_ : width};
    if (index == 0) {
      if (!args_.input_grad) return;
      if (multiplies_into(*args_.input_grad)) {
        result = {const_cast<void*>(window.part_of(*args_.input_grad).data), window.rows(), width};
      }
    }
    const InputWeights& input_weights = slots_[window.slot].input_weights;
    if (is_lean_) {
      Transfers in(Transfers::Way::kIn);
      input_weights.pack(in, problem_, index, weights);
      for_each(context_, problem_.dtype, in);
    }
    loop_.products().multiply(context_, {window.gate_grads, window.rows(), gates},
                              {input_weights.data, gates, width}, result);
    if (index == 0 || args_.inputs.dropout == 0) return;
    for_each(context_, problem_.dtype,
             Dropout(problem_, args_.inputs, index - 1, result.data, result.data).of(window));
  }

  const Context& context_;
  const LstmBackwardArgs& args_;
  Problem problem_;
  int32_t* lengths_;
  PackedStates initial_hidden_, hidden_grad_, cell_grad_;
  TimeLoop loop_;
  bool is_lean_;
  WeightGrads weight_grads_;
  /// Each window has `widest_` elements for each of its rows. They hold in turn a layer's output
  /// gradient, its previous outputs, its input, and its input gradient.
  int widest_;
  void* operands_ = nullptr;
  std::vector<Slot> slots_;
  /// The last layer's, packed, if padding is skipped.
  void* outputs_ = nullptr;
};

}  // namespace

size_t workspace(const Context& context, const LstmBackwardArgs& args, CellKind cell,
                 const std::optional<Config>& forced) {
  const Check check(name_of(cell), context, Check::Purpose::kQuery);
  const SortedBatch batch(check_arguments(check, args, cell), args.inputs, args.reserve);
  return measure<Backward>(context, args, batch.problem(), forced);
}

void run(const Context& context, const LstmBackwardArgs& args, CellKind cell,
         const std::optional<Config>& forced) {
  const Check check(name_of(cell), context);
  const SortedBatch batch(check_arguments(check, args, cell), args.inputs, args.reserve);
  Problem problem = batch.problem();
  // A workspace that was sized without the lengths has no room to gather the real rows.
  problem.has_device_lengths =
      problem.has_device_lengths &&
      context.workspace.size() >= measure<Backward>(context, args, problem, forced);
  const std::vector<Weights> weights =
      check_weights(check, "weights", problem, args.inputs.weights);
  const std::vector<Weights> weight_grads = check_weight_grads(check, problem, args.weight_grads);
  check.workspace(context, measure<Backward>(context, args, problem, forced));
  gpu::in_scope(context, name_of(cell), [&] {
    Arena arena(context.workspace);
    Backward(arena, context, args, problem, forced).run(weights, weight_grads);
  });
}

}  // namespace lstm_detail

void lstm_backward(const Context& context, const LstmBackwardArgs& args) {
  lstm_detail::run(context, args, lstm_detail::CellKind::kLstm);
}

size_t lstm_backward_workspace(const Context& context, const LstmBackwardArgs& args) {
  return lstm_detail::workspace(context, args, lstm_detail::CellKind::kLstm);
}

}  // namespace hotlayers
