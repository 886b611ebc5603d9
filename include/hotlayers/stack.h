#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/tensor.h>

#include <cstdint>
#include <span>

// Tensors of one shape and type along a new axis, which counts from the end if it is negative.
// Views may have any strides and type. Neither operator needs a workspace. The pointers travel as
// kernel arguments, so the span need not outlive the call, even under stream capture.

namespace hotlayers {

/// The shape of the output. Reads no data, so the pointers may be null.
HOTLAYERS_API Dims stack_output_shape(std::span<const ConstTensorView> inputs, int64_t axis);

HOTLAYERS_API void stack(const Context& context, std::span<const ConstTensorView> inputs,
                         int64_t axis, const TensorView& output);

/// The inverse of `stack`, and its gradient.
HOTLAYERS_API void unstack(const Context& context, const ConstTensorView& input, int64_t axis,
                           std::span<const TensorView> outputs);

}  // namespace hotlayers
