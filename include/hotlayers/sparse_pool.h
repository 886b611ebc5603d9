#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/sparse_map.h>
#include <hotlayers/tensor.h>

namespace hotlayers {

enum class Pooling { kMax, kAverage };

/// Pools the inputs that each output reads. Empty cells do not count, and an output that reads none
/// is zero. Neither pass needs a workspace.
struct SparsePoolArgs {
  SparseMap map;
  Pooling pooling = Pooling::kMax;
  /// [input_rows, C], of any floating type and strides.
  ConstTensorView features;
  /// [output_rows, C].
  TensorView output;
  /// For kMax: the maximum starts from zero, as spconv's does.
  bool relu = false;
};

HOTLAYERS_API void sparse_pool(const Context& context, const SparsePoolArgs& args);

struct SparsePoolBackwardArgs {
  SparseMap map;
  Pooling pooling = Pooling::kMax;
  /// Read only for kMax. Every input that equals its output gets the whole gradient.
  ConstTensorView features;
  ConstTensorView output;
  ConstTensorView output_grad;
  /// From reverse_sparse_map.
  SparseMap reversed;

  TensorView features_grad;
};

HOTLAYERS_API void sparse_pool_backward(const Context& context, const SparsePoolBackwardArgs& args);

}  // namespace hotlayers
