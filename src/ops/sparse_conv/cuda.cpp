#include <optional>

#include "core/workspace.h"
#include "gpu/aligned_matrix.h"
#include "gpu/copy_matrix.h"
#include "gpu/gather_gemm/column_sums.h"
#include "gpu/gather_gemm/parameters.h"
#include "gpu/runtime.h"
#include "ops/sparse_conv/backends.h"

namespace hotlayers::sparse {
namespace {

using gpu::AlignedMatrix;
using gpu::GemmConfig;

gpu::GemmParameters parameters_of(const SparseConvArgs& args) {
  return {args.weight, args.groups, args.scale, args.shift};
}

struct Scratch {
  gpu::PackedParameters packed;
  AlignedMatrix features, output;
  std::optional<AlignedMatrix> residual;
  std::byte* partial_sums = nullptr;

  Scratch(Arena& arena, const SparseConvArgs& args, const GemmConfig& config)
      : packed(arena, parameters_of(args), args.features.dtype, config),
        features(arena, args.features),
        output(arena, args.output) {
    if (args.residual) residual.emplace(arena, *args.residual);
    if (args.sums) {
      const int64_t shares =
          ceil_div(args.map.shape.output_rows, config.tile_rows) * config.warps_per_tile();
      partial_sums =
          arena.take(shares * 2 * packed.padded_columns() * gpu::accumulator_size(packed.dtype));
    }
  }
};

GemmLaunch plan_launch(const SparseConvArgs& args, const Scratch& scratch) {
  const gpu::PackedParameters& packed = scratch.packed;
  const int element_bytes = size_of(packed.dtype);
  return {packed.config,
          packed.dtype,
          GatherTable(args.map),
          {.input = static_cast<const std::byte*>(scratch.features.view.data),
           .input_pitch = scratch.features.stride() * element_bytes,
           .input_bytes = scratch.features.columns() * element_bytes,
           .weights = packed.weights,
           .steps_per_tap = packed.steps_per_tap,
           .column_tiles = packed.column_tiles,
           .claimed_tiles = packed.claimed_tiles},
          {.output = scratch.output.view.data,
           .residual = scratch.residual ? scratch.residual->view.data : nullptr,
           .output_stride = scratch.output.stride(),
           .residual_stride = scratch.residual ? scratch.residual->stride() : 0,
           .columns = scratch.output.columns(),
           .scale_and_shift = args.scale || args.shift ? packed.scale_and_shift : nullptr,
           .partial_sums = scratch.partial_sums,
           .padded_columns = packed.padded_columns(),
           .relu = args.relu}};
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

size_t conv_cuda_workspace(const SparseConvArgs& args, const GemmConfig& config) {
  return measure<Scratch>(args, config);
}

void conv_cuda(const Context& context, const SparseConvArgs& args, const GemmConfig& config) {
  const gpu::OperatorScope scope(context, "hotlayers::sparse_conv");
  Arena arena(context.workspace);
  const Scratch scratch(arena, args, config);
  const GemmLaunch gemm = plan_launch(args, scratch);

  if (gemm.tiles() > 0) {
    scratch.packed.pack(context, parameters_of(args));
    if (scratch.features.is_stand_in) {
      gpu::copy_matrix(context, args.features, scratch.features.view);
    }
    if (args.residual && scratch.residual && scratch.residual->is_stand_in) {
      gpu::copy_matrix(context, *args.residual, scratch.residual->view);
    }
    launch_gemm(context, gemm);
    if (scratch.output.is_stand_in) {
      gpu::copy_matrix(context, scratch.output.view, args.output, gemm.table.count);
    }
  }
  if (args.sums) {
    gpu::finish_column_sums(context, gemm.epilogue, config, gemm.dtype, gemm.table.count,
                            *args.sums);
  }
}

}  // namespace hotlayers::sparse
