#include "ops/lstm/stepwise.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <vector>

#include "core/gemm.h"
#include "ops/lstm/correlation.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"

namespace hotlayers::lstm_detail {
namespace {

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

/// Adds what a backward step passes back to the hidden state's gradient.
class PassBack {
 public:
  PassBack(const Context& context, const Recurrence& layer, const StepBuffers& buffers, int parts,
           std::span<std::byte> workspace)
      : context_(context), layer_(layer), partials_(buffers.sums), parts_(parts) {
    const int64_t gates = layer.recurrent_gates();
    const int64_t outputs = layer.padded_outputs();
    Gemm gemm{.dtype = layer.dtype,
              .a = {buffers.operand, layer.batch, gates},
              .b = GemmOperand{layer.weights, outputs, gates}.transposed(),
              .c = {layer.hidden_states, layer.batch, outputs},
              .batch = layer.directions,
              .wide_result = true,
              .accumulate = true,
              .workspace = workspace};
    if (parts == 1) {
      products_.emplace_back(context, gemm);
      return;
    }
    while (std::ssize(products_) < layer.directions) {
      products_.emplace_back(context, gemm.in_parts(parts, partials_));
      gemm.a.data = advance(gemm.a.data, layer.batch * gates, layer.dtype);
      gemm.b.data = advance(gemm.b.data, outputs * gates, layer.dtype);
    }
  }

  void run(int sequences) {
    const int64_t outputs = layer_.padded_outputs();
    void* to = layer_.hidden_states;
    for (StepProduct& product : products_) {
      product.run(sequences);
      if (parts_ == 1) return;
      for_each(context_, layer_.dtype,
               AddParts{partials_, parts_, sequences * outputs, to, true, layer_.batch * outputs});
      to = advance(to, layer_.batch * outputs, accumulator_type(layer_.dtype));
    }
  }

 private:
  const Context& context_;
  const Recurrence& layer_;
  void* partials_;
  int parts_;
  /// One for all the directions, or for the parts of each.
  std::vector<StepProduct> products_;
};

}  // namespace

Stepwise::Stepwise(Arena& arena, const Context& context, const Problem& problem, Pass pass,
                   const Config& config, const std::optional<Target>& target)
    : pass_(pass), config_(config) {
  const bool forward = pass == Pass::kForward;
  if (!forward && config.stepper == Stepper::kGemm) parts_ = backward_step_parts(problem);
  if (config_.stepper == Stepper::kCooperative && target) {
    cooperative_.emplace(problem, pass, config.columns, target->device);
  }
  const int64_t states = int64_t{problem.directions} * problem.batch;
  const int64_t outputs = problem.padded_outputs();
  const int64_t operand = states * (forward ? outputs : problem.recurrent_gates());
  // A projection takes the cells' units to the outputs, and the backward pass goes the other way.
  const int64_t projected = problem.projects ? states : 0;
  const int64_t units = problem.padded_units();
  int64_t sums = cooperative_ ? cooperative_->split.parts * states * outputs : 0;
  if (parts_ > 1) sums = parts_ * outputs * problem.batch;
  if (forward && config.stepper != Stepper::kFused) {
    const int few = problem.directions * std::min(problem.batch, kMostCooperativeSequences);
    sums = std::max(states * problem.recurrent_gates(),
                    problem.projects && target ? kMostParts * outputs * few : 0);
  }

  const DType wide = accumulator_type(problem.dtype);
  void* first = take(arena, operand, problem.dtype);
  const bool alternates = forward || config_.stepper == Stepper::kFused;
  buffers_ = {first, alternates ? take(arena, operand, problem.dtype) : first,
              take(arena, sums, wide),
              take(arena, projected * (forward ? units : outputs), problem.dtype),
              take(arena, projected * (forward ? outputs : units), wide)};
  if (forward || parts_ > 1) {
    gemm_workspace_ = take_gemm_workspace(arena, context, 0, 0);
  } else if (config.stepper == Stepper::kGemm) {
    gemm_workspace_ =
        take_gemm_workspace(arena, context, states * outputs, problem.recurrent_gates());
  }
}

void Stepwise::run(const Context& context, Recurrence layer) const {
  const bool forward = pass_ == Pass::kForward;
  if constexpr (kHasCuda) {
    if (config_.stepper != Stepper::kGemm) {
      const int index = forward ? 0 : layer.steps - 1;
      const Step first{layer, buffers_, index, layer.sequences_at(index)};
      if (forward) run_step<FirstOperand>(context, first);
      return cooperative_ ? cooperative_steps(context, first, pass_, *cooperative_)
                          : fused_steps(context, first, pass_, FusedTile::of(config_));
    }
  }
  // cuBLAS adds to the states where they lie, and could skip no sequence if they had an order.
  layer.lengths.order = nullptr;
  forward ? forward_by_gemms(context, layer) : backward_by_gemms(context, layer);
}

void Stepwise::forward_by_gemms(const Context& context, const Recurrence& layer) const {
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
  StepBuffers buffers = buffers_;
  buffers.previous = buffers.operand;
  auto recur =
      product(buffers.operand, layer.weights, buffers.sums, outputs, layer.recurrent_gates());
  auto project = product(buffers.projection_operand, layer.projection, buffers.projection_sums,
                         units, outputs);

  for (int index = 0; index < layer.steps; ++index) {
    const Step step{layer, buffers, index, layer.sequences_at(index)};
    if (index == 0) run_step<FirstOperand>(context, step);
    recur.run(step.sequences);
    run_step<CellStep>(context, step);
    if (!layer.projects) continue;
    project.run(step.sequences);
    run_step<ProjectionStep>(context, step);
  }
}

void Stepwise::backward_by_gemms(const Context& context, const Recurrence& layer) const {
  const int units = layer.padded_units();
  const int outputs = layer.padded_outputs();
  PassBack recur(context, layer, buffers_, parts_, gemm_workspace_);
  StepProduct unproject(context, {.dtype = layer.dtype,
                                  .a = {buffers_.projection_operand, layer.batch, outputs},
                                  .b = GemmOperand{layer.projection, units, outputs}.transposed(),
                                  .c = {buffers_.projection_sums, layer.batch, units},
                                  .batch = layer.directions,
                                  .wide_result = true,
                                  .workspace = gemm_workspace_});

  // The product reaches sequences that have not joined yet, and must add nothing to their state.
  if (layer.lengths.of_sequences != nullptr) {
    fill_states(context, layer, layer.recurrent_gates(), {buffers_.operand}, {});
  }
  for (int index = layer.steps - 1; index >= 0; --index) {
    const Step step{layer, buffers_, index, layer.sequences_at(index)};
    if (layer.projects) {
      run_step<ProjectionGradStep>(context, step);
      unproject.run(step.sequences);
    }
    run_step<CellGradStep>(context, step);
    recur.run(step.sequences);
  }
}

}  // namespace hotlayers::lstm_detail
