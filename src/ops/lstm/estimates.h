#pragma once

#include "ops/lstm/plan.h"

// What the rules for a loop and for a single step both know of an H100.

namespace hotlayers::lstm_detail {

/// The nanoseconds in which the host launches a product and a cell kernel.
inline constexpr double kLaunchPair = 12000;
/// The least time of a persistent kernel, and of a product in cuBLAS.
inline constexpr double kLoadingWeights = 5000, kSmallProduct = 4500;

/// Lengths that only the device knows are expected to fall evenly from the longest, by this share.
inline constexpr double kExpectedFall = 0.75;

/// The nanoseconds of so many multiply-adds in cuBLAS.
inline double estimate_products(double count, const Problem& problem, const Target& target) {
  const double rate = target.is_exact(problem.dtype) ? 170 : 3800.0 / size_of(problem.dtype);
  return count / rate / target.device.multiprocessors;
}

/// The nanoseconds in which so many bytes pass through device memory.
inline double estimate_bytes(double bytes, const Target& target) {
  return bytes / 19 / target.device.multiprocessors;
}

}  // namespace hotlayers::lstm_detail
