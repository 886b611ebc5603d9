#pragma once

#include <hotlayers/context.h>
#include <hotlayers/tensor.h>

#include <cstdint>

namespace hotlayers::gpu {

/// Copies between floating matrices of one type and any strides. Columns that `from` lacks become
/// zero. `rows`, if not null, is a count on the device past which nothing is written.
void copy_matrix(const Context& context, const ConstTensorView& from, const TensorView& to,
                 const int32_t* rows = nullptr);

}  // namespace hotlayers::gpu
