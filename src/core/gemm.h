#pragma once

#include <hotlayers/context.h>
#include <hotlayers/tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "core/workspace.h"

namespace hotlayers {

/// A batch of matrices, each with its rows or its columns contiguous. cuBLAS is several times
/// slower unless the data and the other strides are multiples of 16 bytes.
struct GemmOperand {
  void* data;
  int64_t rows, columns;
  int64_t row_stride = columns;
  int64_t batch_stride = rows * row_stride;
  int64_t column_stride = 1;

  GemmOperand transposed() const {
    return {data, columns, rows, column_stride, batch_stride, row_stride};
  }
};

/// c = a x b, or c += a x b. No extent is 0, and c has contiguous rows.
struct Gemm {
  DType dtype;
  GemmOperand a, b, c;
  int batch = 1;
  /// c is of the type that `dtype` is summed in.
  bool wide_result = false;
  bool accumulate = false;
  std::span<std::byte> workspace;

  /// One product as a batch, with an equal part of the depth each. It leaves wide [parts][c].
  Gemm in_parts(int parts, void* partials) const {
    Gemm split{dtype, a, b, {partials, c.rows, c.columns}, parts, true, false, workspace};
    split.a.columns = split.b.rows = a.columns / parts;
    split.a.batch_stride = split.a.columns * a.column_stride;
    split.b.batch_stride = split.b.rows * b.row_stride;
    return split;
  }
};

/// The workspace worth giving to products of this depth, with this many results in all.
std::span<std::byte> take_gemm_workspace(Arena& arena, const Context& context, int64_t results,
                                         int64_t depth);

/// Returns what runs the product, any number of times. Meanwhile b may not change.
std::function<void()> plan_gemm(const Context& context, const Gemm& gemm);

/// Defined by the CUDA backend.
std::function<void()> plan_gemm_cuda(const Context& context, const Gemm& gemm);

}  // namespace hotlayers
