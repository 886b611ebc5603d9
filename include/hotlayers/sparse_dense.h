#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/sparse_map.h>
#include <hotlayers/tensor.h>

#include <cstddef>

// Between sparse rows and a dense tensor. `dense` is always [batch, spatial shape..., C], of any
// floating type and with any strides, so a channels-first tensor is a matter of strides.
// `features` is [capacity, C], of the same type. Where rows share a cell, the first owns it.

namespace hotlayers {

/// Copies each row to the cell that it owns. Other cells are left as they were, so zero them first.
HOTLAYERS_API void scatter_to_dense(const Context& context, const SparseSites& sites,
                                    const ConstTensorView& features, const TensorView& dense,
                                    SparseStatus* status);

/// Copies to each row the cell that it owns, and zeroes the other rows, those past the count too.
/// This and scatter_to_dense are each other's gradient.
HOTLAYERS_API void gather_from_dense(const Context& context, const SparseSites& sites,
                                     const ConstTensorView& dense, const TensorView& features,
                                     SparseStatus* status);

/// For scatter_to_dense and gather_from_dense.
HOTLAYERS_API size_t sparse_dense_workspace(const Context& context, const Dims& dense_shape,
                                            int64_t rows);

/// Writes the cells that have a channel other than zero, in ascending order, to `indices`: int32 or
/// int64 [capacity, 1 + axes]. Rows past the count are left as they were.
HOTLAYERS_API void find_dense_sites(const Context& context, const ConstTensorView& dense,
                                    const TensorView& indices, SparseStatus* status);
HOTLAYERS_API size_t find_dense_sites_workspace(const Context& context, const Dims& dense_shape);

}  // namespace hotlayers
