#pragma once

#include <hotlayers/sparse_conv.h>

#include "core/gather_table.h"
#include "gpu/gather_gemm/config.h"
#include "gpu/gather_gemm/operands.h"

namespace hotlayers::sparse {

void conv_cpu(const SparseConvArgs& args);

size_t conv_cuda_workspace(const SparseConvArgs& args, const gpu::GemmConfig& config);
void conv_cuda(const Context& context, const SparseConvArgs& args, const gpu::GemmConfig& config);

/// One launch of a gather-GEMM over a sparse map.
struct GemmLaunch {
  gpu::GemmConfig config;
  DType dtype;
  GatherTable table;
  gpu::GemmOperands operands;
  gpu::Epilogue epilogue;

  int64_t tiles() const { return table.slots() / config.tile_rows * operands.column_tiles; }
  int shared_bytes() const { return static_cast<int>(config.shared_bytes(table.taps)); }
};

// A file each, so that they compile in parallel and only the last needs sm_90a.
void launch_resident(const Context& context, const GemmLaunch& gemm);
void launch_streamed(const Context& context, const GemmLaunch& gemm);
void launch_hopper(const Context& context, const GemmLaunch& gemm);

}  // namespace hotlayers::sparse
