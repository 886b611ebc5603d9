#include "ops/lstm/time_loop.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <tuple>

#include "core/gemm.h"
#include "core/tuning_cache.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"

namespace hotlayers::lstm_detail {
namespace {

/// The CPU has none.
std::optional<Target> target_of([[maybe_unused]] const Context& context) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return Target{stream_facts(context), context.allow_tf32, context.portable};
    }
  }
  return std::nullopt;
}

/// The rules weigh up to three hundred plans, and a call asks up to three times. A packed batch's
/// choice depends on all its lengths, which seldom come again.
Config cached_config(const Problem& problem, Pass pass, const Target& target) {
  if (problem.is_packed) return choose_config(problem, pass, target);
  const std::tuple key(problem.steps, problem.batch, problem.inputs, problem.units, problem.outputs,
                       problem.layers, problem.directions, problem.dtype, problem.projects,
                       problem.reverse_only, problem.has_device_lengths, pass, target.allow_tf32,
                       target.portable, target.device.multiprocessors,
                       target.device.resident_clusters, target.device.shared_bytes_per_block);
  static TuningCache<std::decay_t<decltype(key)>, Config> cache;
  const std::optional<Config> found = cache.find(key);
  return found ? *found : cache.insert(key, choose_config(problem, pass, target));
}

Config config_of(const Context& context, const Problem& problem, Pass pass,
                 const std::optional<Config>& forced) {
  if (forced) return *forced;
  const std::optional<Target> target = target_of(context);
  return target ? cached_config(problem, pass, *target) : Config{};
}

/// A step has few cells, so a GPU gives each a thread. The CPU takes a vector of them at a time.
template <template <int> class Work>
void run_step(const Context& context, const Step& step) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) return for_each_cuda(context, step.layer.dtype, Work<1>{step});
  }
  for_each_cpu(step.layer.dtype, Work<kVectorWidth>{step});
}

/// A step's product for the first sequences of each direction. Planning one takes as long as a
/// step, so it may take up to a quarter more sequences than it is asked for.
class StepProduct {
 public:
  StepProduct(const Context& context, const Gemm& whole) : context_(context), gemm_(whole) {}

  void run(int sequences) {
    const auto granule = std::max<int64_t>(std::bit_floor<unsigned>(sequences) / 4, 1);
    const int64_t rows = std::min(round_up(int64_t{sequences}, granule), batch_);
    if (!planned_ || rows != gemm_.a.rows) {
      gemm_.a.rows = gemm_.c.rows = rows;
      planned_ = plan_gemm(context_, gemm_);
    }
    planned_();
  }

 private:
  const Context& context_;
  Gemm gemm_;
  int64_t batch_ = gemm_.a.rows;
  std::function<void()> planned_;
};

}  // namespace

