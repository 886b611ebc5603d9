#pragma once

#include <hotlayers/sparse_conv.h>

#include <optional>

#include "core/check.h"

namespace hotlayers::sparse {

/// A weight of [taps, Cin / groups, Cout] as [taps, groups, Cin / groups, Cout / groups], in which
/// form a transpose is a swap of strides.
template <class Void>
BasicTensorView<Void> by_group(BasicTensorView<Void> weight, int64_t groups) {
  const Dims shape = weight.shape;
  const Dims strides = weight.strides;
  weight.shape = {shape[0], groups, shape[1], shape[2] / groups};
  weight.strides = {strides[0], shape[2] / groups * strides[2], strides[1], strides[2]};
  return weight;
}

/// A checked convolution: a forward pass, or an input gradient.
struct ConvTask {
  SparseMap map;
  ConstTensorView features;
  /// See by_group.
  ConstTensorView weight;
  TensorView output;
  std::optional<ConstTensorView> scale, shift, residual;
  bool relu = false;
  std::optional<TensorView> sums;
  std::optional<FrozenBatchNorm> batch_norm;
  /// In a profile.
  const char* name = "sparse_conv";

  static ConvTask of(const SparseConvArgs& args) {
    return {args.map,       args.features, by_group(args.weight, args.groups),
            args.output,    args.scale,    args.shift,
            args.residual,  args.relu,     args.sums,
            args.batch_norm};
  }
};

/// A checked weight gradient.
struct WeightGradTask {
  SparseMap map;
  ConstTensorView features, output_grad;
  /// See by_group.
  TensorView weight_grad;
};

/// Checks a layer's map, features, weight and groups.
void check_layer(const Check& check, const SparseMap& map, const ConstTensorView& features,
                 const ConstTensorView& weight, int64_t groups);

/// These pick the backend and the config.
size_t conv_workspace(const Context& context, const ConvTask& task);
void run_conv(const Context& context, const ConvTask& task);

}  // namespace hotlayers::sparse
