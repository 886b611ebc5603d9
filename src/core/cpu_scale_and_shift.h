#pragma once

#include <hotlayers/batch_norm.h>

#include "core/batch_norm_formulas.h"
#include "core/cpu_types.h"

namespace hotlayers::cpu {

/// Each output channel's scale and shift, with the convolution's batch norm folded in.
template <class Float>
struct ScaleAndShift {
  Row<Float> scale, shift;

  /// `layer` has an optional `scale`, `shift` and `batch_norm`.
  template <class Layer>
  ScaleAndShift(const Layer& layer, int64_t channels)
      : scale(load_columns<Float>(layer.scale, channels, 1)),
        shift(load_columns<Float>(layer.shift, channels, 0)) {
    if (!layer.batch_norm) return;
    const FrozenBatchNorm& norm = *layer.batch_norm;
    for (int64_t i = 0; i < channels; ++i) {
      batch_norm::fold(
          {load_column(norm.running_mean, i, 0), load_column(norm.running_variance, i, 1)},
          load_column(norm.weight, i, 1), load_column(norm.bias, i, 0), norm.epsilon, scale[i],
          shift[i]);
    }
  }
};

}  // namespace hotlayers::cpu