TimeLoop::TimeLoop(Arena& arena, const Context& context, const Problem& whole, Pass pass,
                   const std::optional<Config>& forced)
    : pass_(pass),
      config_(config_of(context, whole, pass, forced)),
      window_(
          std::max(std::min(config_.overlap > 1 ? config_.window : whole.steps, whole.steps), 1)),
      products_(arena, context, whole, pass, config_.gathers) {
  if (config_.folds) folded_.emplace(arena, products_, whole, pass, config_.overlap);
  const Problem problem = config_.folds ? whole.without_projection() : whole;
  const auto target = config_.scope == Scope::kStepwise ? std::nullopt : target_of(context);
  if (target) {
    ring_ = arena.take(persistent_.emplace(problem, pass, config_, *target).ring_bytes());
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

size_t TimeLoop::most_forward_bytes(const Context& context, const Problem& problem,
                                    const std::optional<Config>& forced) {
  const Config stepwise{.gathers = may_gather(problem)};
  Arena persistent;
  const RowProducts products(persistent, context, problem, Pass::kForward, stepwise.gathers);
  if (const std::optional<Target> target = target_of(context)) {
    persistent.take(most_ring_bytes(problem, target->device));
    if (may_fold(problem)) {
      persistent.take_span(
          measure<FoldedProjection>(products, problem, Pass::kForward, most_overlap(problem)));
    }
  }
  return std::max(persistent.bytes_needed(),
                  measure<TimeLoop>(context, problem, Pass::kForward, forced.value_or(stepwise)));
}

void TimeLoop::run(const Context& context, const Wave& stack,
                   const std::function<void(Recurrence&)>& enter,
                   const std::function<void(const Recurrence&)>& leave) const {
  for (const Recurrence& layer : stack) {
    if (folded_) folded_->fold(context, layer);
  }
  const int steps = stack.layers[0].steps;
  // The backward pass's buffers hold no more than a window, even for a layer that is left over.
  const int window = stack.size == 1 && pass_ == Pass::kForward ? steps : window_;
  const int windows = ceil_div(steps, window);
  const bool descends = stack.layers[0].reverse_only != (pass_ == Pass::kBackward);
  for (int lead = 0; lead < windows + stack.size - 1; ++lead) {
    Wave wave;
    for (int i = std::max(lead - windows + 1, 0); i < std::min(lead + 1, stack.size); ++i) {
      const int first = (descends ? windows - 1 - (lead - i) : lead - i) * window;
      Recurrence part = stack.layers.at(i).window(first, first + std::min(window, steps - first));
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
  for (const Recurrence& layer : wave) {
    pass_ == Pass::kForward ? step_forward(context, layer) : step_backward(context, layer);
  }
}

void TimeLoop::step_forward(const Context& context, const Recurrence& layer) const {
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  const auto product = [&](void* operand, void* weights, void* sums, int depth, int width) {
    return StepProduct(context, {.dtype = layer.dtype,
                                 .a = {operand, layer.batch, depth},
                                 .b = GemmOperand{weights, width, depth}.transposed(),
                                 .c = {sums, layer.batch, width},
                                 .batch = layer.directions,
                                 .wide_result = true,
                                 .workspace = gemm_workspace_});
  };
  auto recur = product(buffers_.operand, layer.weights, buffers_.sums, outputs, kGates * units);
  auto project = product(buffers_.projection_operand, layer.projection, buffers_.projection_sums,
                         units, outputs);

  fill_states(context, layer, outputs, {buffers_.operand}, {layer.hidden_states, true});
  for (int index = 0; index < layer.steps; ++index) {
    const Step step{layer, buffers_, index};
    if constexpr (kHasCuda) {
      if (context.device.is_cuda() && takes_projected_step(layer, step.sequences)) {
        projected_step(context, step);
        continue;
      }
    }
    recur.run(step.sequences);
    layer.is_gru ? run_step<GruStep>(context, step) : run_step<LstmStep>(context, step);
    if (!layer.projects) continue;
    project.run(step.sequences);
    run_step<ProjectionStep>(context, step);
  }
}

void TimeLoop::step_backward(const Context& context, const Recurrence& layer) const {
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  StepProduct recur(context, {.dtype = layer.dtype,
                              .a = {buffers_.operand, layer.batch, kGates * units},
                              .b = GemmOperand{layer.weights, outputs, kGates * units}.transposed(),
                              .c = {layer.hidden_states, layer.batch, outputs},
                              .batch = layer.directions,
                              .wide_result = true,
                              .accumulate = true,
                              .workspace = gemm_workspace_});
  StepProduct unproject(context, {.dtype = layer.dtype,
                                  .a = {buffers_.projection_operand, layer.batch, outputs},
                                  .b = GemmOperand{layer.projection, units, outputs}.transposed(),
                                  .c = {buffers_.projection_sums, layer.batch, units},
                                  .batch = layer.directions,
                                  .wide_result = true,
                                  .workspace = gemm_workspace_});

  const auto step_cells = [&](const Step& step) {
    if constexpr (kHasCuda) {
      if (context.device.is_cuda() && takes_projected_step(layer, step.sequences)) {
        return projected_grad_step(context, step);
      }
    }
    if (layer.projects) unproject.run(step.sequences);
    layer.is_gru ? run_step<GruGradStep>(context, step) : run_step<LstmGradStep>(context, step);
  };

  // The product may reach sequences that have not joined yet, and must add nothing to their state.
  if (layer.is_packed) fill_states(context, layer, kGates * units, {buffers_.operand}, {});
  for (int index = layer.steps - 1; index >= 0; --index) {
    const Step step{layer, buffers_, index};
    if (layer.projects) run_step<ProjectionGradStep>(context, step);
    step_cells(step);
    recur.run(step.sequences);
  }
}

}  // namespace hotlayers::lstm_detail
