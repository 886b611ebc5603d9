#pragma once

#include <numeric>

#include "core/common.h"
#include "ops/lstm/problem.h"

namespace hotlayers::lstm_detail {

/// Neighbouring units, which one thread moves together.
template <class T, int kWidth = kVectorWidth>
struct alignas(std::gcd(kWidth * sizeof(T), 16)) AlignedVector {
  T values[kWidth];  // NOLINT(modernize-avoid-c-arrays)

  HOTLAYERS_HOST_DEVICE T& operator[](int i) { return values[i]; }
  HOTLAYERS_HOST_DEVICE const T& operator[](int i) const { return values[i]; }

  HOTLAYERS_HOST_DEVICE static AlignedVector& at(void* buffer, int64_t element) {
    return *reinterpret_cast<AlignedVector*>(static_cast<T*>(buffer) + element);
  }

  HOTLAYERS_HOST_DEVICE AlignedVector operator+(AlignedVector other) const {
    for (int i = 0; i < kWidth; ++i) other[i] += values[i];
    return other;
  }

  template <class To>
  HOTLAYERS_HOST_DEVICE AlignedVector<To, kWidth> as() const {
    AlignedVector<To, kWidth> vector;
    for (int i = 0; i < kWidth; ++i) vector[i] = static_cast<To>(values[i]);
    return vector;
  }
};

}  // namespace hotlayers::lstm_detail
