#include <hotlayers/lstm.h>

#include <algorithm>
#include <utility>

#include "core/gemm.h"
#include "gpu/runtime.h"
#include "ops/lstm/correlation.h"
#include "ops/lstm/dropout.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/previous_outputs.h"
#include "ops/lstm/time_loop.h"

namespace hotlayers {
namespace lstm_detail {
namespace {

const char* name_of(CellKind cell) {
  return cell == CellKind::kGru ? "gru_backward" : "lstm_backward";
}

Problem check_arguments(const Check& check, const LstmBackwardArgs& args, CellKind cell) {
  const Problem problem = Problem::of(check, args.inputs, cell);
  check.tensor("output", args.output, problem.output_shape(), {problem.dtype});
  check_reserve(check, problem, args.reserve);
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
           const Problem& problem, const std::optional<Config>& forced)
      : context_(context),
        args_(args),
        problem_(problem),
        lengths_(take_lengths(arena, problem)),
        initial_hidden_(arena, problem, problem.outputs),
        hidden_grad_(arena, problem, problem.outputs),
        cell_grad_(arena, problem, problem.units),
        weights_(arena, problem, Pass::kBackward, partial_bytes()),
        loop_(arena, context, problem, Pass::kBackward, forced) {
    const int64_t rows = problem.rows();
    const int64_t all = rows * problem.directions;
    if (finds_weight_grads()) weight_grads_ = PackedWeightGrads(arena, problem);
    const int widest =
        std::max(problem.widest_inputs(), problem.directions * PreviousOutputs::width(problem));
    gemm_workspace_ = take_gemm_workspace(arena, context, 0, 0);
    operands_ = take(arena, rows * widest, problem.dtype);
    gate_grads_ = take(arena, all * problem.padded_gates(), problem.dtype);
    if (!problem.projects) return;
    unprojected_ = take(arena, all * problem.padded_units(), problem.dtype);
    projected_grads_ = take(arena, all * problem.padded_outputs(), problem.dtype);
  }

  void run(std::span<const Weights> weights, std::span<const Weights> weight_grads) const {
    const Lengths lengths = pack_lengths(context_, problem_, args_.inputs.lengths, lengths_);
    Transfers in(Transfers::Way::kIn);
    in.add(initial_hidden_.transfer(args_.inputs.initial_hidden));
    in.add(hidden_grad_.transfer(args_.final_hidden_grad));
    in.add(cell_grad_.transfer(args_.final_cell_grad));

    for (int index = problem_.layers - 1; index >= 0; --index) {
      weights_.pack(in, problem_, Pass::kBackward, index, weights);
      for_each(context_, problem_.dtype, std::exchange(in, Transfers(Transfers::Way::kIn)));
      Transfers out(Transfers::Way::kOut);
      if (problem_.rows() > 0) {
        const Recurrence layer = recurrence_of(index, lengths);
        loop_.run(context_, Wave::of(layer));
        if (!weight_grads.empty()) find_weight_grads(index, layer);
        find_input_grad(index, out);
      }
      if (!weight_grads.empty()) weight_grads_.unpack(out, problem_, index, weight_grads);
      if (index == 0) {
        if (args_.initial_hidden_grad) out.add(hidden_grad_.transfer(args_.initial_hidden_grad));
        if (args_.initial_cell_grad) out.add(cell_grad_.transfer(args_.initial_cell_grad));
      }
      for_each(context_, problem_.dtype, out);
    }
  }

 private:
  Reserved kept(int index) const { return Reserved::of(problem_, args_.reserve, index); }
  bool is_last(int index) const { return index == problem_.layers - 1; }
  bool finds_weight_grads() const { return !args_.weight_grads.empty() && problem_.rows() > 0; }

  Recurrence recurrence_of(int index, const Lengths& lengths) const {
    Sequences output_grad = Sequences::padded(problem_, operands_);
    if (is_last(index)) {
      output_grad = args_.output_grad ? Sequences::of(problem_, *args_.output_grad) : Sequences{};
    }
    return {problem_,
            lengths,
            weights_.recurrent,
            weights_.projection,
            nullptr,
            kept(index).gates,
            kept(index).cells,
            output_grad,
            hidden_grad_.of_layer(index),
            cell_grad_.of_layer(index),
            gate_grads_,
            unprojected_,
            projected_grads_};
  }

