#pragma once

#include <hotlayers/batch_norm.h>

#include "core/batch_norm_formulas.h"
#include "gpu/types.cuh"

namespace hotlayers::gpu {

/// What a convolution does to each output channel's sum, with its batch norm folded in.
class ScaleAndShift {
 public:
  template <class Sum>
  struct Column {
    Sum scale, shift;
  };

  /// `layer` has an optional `scale`, `shift` and `batch_norm`.
  template <class Layer>
  static ScaleAndShift of(const Layer& layer) {
    return {layer.scale, layer.shift, layer.batch_norm.value_or(FrozenBatchNorm{})};
  }

  __device__ bool is_identity() const {
    return scale_.values.data == nullptr && shift_.values.data == nullptr && !has_norm();
  }

  template <class Sum>
  __device__ Column<Sum> load(int column) const {
    Column<Sum> own{scale_.load(column, Sum{1}), shift_.load(column, Sum{0})};
    if (has_norm()) {
      batch_norm::fold({mean_.load(column, 0.0), variance_.load(column, 1.0)},
                       weight_.load(column, 1.0), bias_.load(column, 0.0), epsilon_, own.scale,
                       own.shift);
    }
    return own;
  }

 private:
  ScaleAndShift(const std::optional<ConstTensorView>& scale,
                const std::optional<ConstTensorView>& shift, const FrozenBatchNorm& norm)
      : scale_(scale),
        shift_(shift),
        mean_(norm.running_mean),
        variance_(norm.running_variance),
        weight_(norm.weight),
        bias_(norm.bias),
        epsilon_(norm.epsilon) {}

  __device__ bool has_norm() const { return mean_.values.data != nullptr; }

  PerColumn scale_, shift_, mean_, variance_, weight_, bias_;
  double epsilon_;
};

}  // namespace hotlayers::gpu
