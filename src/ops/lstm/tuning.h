#pragma once

#include <vector>

#include "ops/lstm/plan.h"

namespace hotlayers::lstm_detail {

/// Whether the rules may fold the projection, for any number of steps and sequences.
bool may_fold(const Problem& problem);

/// Whether the rules may gather the real rows, of this problem or of one with fewer of them.
bool may_gather(const Problem& problem);

/// For each scope, size of block, number of tiles and overlap that can run the problem, the fewest
/// columns that do not add a wave of teams.
std::vector<Plan> candidate_plans(const Problem& problem, Pass pass, const Target& target);

/// The shipped rules: the candidate with the least estimated time, or else the stepwise path.
Config choose_config(const Problem& problem, Pass pass, const Target& target);

/// Whether a step of the stepwise path on a GPU takes our own products, which suit few sequences.
bool takes_projected_step(const Problem& problem, int sequences);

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
  bool are_aligned = true, has_wide_weights = false;
  /// Whether cuBLAS can read all the weights.
  bool suit_gemm = true;
};

StepConfig choose_step(const Problem& problem, const StepFactors& factors, const Target& target);

}  // namespace hotlayers::lstm_detail
