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
struct SparseGlobalPoolArgs {
  SparseSites sites;
  int64_t batch_size = 1;
  Dims spatial_shape;
  /// For kMax, a NaN is the greatest value, and of tied rows the first gets the gradient.
  Pooling pooling = Pooling::kMax;
  /// [capacity, C], of any floating type.
  ConstTensorView features;
  /// [batch_size, C], of the same.
  TensorView output;
  /// int32 [batch_size, C]: receives the row of each maximum or -1, or the number of rows in each
  /// average.
  TensorView sources;
};

HOTLAYERS_API void sparse_global_pool(const Context& context, const SparseGlobalPoolArgs& args,
                                      SparseStatus* status);

/// Reads no data, so the pointers may be null.
HOTLAYERS_API size_t sparse_global_pool_workspace(const Context& context,
                                                  const SparseGlobalPoolArgs& args);

struct SparseGlobalPoolBackwardArgs {
  /// As in the forward pass.
  SparseSites sites;
  int64_t batch_size = 1;
  Dims spatial_shape;
  Pooling pooling = Pooling::kMax;
  ConstTensorView sources;
  ConstTensorView output_grad;

  /// Rows outside the grid or past the count get zeros.
  TensorView features_grad;
};

/// It needs no workspace.
HOTLAYERS_API void sparse_global_pool_backward(const Context& context,
                                               const SparseGlobalPoolBackwardArgs& args);

}  // namespace hotlayers
