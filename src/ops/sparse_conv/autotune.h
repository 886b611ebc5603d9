#pragma once

#include "gpu/gather_gemm/config.h"
#include "ops/sparse_conv/task.h"

namespace hotlayers::sparse {

/// The fastest config for problems like this one. The first call of its kind runs them all.
gpu::GemmConfig autotuned_config(const Context& context, const ConvTask& task);

}  // namespace hotlayers::sparse
