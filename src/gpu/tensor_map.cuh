#pragma once

#include <cuda.h>
#include <hotlayers/tensor.h>

#include "gpu/barrier.cuh"
#include "gpu/wgmma.cuh"

// Copies by sm_90's tensor memory accelerator. Each brings a panel, as wgmma reads it. What lies
// outside the tensor comes as zeros.

namespace hotlayers::gpu {

/// A tensor map of [rows, taps, channels]. A panel comes from one tap. A load rounds float32
/// to TF32.
class MatrixMap {
 public:
  MatrixMap(const ConstTensorView& view, int panel_rows);

  /// The bytes count on `barrier`.
  __device__ void load(void* to, Barrier& barrier, int row, int tap, int channel) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
        "l"(&map_), "r"(shared_address(&barrier)), "r"(channel), "r"(tap), "r"(row)
        : "memory");
  }

  /// Joins this thread's open bulk group. If it `adds`, no other thread may touch these elements.
  __device__ void store(const void* from, int row, int tap, int channel, bool adds) const {
    using namespace cuda::ptx;
    const int32_t at[] = {channel, tap, row};
    if (adds) {
      cp_reduce_async_bulk_tensor(space_global, space_shared, op_add, &map_, at, from);
    } else {
      cp_async_bulk_tensor(space_global, space_shared, &map_, at, from);
    }
  }

 private:
  CUtensorMap map_;
};

/// An im2col tensor map of [images, height, width, channels]. A panel's rows are the pixels that
/// one tap sees from consecutive positions of a window, which run on into the next line and the
/// next image.
class WindowMap {
 public:
  /// The window's first pixel is at `origin + i * step`, for i below `positions`.
  struct Axis {
    int origin, step, positions;
  };

  WindowMap(const ConstTensorView& view, const Axis& y, const Axis& x, int panel_rows);

  /// The first window starts at (y, x), and the tap lies (tap_y, tap_x) from there.
  __device__ void load(void* to, Barrier& barrier, int image, int y, int x, int channel,
                       uint16_t tap_y, uint16_t tap_x) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(to)),
        "l"(&map_), "r"(shared_address(&barrier)), "r"(channel), "r"(x), "r"(y), "r"(image),
        "h"(tap_x), "h"(tap_y)
        : "memory");
  }

 private:
  CUtensorMap map_;
};

}  // namespace hotlayers::gpu
