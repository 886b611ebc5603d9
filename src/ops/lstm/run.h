#pragma once

#include "core/common.h"
#include "ops/lstm/problem.h"

namespace hotlayers::recurrent {

/// Neighbouring units, which one thread moves together.
template <class T>
struct alignas(16) Run {
  T values[kRun];  // NOLINT(modernize-avoid-c-arrays)

  HOTLAYERS_HOST_DEVICE T& operator[](int i) { return values[i]; }
  HOTLAYERS_HOST_DEVICE const T& operator[](int i) const { return values[i]; }

  HOTLAYERS_HOST_DEVICE static Run& at(void* buffer, int64_t element) {
    return *reinterpret_cast<Run*>(static_cast<T*>(buffer) + element);
  }

  template <class To>
  HOTLAYERS_HOST_DEVICE Run<To> as() const {
    Run<To> run;
    for (int i = 0; i < kRun; ++i) run[i] = static_cast<To>(values[i]);
    return run;
  }
};

}  // namespace hotlayers::recurrent