  Correlation recurrent_grad() const {
    return {problem_.dtype, problem_.rows(), problem_.directions, problem_.padded_gates(),
            PreviousOutputs::width(problem_)};
  }
  Correlation input_weight_grad(int index) const {
    return {problem_.dtype, problem_.rows(), 1, problem_.directions * problem_.padded_gates(),
            problem_.padded_inputs(index)};
  }
  Correlation projection_grad() const {
    return {problem_.dtype, problem_.rows(), problem_.directions, problem_.padded_outputs(),
            problem_.padded_units()};
  }

  int64_t partial_bytes() const {
    if (!finds_weight_grads()) return 0;
    const int64_t sums =
        std::max({recurrent_grad().partial_sums(), input_weight_grad(0).partial_sums(),
                  input_weight_grad(problem_.layers - 1).partial_sums(),
                  problem_.projects ? projection_grad().partial_sums() : 0});
    return sums * size_of(accumulator_type(problem_.dtype));
  }

  void find_weight_grads(int index, const Recurrence& layer) const {
    const Sequences outputs = is_last(index) ? Sequences::of(problem_, args_.output)
                                             : Sequences::padded(problem_, kept(index).outputs);
    for_each(context_, problem_.dtype,
             PreviousOutputs{layer, outputs, initial_hidden_.of_layer(index), operands_});
    // The loop is done with its weights, so the partial sums take their place.
    const auto find = [&](const Correlation& product, void* left, void* right, void* result) {
      product.run(context_, left, right, result, weights_.recurrent, gemm_workspace_);
    };
    find(recurrent_grad(), gate_grads_, operands_, weight_grads_.recurrent);
    find(input_weight_grad(index), gate_grads_, input_of(index, layer.lengths.of_sequences),
         weight_grads_.input);
    if (problem_.projects)
      find(projection_grad(), projected_grads_, unprojected_, weight_grads_.projection);
  }

  /// What the layer read, with zeros past each length.
  void* input_of(int index, const int32_t* lengths) const {
    const LstmInputs& inputs = args_.inputs;
    if (index > 0) {
      void* outputs = kept(index - 1).outputs;
      if (inputs.dropout == 0) return outputs;
      for_each(context_, problem_.dtype, Dropout(problem_, inputs, index - 1, outputs, operands_));
      return operands_;
    }
    if ((lengths == nullptr || problem_.is_packed) && suits_gemm(problem_, inputs.input)) {
      return const_cast<void*>(inputs.input.data);
    }
    Transfers in(Transfers::Way::kIn);
    in.add(input_transfer(inputs.input, operands_, lengths));
    for_each(context_, problem_.dtype, in);
    return operands_;
  }

  void find_input_grad(int index, Transfers& out) const {
    void* result = operands_;
    if (index == 0) {
      if (!args_.input_grad) return;
      if (suits_gemm(problem_, *args_.input_grad)) {
        result = args_.input_grad->data;
      } else {
        out.add(input_transfer(*args_.input_grad, operands_, nullptr));
      }
    }
    const int gates = problem_.directions * problem_.padded_gates();
    const int width = problem_.padded_inputs(index);
    plan_gemm(context_, {.dtype = problem_.dtype,
                         .a = {gate_grads_, problem_.rows(), gates},
                         .b = {weights_.input, gates, width},
                         .c = {result, problem_.rows(), width},
                         .workspace = gemm_workspace_})();
    if (index == 0 || args_.inputs.dropout == 0) return;
    for_each(context_, problem_.dtype, Dropout(problem_, args_.inputs, index - 1, result, result));
  }

  const Context& context_;
  const LstmBackwardArgs& args_;
  Problem problem_;
  int32_t* lengths_;
  PackedStates initial_hidden_, hidden_grad_, cell_grad_;
  PackedWeights weights_;
  PackedWeightGrads weight_grads_;
  TimeLoop loop_;
  std::span<std::byte> gemm_workspace_;
  /// In turn: a layer's output gradient, its previous outputs, its input, and its input gradient.
  void* operands_;
  void* gate_grads_;
  void* unprojected_ = nullptr;
  void* projected_grads_ = nullptr;
};

}  // namespace

size_t workspace(const Context& context, const LstmBackwardArgs& args, CellKind cell,
                 const std::optional<Config>& forced) {
  const Check check(name_of(cell), context, Check::Purpose::kQuery);
  return measure<Backward>(context, args, check_arguments(check, args, cell), forced);
}

void run(const Context& context, const LstmBackwardArgs& args, CellKind cell,
         const std::optional<Config>& forced) {
  const Check check(name_of(cell), context);
  const Problem problem = check_arguments(check, args, cell);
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
