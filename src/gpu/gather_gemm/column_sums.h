#pragma once

#include <hotlayers/context.h>
#include <hotlayers/tensor.h>

#include "gpu/gather_gemm/config.h"
#include "gpu/gather_gemm/operands.h"

namespace hotlayers::gpu {

/// Adds up the partial sums that `epilogue` left for `*rows` rows of `dtype`, in a fixed order.
/// `sums` is float64 [2, columns].
void finish_column_sums(const Context& context, const Epilogue& epilogue, const GemmConfig& config,
                        DType dtype, const int32_t* rows, const TensorView& sums);

}  // namespace hotlayers::gpu
