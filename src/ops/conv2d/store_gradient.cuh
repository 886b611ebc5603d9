#pragma once

#include "gpu/types.cuh"
#include "ops/conv2d/staging.h"

namespace hotlayers::conv {

/// Rounds the sums of neighbouring inputs, and writes those that the caller's weight has.
template <class Result, class Sum>
__device__ void store_gradient(const WeightLayout& layout, Result* gradient, int output, int tap,
                               int input,
                               const gpu::Vector<Sum, WeightLayout::kVectorWidth>& sums) {
  gpu::Vector<Result, WeightLayout::kVectorWidth> rounded;
#pragma unroll
  for (int i = 0; i < WeightLayout::kVectorWidth; ++i) rounded[i] = static_cast<Result>(sums[i]);
  layout.for_each_piece(output, tap, input, [&](int64_t at, int i, auto size) {
    gpu::Vector<Result, size>::load(&rounded[i]).store(gradient + at);
  });
}

}  // namespace hotlayers::conv
