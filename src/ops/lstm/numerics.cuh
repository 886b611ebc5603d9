#pragma once

#include "core/common.h"
#include "gpu/mma.cuh"
#include "gpu/types.cuh"

namespace hotlayers::lstm_detail {

/// For the kernels that are not persistent. See cell.h.
template <class T>
struct GpuNumerics {
  using Element = T;
  using Real = gpu::Accumulator<T>;

  HOTLAYERS_HOST_DEVICE static Real tanh(Real x) { return ::tanh(x); }
};

template <class Math>
struct PersistentNumerics {
  using Element = typename Math::Element;
  using Real = float;

  HOTLAYERS_HOST_DEVICE static float tanh(float x) {
#ifdef __CUDA_ARCH__
    // Its error is below the rounding of 16-bit and TF32 operands.
    if constexpr (!std::is_same_v<Math, gpu::Float32Math>) {
      asm("tanh.approx.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
    return tanhf(x);
  }
};

}  // namespace hotlayers::lstm_detail
