#include <hotlayers/lstm.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "gpu/runtime.h"
#include "ops/lstm/backward_buffers.h"
#include "ops/lstm/dropout.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/layer_input.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/previous_outputs.h"

namespace hotlayers {
namespace lstm_detail {
namespace {

const char* name_of(CellKind cell) {
  return cell == CellKind::kGru ? "gru_backward" : "lstm_backward";
}

Problem check_arguments(const Check& check, const LstmBackwardArgs& args, CellKind cell) {
  Problem problem = Problem::of(check, args.inputs, cell);
  check.tensor("output", args.output, problem.output_shape(), {problem.dtype});
  problem = check_reserve(check, problem, args.inputs, args.reserve);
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

class Backward {
 public:
  Backward(Arena& arena, const Context& context, const LstmBackwardArgs& args,
           const Problem& problem, const LoopChoice& choice)
      : context_(context),
        args_(args),
        problem_(problem),
        buffers_(arena, context, problem, choice, !args.weight_grads.empty()) {}

  void run(std::span<const Weights> weights, std::span<const Weights> weight_grads) const {
    const Lengths lengths =
        pack_lengths(context_, problem_, args_.inputs.lengths, buffers_.lengths, gathers());
    buffers_.loop.products().list_real_rows(context_, lengths);
    Transfers in = transfers_in(lengths);
    for (int top = problem_.layers - 1; top >= 0; top -= buffers_.loop.config().overlap) {
      Wave stack;
      for (int slot = 0; slot < std::min(buffers_.loop.config().overlap, top + 1); ++slot) {
        buffers_.slots[slot].weights.pack(in, problem_, Pass::kBackward, top - slot, weights);
        if (!buffers_.defers_input_weights)
          buffers_.slots[slot].input_weights.pack(in, problem_, top - slot, weights);
        for_each(context_, problem_.dtype, std::exchange(in, Transfers(Transfers::Way::kIn)));
        stack.add(recurrence_of(top - slot, slot, lengths));
      }
      if (problem_.rows() > 0) run_stack(top, stack, weights, weight_grads);
      for (int slot = 0; slot < stack.size; ++slot) {
        Transfers out = slot == top ? transfers_out(lengths) : Transfers(Transfers::Way::kOut);
        if (!weight_grads.empty())
          buffers_.weight_grads.unpack(out, top - slot, slot, weight_grads);
        for_each(context_, problem_.dtype, out);
      }
    }
  }

 private:
  Reserved kept(int index) const { return Reserved::of(problem_, args_.reserve, index); }
  bool is_last(int index) const { return index == problem_.layers - 1; }
  bool gathers() const { return buffers_.loop.products().gathers(); }
  LayerInputs layer_inputs() const {
    return {context_, args_.inputs, problem_, buffers_.loop.products()};
  }

  /// A product that gathers would leave no zeros in its padding, which a transfer does.
  bool multiplies_into(const TensorView& input_grad) const {
    return suits_gemm(problem_, input_grad) && !gathers();
  }

  void* output_grads_of(const Recurrence& window) const {
    return advance(buffers_.output_grads,
                   int64_t{window.lengths.skipped_rows} * buffers_.grads_width, problem_.dtype);
  }

  void* operands_of(const Recurrence& window) const {
    if (buffers_.windows_share_operands) return buffers_.operands;
    return advance(buffers_.operands, int64_t{window.lengths.skipped_rows} * buffers_.widest,
                   problem_.dtype);
  }

  /// Between the operands, from their first row on, and the caller's input gradient.
  Transfer from_operands(const ConstTensorView& grad, const Lengths& lengths) const {
    Transfer transfer = rows_transfer(grad, buffers_.operands, lengths);
    transfer.row_stride = buffers_.widest;
    return transfer;
  }

  /// If padding is skipped, the windows end with the longest sequence.
  Transfer zeros_past_the_windows(ConstTensorView grad) const {
    const int64_t written = problem_.skips_padding ? problem_.steps : grad.shape[0];
    grad.data = advance(grad.data, written * grad.strides[0], grad.dtype);
    grad.shape[0] -= written;
    return rows_transfer(grad, nullptr, {});
  }

  Transfers transfers_in(const Lengths& lengths) const {
    Transfers in(Transfers::Way::kIn);
    in.add(buffers_.initial_hidden.transfer(args_.inputs.initial_hidden, lengths));
    in.add(buffers_.hidden_grad.transfer(args_.final_hidden_grad, lengths));
    if (!problem_.is_gru) in.add(buffers_.cell_grad.transfer(args_.final_cell_grad, lengths));
    if (!problem_.skips_padding) return in;
    in.add(rows_transfer(args_.output, buffers_.outputs, lengths, problem_.directions));
    if (!args_.output_grad) return in;
    Transfer grad =
        rows_transfer(*args_.output_grad, buffers_.output_grads, lengths, problem_.directions);
    grad.row_stride = buffers_.grads_width;
    in.add(grad);
    return in;
  }

  Transfers transfers_out(const Lengths& lengths) const {
    Transfers out(Transfers::Way::kOut);
    if (args_.input_grad && !multiplies_into(*args_.input_grad)) {
      out.add(buffers_.windows_share_operands ? zeros_past_the_windows(*args_.input_grad)
                                              : from_operands(*args_.input_grad, lengths));
    }
    if (args_.initial_hidden_grad)
      out.add(buffers_.hidden_grad.transfer(args_.initial_hidden_grad, lengths));
    if (args_.initial_cell_grad)
      out.add(buffers_.cell_grad.transfer(args_.initial_cell_grad, lengths));
    return out;
  }

  Sequences output_grad() const {
    if (!args_.output_grad) return {};
    return problem_.skips_padding
               ? Sequences::padded(problem_, buffers_.output_grads, buffers_.grads_width)
               : Sequences::of(problem_, *args_.output_grad);
  }

  Sequences outputs_of(int index) const {
    if (!is_last(index)) return Sequences::padded(problem_, kept(index).outputs);
    return problem_.skips_padding ? Sequences::padded(problem_, buffers_.outputs)
                                  : Sequences::of(problem_, args_.output);
  }

  Recurrence recurrence_of(int index, int slot, const Lengths& lengths) const {
    const BackwardBuffers::Slot& own = buffers_.slots[slot];
    return {problem_, lengths, own.weights.recurrent, own.weights.projection, own.weights.biases,
            // A cell reads its gates before it writes their gradients.
            problem_.recomputes_gates ? own.gate_grads : kept(index).gates, kept(index).cells,
            is_last(index) ? output_grad() : Sequences{}, buffers_.hidden_grad.of_layer(index),
            buffers_.cell_grad.of_layer(index), own.gate_grads, own.unprojected,
            own.projected_grads, slot};
  }

  /// Takes the layers from `top` down through time.
  void run_stack(int top, const Wave& stack, std::span<const Weights> weights,
                 std::span<const Weights> weight_grads) const {
    std::array<bool, kMaxOverlap> has_begun{};
    const auto enter = [&](Recurrence& window) {
      const int slot = window.slot;
      if (!is_last(top - slot))
        window.sequences = Sequences::padded(problem_, output_grads_of(window));
      if (!problem_.recomputes_gates) return;
      in_chunks(window, [&](const Recurrence& part) {
        recompute_gates(top - slot, stack.layers.at(slot), part);
      });
    };
    const auto leave = [&](const Recurrence& window) {
      const int slot = window.slot;
      in_chunks(window, [&](const Recurrence& part) {
        if (!weight_grads.empty()) {
          find_weight_grads(top - slot, stack.layers.at(slot), part,
                            std::exchange(has_begun.at(slot), true), weight_grads);
        }
        find_input_grad(top - slot, part, weights);
      });
    };
    buffers_.loop.run(context_, stack, enter, leave);
  }

  template <class Body>
  void in_chunks(const Recurrence& window, const Body& body) const {
    if (buffers_.chunks.empty()) return body(window);
    for (const Window& chunk : buffers_.chunks) body(window.chunk(chunk.first, chunk.end));
  }

  void recompute_gates(int index, const Recurrence& layer, const Recurrence& window) const {
    layer_inputs().multiply(index, window, input_of(index, window),
                            buffers_.slots[window.slot].input_weights);
    for_each(context_, problem_.dtype, previous_outputs_of(index, layer, window));
    buffers_.recurrent_sums.add(context_, window, operands_of(window),
                                buffers_.loop.products().gemm_workspace());
  }

  PreviousOutputs previous_outputs_of(int index, const Recurrence& layer,
                                      const Recurrence& window) const {
    return {layer,
            outputs_of(index),
            buffers_.initial_hidden.of_layer(index),
            window.lengths.skipped_rows,
            window.rows(),
            operands_of(window)};
  }

  void find_weight_grads(int index, const Recurrence& layer, const Recurrence& window,
                         bool accumulate, std::span<const Weights> grads) const {
    const WeightGrads& weight_grads = buffers_.weight_grads;
    const PreviousOutputs previous = previous_outputs_of(index, layer, window);
    if (weight_grads.can_find_together(index, previous)) {
      return weight_grads.find_together(context_, index, window, accumulate, previous,
                                        input_of(index, window));
    }
    const auto find = [&](WeightMatrix matrix, void* right) {
      weight_grads.find(context_, buffers_.loop.products(), matrix, index, window, accumulate,
                        right, grads);
    };
    for_each(context_, problem_.dtype, previous);
    find(WeightMatrix::kRecurrent, previous.to);
    find(WeightMatrix::kInput, input_of(index, window));
    if (problem_.projects) find(WeightMatrix::kProjection, window.unprojected);
  }

  void* input_of(int index, const Recurrence& window) const {
    void* below = index > 0 ? kept(index - 1).outputs : nullptr;
    return layer_inputs().rows_of(index, window, below, operands_of(window));
  }

  void find_input_grad(int index, const Recurrence& window,
                       std::span<const Weights> weights) const {
    if (index > 0) {
      void* grads = output_grads_of(window);
      multiply_back(index, window, weights, grads, problem_.padded_inputs(index));
      if (args_.inputs.dropout == 0) return;
      return for_each(context_, problem_.dtype,
                      Dropout(problem_, args_.inputs, index - 1, grads, grads).of(window));
    }
    if (!args_.input_grad) return;
    const ConstTensorView grad = window.part_of(*args_.input_grad);
    if (multiplies_into(*args_.input_grad)) {
      return multiply_back(0, window, weights, const_cast<void*>(grad.data), problem_.inputs);
    }
    multiply_back(0, window, weights, operands_of(window), buffers_.widest);
    if (!buffers_.windows_share_operands) return;
    Transfers out(Transfers::Way::kOut);
    out.add(from_operands(grad, window.lengths));
    for_each(context_, problem_.dtype, out);
  }

  /// Multiplies the gates' gradients by weight_ih, into rows of that stride.
  void multiply_back(int index, const Recurrence& window, std::span<const Weights> weights,
                     void* result, int row_stride) const {
    const int gates = problem_.directions * problem_.padded_gates();
    const int width = problem_.padded_inputs(index);
    const InputWeights& input_weights = buffers_.slots[window.slot].input_weights;
    for (int first = 0; first < width; first += input_weights.columns) {
      if (buffers_.defers_input_weights) {
        Transfers in(Transfers::Way::kIn);
        input_weights.pack(in, problem_, index, weights, first);
        for_each(context_, problem_.dtype, in);
      }
      const int columns = std::min(input_weights.columns, width - first);
      buffers_.loop.products().multiply(
          context_, {window.gate_grads, window.rows(), gates}, {input_weights.data, gates, columns},
          {advance(result, first, problem_.dtype), window.rows(), columns, row_stride});
    }
  }

  const Context& context_;
  const LstmBackwardArgs& args_;
  Problem problem_;
  BackwardBuffers buffers_;
};

}  // namespace

size_t workspace(const Context& context, const LstmBackwardArgs& args, CellKind cell,
                 const std::optional<Config>& forced) {
  const Check check(name_of(cell), context, Check::Purpose::kQuery);
  const SortedBatch batch(check_arguments(check, args, cell), args.inputs, args.reserve);
  const Problem& problem = batch.problem();
  return measure<Backward>(context, args, problem,
                           choose_backward_loop(context, problem, target_of(context), forced));
}

void run(const Context& context, const LstmBackwardArgs& args, CellKind cell,
         const std::optional<Config>& forced) {
  const Check check(name_of(cell), context);
  const SortedBatch batch(check_arguments(check, args, cell), args.inputs, args.reserve);
  Problem problem = batch.problem();
  LoopChoice choice = choose_backward_loop(context, problem, target_of(context), forced);
  // A workspace that was sized without the lengths has no room to gather the real rows.
  if (problem.has_device_lengths &&
      context.workspace.size() < measure<Backward>(context, args, problem, choice)) {
    problem.has_device_lengths = false;
    choice = choose_backward_loop(context, problem, choice.target, forced);
  }
  const std::vector<Weights> weights =
      check_weights(check, "weights", problem, args.inputs.weights);
  const std::vector<Weights> weight_grads = check_weight_grads(check, problem, args.weight_grads);
  check.workspace(context, measure<Backward>(context, args, problem, choice));
  gpu::in_scope(context, name_of(cell), [&] {
    Arena arena(context.workspace);
    Backward(arena, context, args, problem, choice).run(weights, weight_grads);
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
