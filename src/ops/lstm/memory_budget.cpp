#include "ops/lstm/memory_budget.h"

#include <algorithm>
#include <limits>

namespace hotlayers::lstm_detail {
namespace {

/// Up to this width cuDNN has another kernel, which takes more than any config of ours.
constexpr int kNarrowUnits = 128;
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

int64_t cudnn_scratch_bytes(const Problem& problem) {
  constexpr int64_t kOfALoop = 7872 << 10;
  return kOfALoop * problem.layers * problem.directions;
}

/// The elements that cuDNN holds for each row, beyond those of our reserve.
int64_t elements_per_row(const Problem& problem) {
  constexpr int kShortSteps = 128;
  const int64_t units = problem.units;
  // No wider projection was measured.
  const int64_t projected = problem.projects ? std::min(problem.outputs, problem.units / 2) : 0;
  const int64_t common = problem.inputs + projected * problem.directions * (3 * problem.layers + 1);
  if (problem.directions > 1) return common + 14 * units;
  const int64_t second_input = problem.layers == 1 ? std::min(problem.inputs, problem.units) : 0;
  if (problem.is_gru) return common + 5 * units + second_input;
  if (problem.steps <= kShortSteps) return common + 5 * units;
  return common + 4 * units + second_input - projected;
}

}  // namespace

// cuDNN has a copy of all the weights, scratch memory for each loop, and its rows and states. The
// figures are lower bounds, fitted to torch 2.11's peaks at 400 shapes on Hopper.
int64_t backward_budget(const Problem& problem) {
  if (problem.units <= kNarrowUnits) return kUnlimited;
  const int64_t loops = int64_t{problem.layers} * problem.directions;
  const int64_t states = loops * problem.batch * problem.units * (problem.is_gru ? 8 : 12);
  // If we pack a padded batch, torch's caller would have to hold its packed output too.
  const int64_t row =
      elements_per_row(problem) + (problem.skips_padding ? problem.padded_inputs(1) : 0);
  return cudnn_scratch_bytes(problem) +
         (weights_size(problem) + problem.rows() * row + states) * size_of(problem.dtype);
}

int64_t spare_bytes(const Problem& problem) {
  constexpr int64_t kScratch = 4 << 20;
  const int64_t cells = int64_t{problem.directions} * problem.units;
  const int64_t outputs = int64_t{problem.directions} * problem.outputs;
  // The gradients of the gates and of a projection, the operands, and partial sums.
  const int64_t our_row = kGates * cells + (problem.projects ? cells + outputs : 0) +
                          std::max<int64_t>(problem.inputs, outputs) + cells / 2;
  const int64_t spare_row = std::min(elements_per_row(problem) - our_row, cells / 2);
  const int64_t weights = weights_size(problem);
  // Smaller pieces of a gradient would leave the card idle.
  const int64_t elements = std::max(weights + problem.rows() * spare_row, weights / 8);
  return kScratch + elements * size_of(problem.dtype);
}

// The weights' gradients do not exist yet, so there is room for a second copy of the weights.
int64_t forward_budget(const Problem& problem) {
  if (problem.units <= kNarrowUnits) return kUnlimited;
  const int64_t cells = problem.rows() * problem.directions * problem.units;
  return cudnn_scratch_bytes(problem) +
         (2 * weights_size(problem) + 3 * cells) * size_of(problem.dtype);
}

}  // namespace hotlayers::lstm_detail
