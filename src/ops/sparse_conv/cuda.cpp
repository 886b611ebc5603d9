#include <optional>

#include "core/workspace.h"
#include "gpu/aligned_rows.h"
#include "gpu/column_sums.h"
#include "gpu/gather_gemm/parameters.h"
#include "gpu/runtime.h"
#include "ops/sparse_conv/backends.h"

namespace hotlayers::sparse {
namespace {

using gpu::AlignedMatrix;
using gpu::GemmConfig;

gpu::GemmParameters parameters_of(const ConvTask& task) {
  return {task.weight, task.scale, task.shift, task.batch_norm};
}

struct Scratch {
  gpu::PackedParameters packed;
  AlignedMatrix features, output;
  std::optional<AlignedMatrix> residual;
  gpu::PartialMoments partials;

  Scratch(Arena& arena, const ConvTask& task, const GemmConfig& config)
      : packed(arena, parameters_of(task), task.features.dtype, config),
        features(arena, task.features),
        output(arena, task.output) {
    if (task.residual) residual.emplace(arena, *task.residual);
    if (task.sums) {
      const int64_t shares =
          ceil_div(task.map.shape.output_rows, config.tile_rows) * config.warps_per_tile();
      partials = {arena, shares, packed.padded_columns(), packed.dtype};
    }
  }
};

GemmLaunch plan_launch(const ConvTask& task, const Scratch& scratch) {
  const gpu::PackedParameters& packed = scratch.packed;
  const AlignedMatrix* residual = scratch.residual ? &*scratch.residual : nullptr;
  return {
      packed.config, packed.dtype, GatherTable(task.map), packed.operands(scratch.features),
      packed.complete(gpu::Epilogue::of(scratch.output, residual, scratch.partials, task.relu))};
}

void launch_gemm(const Context& context, const GemmLaunch& gemm) {
  switch (gemm.config.kernel) {
    case GemmConfig::Kernel::kResident:
      return launch_resident(context, gemm);
    case GemmConfig::Kernel::kStreamed:
      return launch_streamed(context, gemm);
    case GemmConfig::Kernel::kHopper:
      return launch_hopper(context, gemm);
  }
}

}  // namespace

size_t conv_cuda_workspace(const ConvTask& task, const GemmConfig& config) {
  return measure<Scratch>(task, config);
}

void conv_cuda(const Context& context, const ConvTask& task, const GemmConfig& config) {
  const gpu::OperatorScope scope(context, task.name);
  Arena arena(context.workspace);
  const Scratch scratch(arena, task, config);
  const GemmLaunch gemm = plan_launch(task, scratch);

  if (gemm.tiles() > 0) {
    scratch.packed.pack(context, parameters_of(task));
    scratch.features.load(context);
    if (scratch.residual) scratch.residual->load(context);
    launch_gemm(context, gemm);
    scratch.output.store(context, gemm.table.count);
  }
  if (task.sums) {
    gpu::finish_column_sums(context, scratch.partials, *task.sums,
                            {gemm.table.count, config.tile_rows, config.warps_per_tile()});
  }
}

}  // namespace hotlayers::sparse
