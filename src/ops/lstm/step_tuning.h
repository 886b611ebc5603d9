#pragma once

#include "ops/lstm/plan.h"

namespace hotlayers::lstm_detail {

/// How a single step makes its products.
struct StepConfig {
  /// The groups of warps in a block of `step_in_tiles`: 1, 2, 4 or 8. See TileSums. 0 takes GEMMs.
  int groups = 0;
  /// Whether the cells take `staged_step` in place of their GEMMs.
  bool is_staged = false;
};

/// What a block of `staged_step` takes.
inline constexpr int kStagedUnits = 32, kStagedSequences = 128;

/// The tiles of sequences that each such group takes. Exact products cost too much to waste.
constexpr int step_tiles(bool is_exact) { return is_exact ? 2 : 4; }

/// The matrices that a single step multiplies.
struct StepFactors {
  /// The share of the weights whose rows, or the rows that they multiply, are not aligned.
  double unaligned = 0;
  bool has_wide_weights = false;
  /// Whether cuBLAS can read all the weights.
  bool suit_gemm = true;
};

/// The shipped rules: the config with the least estimated time.
StepConfig choose_step(const Problem& problem, const StepFactors& factors, const Target& target);

}  // namespace hotlayers::lstm_detail
