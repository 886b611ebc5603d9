#pragma once

#include <hotlayers/sparse_conv.h>

#include <optional>
#include <vector>

#include "core/check.h"
#include "gpu/gather_gemm/parameters.h"

namespace hotlayers::sparse {

inline constexpr int64_t kMaxChannels = 1 << 19;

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

/// Rows in 8 bits. Those that a convolution reads are padded as int8::kRowMultiple says. Those that
/// it writes start at a multiple of gpu::kColumnMultiple, and have room for as many columns.
struct Int8Rows {
  TensorView rows;
  ConstTensorView amax;
};

/// What a convolution in 8 bits has besides. Its features and its residual may each be floats, or
/// in 8 bits already.
struct Int8Task {
  Quantization amax;
  /// Given if the residual is in 8 bits.
  std::optional<ConstTensorView> residual_amax;
  /// Receives the result, at the scale of the layers that will read it.
  std::optional<Int8Rows> output;
  /// Otherwise the task's own output gives only a shape and a type.
  bool writes_floats = true;
};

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
  /// It follows from the sums, and needs no launch of its own.
  std::optional<BatchNormCoefficientsArgs> coefficients;
  /// The name that a profiler shows.
  const char* name = "sparse_conv";
  std::optional<Int8Task> int8;

  static ConvTask of(const SparseConvArgs& args) {
    ConvTask task{args.map,       args.features, by_group(args.weight, args.groups),
                  args.output,    args.scale,    args.shift,
                  args.residual,  args.relu,     args.sums,
                  args.batch_norm};
    if (args.quantization) task.int8 = Int8Task{*args.quantization};
    return task;
  }

  /// The type in which it multiplies.
  DType operand_type() const { return int8 ? DType::kInt8 : features.dtype; }
};

/// Rounds a floating matrix to 8 bits. Both may have any strides.
struct QuantizeTask {
  ConstTensorView input;
  Int8Rows output;
  /// The rows in use, on the device. Null means all of them.
  const int32_t* count = nullptr;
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

/// For a checked weight.
void check_quantization(const Check& check, const Quantization& amax,
                        const ConstTensorView& weight);

void check_conv(const Check& check, const SparseConvArgs& args);

/// The input gradient is a convolution of the output's, by the transposed weight. If the reversal
/// merges, the task's features are still to be replaced.
ConvTask input_grad_task(const SparseConvBackwardArgs& args, const TensorView& features_grad);

/// These pick the backend and the config.
size_t conv_workspace(const Context& context, const ConvTask& task);
void run_conv(const Context& context, const ConvTask& task);
void run_quantize(const Context& context, const QuantizeTask& task);
size_t weight_grad_workspace(const Context& context, const WeightGradTask& task);
void run_weight_grad(const Context& context, const WeightGradTask& task);

/// Convolutions whose parameters are packed together, before the first runs.
class ConvSequence {
 public:
  explicit ConvSequence(const Context& context) : context_(context) {}

  struct Added {
    size_t index;
    /// What it needs while it runs.
    size_t workspace;
  };
  Added add(const ConvTask& task);

  /// Places the packed parameters, which last until the last has run.
  void lay_out(Arena& arena);
  void pack() const;
  void run(size_t index, std::span<std::byte> workspace) const;

 private:
  struct Entry {
    ConvTask task;
    /// Without one, it runs as a call of its own.
    std::optional<gpu::GemmConfig> config;
    std::optional<gpu::PackedParameters> packed;
  };

  Context context_;
  std::vector<Entry> entries_;
};

}  // namespace hotlayers::sparse
