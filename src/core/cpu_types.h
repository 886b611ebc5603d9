#pragma once

#include <hotlayers/tensor.h>

#include <Eigen/Core>
#include <type_traits>

#include "core/matrix.h"

namespace hotlayers::cpu {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
using DenseMatrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Calls `body` with a zero of the C++ type of a checked floating dtype.
template <class Body>
decltype(auto) dispatch_float(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(Eigen::half(0));
  if (dtype == DType::kBFloat16) return body(Eigen::bfloat16(0));
  if (dtype == DType::kFloat32) return body(0.0F);
  return body(0.0);
}

/// One element of a floating view. For parameters, whose type need not be the data's.
inline double load(const ConstTensorView& view, int64_t offset) {
  return dispatch_float(view.dtype, [&]<class T>(T) {
    return static_cast<double>(
        static_cast<Accumulator<T>>(static_cast<const T*>(view.data)[offset]));
  });
}

inline void store(const TensorView& view, int64_t offset, double value) {
  dispatch_float(view.dtype, [&]<class T>(T) {
    static_cast<T*>(view.data)[offset] = static_cast<T>(static_cast<Accumulator<T>>(value));
  });
}

template <class T>
void copy_row(const Matrix<const T>& from, int64_t row, DenseMatrix<Accumulator<T>>& to,
              int64_t to_row) {
  for (int64_t column = 0; column < from.columns; ++column) {
    to(to_row, column) = static_cast<Accumulator<T>>(from(row, column));
  }
}

/// `value` as a T holds it.
template <class T>
Accumulator<T> rounded(double value) {
  return static_cast<Accumulator<T>>(static_cast<T>(static_cast<Accumulator<T>>(value)));
}

}  // namespace hotlayers::cpu
