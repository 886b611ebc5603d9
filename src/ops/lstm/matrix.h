#pragma once

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/transfers.h"

namespace hotlayers::lstm_detail {

/// A matrix of the caller's or of ours. One that is absent has no columns.
struct Matrix {
  Buffer buffer{};
  int columns = 0;
  int64_t stride = 0, column_stride = 1;
  /// Whether each row is contiguous, starts at a multiple of 16 bytes, and is a multiple of 16 in
  /// the input's type.
  bool is_aligned = true;

  bool suits_gemm() const { return column_stride == 1 && stride >= columns; }

  /// Past the last column it gives zeros, and stores nothing.
  template <class T, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE AlignedVector<Real, kWidth> load(int row, int column) const {
    return buffer.wide ? read<Real, kWidth>(row, column)
                       : read<T, kWidth>(row, column).template as<Real>();
  }
  template <class T, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void store(int row, int column,
                                   const AlignedVector<Real, kWidth>& values) const {
    buffer.wide ? write(row, column, values) : write(row, column, values.template as<T>());
  }

  template <class Stored, int kWidth>
  HOTLAYERS_HOST_DEVICE AlignedVector<Stored, kWidth> read(int row, int column) const {
    const int64_t first = row * stride + column * column_stride;
    if (has_vector<kWidth>(column)) return AlignedVector<Stored, kWidth>::at(buffer.data, first);
    AlignedVector<Stored, kWidth> values{};
    for (int i = 0; i < kWidth; ++i) {
      if (column + i < columns)
        values[i] = static_cast<Stored*>(buffer.data)[first + i * column_stride];
    }
    return values;
  }
  template <class Stored, int kWidth>
  HOTLAYERS_HOST_DEVICE void write(int row, int column,
                                   const AlignedVector<Stored, kWidth>& values) const {
    const int64_t first = row * stride + column * column_stride;
    if (has_vector<kWidth>(column)) {
      AlignedVector<Stored, kWidth>::at(buffer.data, first) = values;
      return;
    }
    for (int i = 0; i < kWidth; ++i) {
      if (column + i < columns)
        static_cast<Stored*>(buffer.data)[first + i * column_stride] = values[i];
    }
  }

  template <int kWidth>
  HOTLAYERS_HOST_DEVICE bool has_vector(int column) const {
    return kWidth > 1 && is_aligned && column % kWidth == 0 && column + kWidth <= columns;
  }
};

/// Describes the caller's tensors and ours as matrices.
class Matrices {
 public:
  explicit Matrices(const Problem& problem) : problem_(problem) {}

  Matrix of(Buffer buffer, int columns, int64_t stride, int64_t column_stride = 1) const {
    if (buffer.data == nullptr) return {};
    const bool is_whole = column_stride == 1 && columns * size_of(problem_.dtype) % 16 == 0;
    return {buffer, columns, stride, column_stride,
            is_whole && is_aligned(buffer.data) && stride * size_of(type_of(buffer)) % 16 == 0};
  }

  /// The last two axes, at an `index` along the first if there are three. A vector is one row.
  Matrix of(const std::optional<ConstTensorView>& view, int index = 0) const {
    if (!view) return {};
    const int last = view->shape.size() - 1;
    const auto columns = static_cast<int>(view->shape[last]);
    return of(
        {advance(view->data, index * view->strides[0], view->dtype), view->dtype != problem_.dtype},
        columns, last == 0 || view->shape[last - 1] == 1 ? columns : view->strides[last - 1],
        columns == 1 ? 1 : view->strides[last]);
  }

  /// Ours, of [B][D][width].
  Matrix of_directions(void* buffer, int width) const {
    return of({buffer}, problem_.directions * width, int64_t{problem_.directions} * width);
  }

  /// The columns that belong to one direction.
  Matrix part(const Matrix& all, int direction) const {
    const int width = all.columns / problem_.directions;
    const int64_t first = direction * width * all.column_stride;
    return of({advance(all.buffer.data, first, type_of(all.buffer)), all.buffer.wide}, width,
              all.stride, all.column_stride);
  }

  /// Without the padding of a buffer of ours.
  Matrix unpadded(const Matrix& padded, int columns) const {
    return of(padded.buffer, columns, padded.stride);
  }

  DType type_of(Buffer buffer) const {
    return buffer.wide ? accumulator_type(problem_.dtype) : problem_.dtype;
  }

 private:
  const Problem& problem_;
};

}  // namespace hotlayers::lstm_detail
