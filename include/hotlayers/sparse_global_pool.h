#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/sparse_map.h>
#include <hotlayers/sparse_pool.h>
#include <hotlayers/tensor.h>

#include <cstddef>

namespace hotlayers {

/// Reduces the rows of each sample, which may come in any order, to one. A sample without rows
/// gives 0. Every row counts, whether or not it shares its cell. Views may have any strides.
struct SparseGlobalPool {
  /// For kMax, a NaN is the greatest value, and of tied rows the first gets the gradient.
  Pooling pooling = Pooling::kMax;
  int64_t batch_size = 1;
  Dims spatial_shape;
  SparseSites sites;
  /// int32 [batch_size, C], which the forward pass writes and the backward pass reads: the row of
  /// each maximum or -1, or the number of rows in each average.
  TensorView sources;
};

/// `features` is [capacity, C], of any floating type, and `output` is [batch_size, C], of the same.
HOTLAYERS_API void sparse_global_pool(const Context& context, const SparseGlobalPool& pool,
                                      const ConstTensorView& features, const TensorView& output,
                                      SparseStatus* status);

/// Reads no data, so the pointers may be null.
HOTLAYERS_API size_t sparse_global_pool_workspace(const Context& context,
                                                  const SparseGlobalPool& pool,
                                                  const ConstTensorView& features);

/// Rows outside the grid or past the count get zeros. It needs no workspace.
HOTLAYERS_API void sparse_global_pool_backward(const Context& context, const SparseGlobalPool& pool,
                                               const ConstTensorView& output_grad,
                                               const TensorView& features_grad);

}  // namespace hotlayers
