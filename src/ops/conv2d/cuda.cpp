#include "ops/conv2d/backends.h"
#include "ops/conv2d/launches.h"

namespace hotlayers::conv {
namespace {

/// Views the weight as [tap][one group][source channel][target channel].
ConstTensorView by_tap(const ConstTensorView& weight, const Problem& problem) {
  const int64_t by_output = weight.strides[0];
  return {weight.data,
          weight.dtype,
          weight.device,
          {problem.taps(), 1, problem.source_channels(), problem.target_channels()},
          {weight.strides[1], 0, problem.is_transposed() ? by_output : 1,
           problem.is_transposed() ? 1 : by_output}};
}

int64_t partial_bytes(const WeightGradPlan& plan) {
  if (!plan.leaves_partial_sums()) return 0;
  return plan.split.partial_offset(plan.split.blocks(), plan.split.tiles()) *
         size_of(accumulator_type(plan.problem.dtype));
}

}  // namespace

ConvBuffers::ConvBuffers(Arena& arena, const ConvTask& task, const ConvPlan& plan)
    : source(arena, task.args.input, task.args.prologue, Fold::of(task.problem)),
      target(arena, task.args.output),
      weight(arena, task.args.weight, task.problem),
      parameters{by_tap(weight.view(), plan.problem), task.args.scale, task.args.shift,
                 task.args.batch_norm} {
  const Problem& problem = plan.problem;
  if (task.args.residual) residual.emplace(arena, *task.args.residual);
  int shares = plan.pixel_blocks;
  int columns = target.columns;
  if (const auto* config = std::get_if<gpu::GemmConfig>(&plan.config)) {
    columns = packed.emplace(arena, parameters, problem.dtype, *config).padded_columns();
    shares = ceil_div(problem.output_pixels(), config->tile_rows) * config->warps_per_tile();
  }
  if (task.args.sums) partials = {arena, shares, columns, problem.dtype};
}

gpu::Epilogue ConvBuffers::epilogue(const ConvTask& task) const {
  return gpu::Epilogue::of(target, residual ? &*residual : nullptr, partials, task.args.relu);
}

WeightGradBuffers::WeightGradBuffers(Arena& arena, const WeightGradTask& task,
                                     const WeightGradPlan& plan)
    : input(arena, task.input, task.prologue, Fold::of(task.problem)),
      output_grad(arena, task.output_grad),
      partials(arena.take(partial_bytes(plan))) {}

PointwiseBuffers::PointwiseBuffers(Arena& arena, const PointwiseTask& task,
                                   const PointwisePlan& plan)
    : input(arena, task.args.input, task.args.prologue),
      output_grad(arena, task.args.output_grad),
      input_grad(arena, task.input_grad),
      weight(arena, task.args.weight, task.problem),
      partials(arena.take<float>(plan.split.partial_offset(plan.split.blocks(), 1))) {
  if (task.args.batch_norm) output.emplace(arena, task.args.batch_norm->input);
}

size_t cuda_workspace(const PointwiseTask& task, const PointwisePlan& plan) {
  return measure<PointwiseBuffers>(task, plan);
}

size_t cuda_workspace(const ConvTask& task, const ConvPlan& plan) {
  return measure<ConvBuffers>(task, plan);
}

size_t cuda_workspace(const WeightGradTask& task, const WeightGradPlan& plan) {
  return measure<WeightGradBuffers>(task, plan);
}

void run_cuda(const Context& context, const ConvTask& task, const ConvPlan& plan) {
  Arena arena(context.workspace);
  const ConvBuffers buffers(arena, task, plan);
  if (task.problem.images > 0) {
    buffers.source.load(context);
    buffers.weight.load(context);
    if (buffers.residual) buffers.residual->load(context);
    if (buffers.packed) {
      launch_portable(context, task, plan, buffers);
    } else {
      launch_hopper(context, task, plan, buffers);
    }
    buffers.target.store(context);
  }
  if (task.args.sums) gpu::finish_column_sums(context, buffers.partials, *task.args.sums);
}

void run_cuda(const Context& context, const WeightGradTask& task, const WeightGradPlan& plan) {
  Arena arena(context.workspace);
  const WeightGradBuffers buffers(arena, task, plan);
  buffers.input.load(context);
  buffers.output_grad.load(context);
  if (std::holds_alternative<HopperGradConfig>(plan.config)) {
    launch_hopper(context, plan, buffers);
  } else if (std::holds_alternative<HaloGradConfig>(plan.config)) {
    launch_halo(context, task, plan, buffers);
  } else {
    launch_portable(context, plan, buffers);
  }
  if (plan.leaves_partial_sums())
    add_partials(context, task.weight_grad, task.problem, plan.split, buffers.partials);
}

void run_cuda(const Context& context, const PointwiseTask& task, const PointwisePlan& plan) {
  Arena arena(context.workspace);
  const PointwiseBuffers buffers(arena, task, plan);
  buffers.input.load(context);
  buffers.output_grad.load(context);
  buffers.weight.load(context);
  if (buffers.output) buffers.output->load(context);
  if (task.args.accumulate) buffers.input_grad.load(context);
  launch_hopper(context, task, plan, buffers);
  add_partials(context, task.weight_grad, task.problem, plan.split, buffers.partials);
  buffers.input_grad.store(context);
}

}  // namespace hotlayers::conv
