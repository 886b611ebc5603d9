#pragma once

#include <hotlayers/context.h>

#include <cstddef>
#include <span>

#include "ops/lstm/aligned_vector.h"

namespace hotlayers::lstm_detail {

/// A weight gradient: result[group] = left[group]' x right[group], for operands of
/// [rows][groups][width] and a wide result.
///
/// A narrow layer's has few results and very many rows, so it fills the card only if its rows are
/// split. cuBLAS splits them for some types alone. So the parts are given to it as a batch.
struct Correlation {
  DType dtype;
  int64_t rows;
  int groups, left_width, right_width;
  /// Whether it adds to the result, as each window of rows but the first does.
  bool accumulates = false;
  int left_stride = groups * left_width, right_stride = groups * right_width;

  /// So many columns of one group's left operand.
  Correlation piece(int width) const {
    return {dtype, rows, 1, width, right_width, accumulates, left_stride, right_stride};
  }

  int splits() const;
  int64_t results() const { return int64_t{left_width} * right_width; }
  /// One more part holds any rows that the splits leave over.
  int parts(int splits) const { return rows % splits == 0 ? splits : splits + 1; }
  int64_t partial_sums() const { return splits() == 1 ? 0 : parts(splits()) * results(); }

  void run(const Context& context, void* left, void* right, void* result, void* partials,
           std::span<std::byte> gemm_workspace) const;
};

/// Adds up the first `size` elements of wide [parts][stride], in a fixed order.
struct AddParts {
  void* partials;
  int parts;
  int64_t size;
  void* to;
  bool accumulates;
  int64_t stride = size;
  /// They go to rows of so many columns.
  int64_t columns = size, row_stride = columns;

  int64_t count() const { return size; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Real = typename Numerics::Real;
    Real& result = static_cast<Real*>(to)[index / columns * row_stride + index % columns];
    Real total = accumulates ? result : 0;
    for (int part = 0; part < parts; ++part)
      total += static_cast<Real*>(partials)[part * stride + index];
    result = total;
  }
};

}  // namespace hotlayers::lstm_detail
