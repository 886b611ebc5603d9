#include "ops/lstm/time_loop.h"

#include "core/gemm.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"

namespace hotlayers::recurrent {
namespace {

std::optional<Plan> plan_persistent([[maybe_unused]] const Context& context, const Problem& problem,
                                    Pass pass, const std::optional<Config>& forced) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      const Target target{device_facts(context.device.index), context.allow_tf32, context.portable};
      const Config config = forced ? *forced : choose_config(problem, pass, target);
      if (config.scope != Scope::kStepwise) return Plan(problem, pass, config, target);
    }
  }
  return std::nullopt;
}

}  // namespace

TimeLoop::TimeLoop(Arena& arena, const Context& context, const Problem& problem, Pass pass,
                   const std::optional<Config>& forced)
    : pass_(pass), persistent_(plan_persistent(context, problem, pass, forced)) {
  if (persistent_) {
    ring_ = arena.take(persistent_->ring_bytes());
    return;
  }
  const int64_t states = int64_t{problem.directions} * problem.batch;
  const DType wide = accumulator_type(problem.dtype);
  const int projected =
      problem.projects ? std::max(problem.padded_units(), problem.padded_outputs()) : 0;
  const bool forward = pass == Pass::kForward;
  buffers_ = {take(arena, states * (forward ? problem.padded_outputs() : problem.padded_gates()),
                   problem.dtype),
              take(arena, forward ? states * problem.padded_gates() : 0, wide),
              take(arena, states * projected, problem.dtype),
              take(arena, states * projected, wide)};
  gemm_workspace_ = take_gemm_workspace(arena, context, states * problem.padded_outputs(),
                                        forward ? 0 : problem.padded_gates());
}

size_t TimeLoop::most_forward_bytes(const Context& context, const Problem& problem) {
  Arena ring;
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      ring.take(most_ring_bytes(problem, device_facts(context.device.index)));
    }
  }
  return std::max(ring.bytes_needed(),
                  measure<TimeLoop>(context, problem, Pass::kForward, Config{}));
}

void TimeLoop::run(const Context& context, const Recurrence& layer) const {
  if constexpr (kHasCuda) {
    if (persistent_) {
      if (persistent_->scope == Scope::kBlock) return recur_in_blocks(context, layer, *persistent_);
      if (persistent_->scope == Scope::kGrid) {
        return recur_in_grid(context, layer, *persistent_, ring_);
      }
      return recur_in_clusters(context, layer, *persistent_);
    }
  }
  pass_ == Pass::kForward ? step_forward(context, layer) : step_backward(context, layer);
}

void TimeLoop::step_forward(const Context& context, const Recurrence& layer) const {
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  const auto plan = [&](void* operand, void* weights, void* sums, int depth, int width) {
    return plan_gemm(context, {.dtype = layer.dtype,
                               .a = {operand, layer.batch, depth},
                               .b = GemmOperand{weights, width, depth}.transposed(),
                               .c = {sums, layer.batch, width},
                               .batch = layer.directions,
                               .wide_result = true,
                               .workspace = gemm_workspace_});
  };
  const auto recur = plan(buffers_.operand, layer.weights, buffers_.sums, outputs, kGates * units);
  const auto project = layer.projects ? plan(buffers_.projection_operand, layer.projection,
                                             buffers_.projection_sums, units, outputs)
                                      : nullptr;

  const ConstTensorView states(layer.hidden_states, accumulator_type(layer.dtype), context.device,
                               {layer.directions, layer.batch, outputs});
  Transfers narrow(Transfers::Way::kIn);
  narrow.add({{buffers_.operand},
              {layer.hidden_states, true},
              Axis::leading(states),
              Axis::padded(outputs, 1)});
  for_each(context, layer.dtype, narrow);

  for (Step step{layer, buffers_, 0}; step.step < layer.steps; ++step.step) {
    recur();
    for_each(context, layer.dtype, CellStep{step});
    if (!layer.projects) continue;
    project();
    for_each(context, layer.dtype, ProjectionStep{step});
  }
}

void TimeLoop::step_backward(const Context& context, const Recurrence& layer) const {
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  const auto recur =
      plan_gemm(context, {.dtype = layer.dtype,
                          .a = {buffers_.operand, layer.batch, kGates * units},
                          .b = GemmOperand{layer.weights, outputs, kGates * units}.transposed(),
                          .c = {layer.hidden_states, layer.batch, outputs},
                          .batch = layer.directions,
                          .wide_result = true,
                          .accumulate = true,
                          .workspace = gemm_workspace_});
  const auto unproject =
      layer.projects ? plan_gemm(context, {.dtype = layer.dtype,
                                           .a = {buffers_.projection_operand, layer.batch, outputs},
                                           .b = {layer.projection, outputs, units},
                                           .c = {buffers_.projection_sums, layer.batch, units},
                                           .batch = layer.directions,
                                           .wide_result = true,
                                           .workspace = gemm_workspace_})
                     : nullptr;

  for (Step step{layer, buffers_, layer.steps - 1}; step.step >= 0; --step.step) {
    if (layer.projects) {
      for_each(context, layer.dtype, ProjectionGradStep{step});
      unproject();
    }
    for_each(context, layer.dtype, CellGradStep{step});
    recur();
  }
}

}  // namespace hotlayers::recurrent
