#pragma once

#include "gpu/gather_gemm/parameters.h"
#include "ops/conv2d/staging.h"
#include "ops/conv2d/tuning.h"

namespace hotlayers::conv {

/// The memory of a forward pass or an input gradient.
struct ConvBuffers {
  AlignedImages source, target;
  std::optional<AlignedImages> residual;
  AlignedWeight weight;
  gpu::PartialMoments partials;
  /// For the portable kernel.
  gpu::GemmParameters parameters;
  std::optional<gpu::PackedParameters> packed;

  ConvBuffers(Arena& arena, const ConvTask& task, const ConvPlan& plan);

  /// It leaves out the scale and the shift, which each path reads in its own way.
  gpu::Epilogue epilogue(const ConvTask& task) const;
};

struct WeightGradBuffers {
  AlignedImages input, output_grad;
  /// Accumulators. See GradSplit.
  void* partials;

  WeightGradBuffers(Arena& arena, const WeightGradTask& task, const WeightGradPlan& plan);
};

struct PointwiseBuffers {
  AlignedImages input, output_grad, input_grad;
  std::optional<AlignedImages> output;
  AlignedWeight weight;
  float* partials;

  PointwiseBuffers(Arena& arena, const PointwiseTask& task, const PointwisePlan& plan);
};

// A file each, so that they compile in parallel and only some need sm_90a.
void launch_portable(const Context& context, const ConvTask& task, const ConvPlan& plan,
                     const ConvBuffers& buffers);
HOTLAYERS_HOPPER_ONLY void launch_hopper(const Context& context, const ConvTask& task,
                                         const ConvPlan& plan, const ConvBuffers& buffers);
void launch_portable(const Context& context, const WeightGradPlan& plan,
                     const WeightGradBuffers& buffers);
HOTLAYERS_HOPPER_ONLY void launch_hopper(const Context& context, const WeightGradPlan& plan,
                                         const WeightGradBuffers& buffers);
HOTLAYERS_HOPPER_ONLY void launch_halo(const Context& context, const WeightGradTask& task,
                                       const WeightGradPlan& plan,
                                       const WeightGradBuffers& buffers);
HOTLAYERS_HOPPER_ONLY void launch_hopper(const Context& context, const PointwiseTask& task,
                                         const PointwisePlan& plan,
                                         const PointwiseBuffers& buffers);

void add_partials(const Context& context, const TensorView& weight_grad, const Problem& problem,
                  const GradSplit& split, const void* partials);

}  // namespace hotlayers::conv
