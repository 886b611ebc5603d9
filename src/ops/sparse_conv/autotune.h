#pragma once

#include <hotlayers/sparse_conv.h>

#include "gpu/gather_gemm/config.h"

namespace hotlayers::sparse {

/// The fastest config for problems like this one. The first call of its kind runs them all.
gpu::GemmConfig autotuned_config(const Context& context, const SparseConvArgs& args);

}  // namespace hotlayers::sparse
