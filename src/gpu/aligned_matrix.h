#pragma once

#include <hotlayers/tensor.h>

#include <cstdint>

#include "core/workspace.h"
#include "gpu/copy_matrix.h"
#include "gpu/gather_gemm/operands.h"

namespace hotlayers::gpu {

/// A matrix as the tensor-core kernels need it: the caller's own memory where that will do, and
/// otherwise a padded stand-in in the workspace. So odd cases cost a copy, not a kernel each.
struct AlignedMatrix {
  TensorView view;
  bool is_stand_in;

  AlignedMatrix(Arena& arena, const ConstTensorView& given) : is_stand_in(!is_aligned(given)) {
    if (is_stand_in) {
      const Dims shape{given.shape[0], round_up(given.shape[1], kColumnMultiple)};
      view = {arena.take(shape[0] * shape[1] * size_of(given.dtype)), given.dtype, given.device,
              shape};
    } else {
      view = {const_cast<void*>(given.data), given.dtype, given.device, given.shape, given.strides};
    }
  }

  void load(const Context& context, const ConstTensorView& given) const {
    if (is_stand_in) copy_matrix(context, given, view);
  }

  int stride() const { return static_cast<int>(view.strides[0]); }
  int columns() const { return static_cast<int>(view.shape[1]); }

 private:
  static bool is_aligned(const ConstTensorView& given) {
    const int64_t pitch = given.strides[0] * size_of(given.dtype);
    return given.strides[1] == 1 && given.shape[1] % kColumnMultiple == 0 && pitch % 16 == 0 &&
           pitch >= 0 && pitch <= kInt32Max && reinterpret_cast<uintptr_t>(given.data) % 16 == 0;
  }
};

}  // namespace hotlayers::gpu
