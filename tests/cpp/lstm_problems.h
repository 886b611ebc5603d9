#pragma once

#include <random>

#include "ops/lstm/problem.h"

namespace hotlayers::testing {

/// From 1 to 2^bits, and as often of any one magnitude as of another.
inline int draw_size(std::mt19937& random, int bits) {
  return static_cast<int>(random() % (2U << random() % bits)) + 1;
}

inline lstm_detail::Problem lstm_problem(DType dtype, int batch, int units, int directions) {
  return {.dtype = dtype,
          .steps = 250,
          .batch = batch,
          .directions = directions,
          .inputs = units,
          .units = units,
          .outputs = units};
}

}  // namespace hotlayers::testing
