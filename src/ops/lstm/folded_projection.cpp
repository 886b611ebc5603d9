#include "ops/lstm/folded_projection.h"

#include "ops/lstm/folded_steps.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"

namespace hotlayers::lstm_detail {
namespace {

/// [rows][D][width], as a matrix for each direction.
GemmOperand by_direction(const Problem& problem, void* rows, int64_t width) {
  return {rows, problem.rows(), width, problem.directions * width, width};
}

GemmOperand projection_of(const Recurrence& layer) {
  return {layer.projection, layer.padded_outputs(), layer.padded_units()};
}

}  // namespace

FoldedProjection::FoldedProjection(Arena& arena, const RowProducts& products,
                                   const Problem& problem, Pass pass, int overlap, int64_t rows)
    : products_(products), pass_(pass), rows_(rows) {
  const DType wide = accumulator_type(problem.dtype);
  const int64_t units = problem.padded_units();
  const int64_t states = int64_t{problem.directions} * problem.batch;
  for (int slot = 0; slot < overlap; ++slot) {
    weights_.at(slot) =
        take(arena, units * problem.directions * problem.padded_gates(), problem.dtype);
    hidden_states_.at(slot) = take(arena, states * units, wide);
  }
  projected_ = take(arena, rows * problem.directions * problem.padded_outputs(), problem.dtype);
  if (pass == Pass::kForward || problem.recomputes_gates) {
    const int copies = problem.recomputes_gates ? overlap : 1;
    unprojected_ = take(arena, copies * rows * problem.directions * units, problem.dtype);
  }
  if (pass == Pass::kBackward) return;
  initial_ = take(arena, states * problem.padded_outputs(), problem.dtype);
  initial_sums_ = take(arena, states * problem.padded_gates(), wide);
}

void FoldedProjection::fold(const Context& context, const Recurrence& layer) const {
  const int gates = layer.padded_gates();
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  void* folded = weights_.at(layer.slot);
  if (pass_ == Pass::kForward) {
    multiply(context, layer, {layer.weights, gates, outputs}, projection_of(layer),
             {folded, gates, units});
  } else {
    multiply(context, layer, {layer.projection, units, outputs}, {layer.weights, outputs, gates},
             {folded, units, gates});
  }
}

Recurrence FoldedProjection::begin(const Context& context, const Recurrence& layer) const {
  const bool forward = pass_ == Pass::kForward;
  // The plain layer's own state serves a later window, unless a sequence may start in it.
  if (!forward || layer.reverse_only || layer.lengths.skipped == 0) {
    forward ? begin_forward(context, layer) : begin_backward(context, layer);
    // What a projected state brings has gone into the gates, or into the outputs' gradient.
    fill_states(context, layer, layer.padded_units(), {hidden_states_.at(layer.slot), true}, {});
  }

  Recurrence plain = layer;
  static_cast<Problem&>(plain) = layer.without_projection();
  plain.weights = weights_.at(layer.slot);
  plain.hidden_states = hidden_states_.at(layer.slot);
  plain.sequences = Sequences::padded(plain, unprojected_of(layer));
  return plain;
}

void* FoldedProjection::unprojected_of(const Recurrence& layer) const {
  // With its gates in the reserve, a backward pass fills `unprojected` only after the loop.
  if (pass_ == Pass::kBackward && !layer.recomputes_gates) return layer.unprojected;
  const int64_t first = layer.recomputes_gates ? layer.slot * rows_ : layer.lengths.skipped_rows;
  return advance(unprojected_, first * layer.padded_units(), layer.dtype);
}

void FoldedProjection::begin_forward(const Context& context, const Recurrence& layer) const {
  const int gates = layer.padded_gates();
  const int outputs = layer.padded_outputs();
  const GemmOperand recurrent{layer.weights, gates, outputs};
  // The initial state is no projection of anything, so it takes the unfolded weights.
  fill_states(context, layer, outputs, {initial_}, {layer.hidden_states, true});
  multiply(context, layer, {initial_, layer.batch, outputs}, recurrent.transposed(),
           {initial_sums_, layer.batch, gates}, Result::kWide);
  for_each(context, layer.dtype, AddToFirstStep{layer, initial_sums_});
}

void FoldedProjection::begin_backward(const Context& context, const Recurrence& layer) const {
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  const GemmOperand unprojection{layer.projection, units, outputs};
  // The loop writes its gradients over recomputed gates.
  if (layer.recomputes_gates) for_each(context, layer.dtype, RecomputeUnprojected{layer});
  for_each(context, layer.dtype, CollectOutputGrads{{layer, layer.projected_grads}});
  products_.multiply(context, by_direction(layer, layer.projected_grads, outputs),
                     unprojection.transposed(), by_direction(layer, unprojected_of(layer), units),
                     layer.directions);
}

void FoldedProjection::finish(const Context& context, const Recurrence& layer) const {
  const GemmOperand projected = by_direction(layer, projected_, layer.padded_outputs());
  if (pass_ == Pass::kForward) {
    products_.multiply(context, by_direction(layer, unprojected_of(layer), layer.padded_units()),
                       projection_of(layer).transposed(), projected, layer.directions);
    return for_each(context, layer.dtype, EmitProjected{{layer, projected_}});
  }
  const GemmOperand recurrent{layer.weights, layer.padded_outputs(), layer.padded_gates()};
  products_.multiply(context, by_direction(layer, layer.gate_grads, layer.padded_gates()),
                     recurrent.transposed(), projected, layer.directions);
  for_each(context, layer.dtype, PassGradsBack{{layer, projected_}});
  if (!layer.recomputes_gates) for_each(context, layer.dtype, RecomputeUnprojected{layer});
}

void FoldedProjection::multiply(const Context& context, const Recurrence& layer,
                                const GemmOperand& a, const GemmOperand& b, const GemmOperand& c,
                                Result result) const {
  plan_gemm(context, {.dtype = layer.dtype,
                      .a = a,
                      .b = b,
                      .c = c,
                      .batch = layer.directions,
                      .wide_result = result == Result::kWide,
                      .workspace = products_.gemm_workspace()})();
}

}  // namespace hotlayers::lstm_detail
