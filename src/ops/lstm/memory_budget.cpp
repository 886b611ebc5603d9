#include "ops/lstm/memory_budget.h"

#include <algorithm>
#include <limits>

#include "ops/lstm/previous_outputs.h"

namespace hotlayers::lstm_detail {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
/// cuDNN holds the gates of at most this many steps at once.
constexpr int kHeldSteps = 256;

/// There cuDNN has another kernel, which takes more than any config of ours.
bool is_persistent_in_cudnn(const Problem& problem) {
  constexpr int kMostUnits = 128;
  return problem.units <= kMostUnits && !problem.is_packed && !problem.projects;
}

int64_t cudnn_scratch_bytes(const Problem& problem) {
  constexpr int64_t kOfALoop = 7872 << 10;
  return kOfALoop * problem.layers * problem.directions;
}

/// No wider projection was measured.
int64_t projected_units(const Problem& problem) {
  return problem.projects ? std::min(problem.outputs, problem.units / 2) : 0;
}

int64_t cudnn_padded_row(const Problem& problem) {
  const int64_t units = problem.units;
  const int64_t projected = projected_units(problem);
  const int64_t common = problem.inputs + projected * problem.directions * (3 * problem.layers + 1);
  if (problem.directions > 1) return common + 14 * units;
  const int64_t second_input = problem.layers == 1 ? std::min(problem.inputs, problem.units) : 0;
  if (problem.is_gru) return common + 5 * units + second_input;
  if (problem.steps <= kHeldSteps) return common + 5 * units;
  const int64_t least = (problem.layers == 1 ? 4 : 3) * units + second_input - projected;
  return common + std::max(least, units + kGates * units * kHeldSteps / problem.steps);
}

int64_t cudnn_packed_row(const Problem& problem) {
  const int64_t units = problem.units;
  const int64_t projected = 4 * projected_units(problem) * problem.directions;
  const int64_t held = (kGates * units + projected) * problem.rows_before(kHeldSteps) /
                       std::max<int64_t>(problem.rows(), 1);
  int64_t row = std::max<int64_t>(held, problem.inputs);
  if (problem.layers == 1) row = std::max({row, 2 * units, problem.inputs + units});
  if (problem.is_gru) row = std::max({row, 3 * units, problem.inputs + 2 * units});
  if (problem.projects) row = std::max(row, 4 * units);
  if (problem.directions > 1) row = std::max(row, 12 * units + projected);
  // If we pack a padded batch, torch's caller would hold its input, output and gradient packed too.
  const int64_t copies = problem.inputs + int64_t{2} * problem.directions * problem.outputs;
  return row + (problem.skips_padding ? copies : 0);
}

/// The elements that cuDNN holds for each row, beyond those of our reserve, whose units are padded.
int64_t elements_per_row(const Problem& problem) {
  const int64_t padding = int64_t{problem.layers} * problem.directions *
                          ((kGates + 1) * (problem.padded_units() - problem.units) +
                           (problem.padded_outputs() - problem.outputs));
  const int64_t row = problem.is_packed ? cudnn_packed_row(problem) : cudnn_padded_row(problem);
  // We can come no nearer than small windows, beside which a stack holds all its operands.
  const int operands = operands_width(problem);
  const int least = problem.padded_gates() / 8 + (problem.layers > 1 ? operands : operands / 8);
  return std::max<int64_t>(row - padding, least);
}

}  // namespace

// cuDNN has a copy of all the weights, scratch memory for each loop, and its rows and states. The
// figures are lower bounds, fitted to torch 2.11's peaks at thousands of shapes on Hopper.
int64_t backward_budget(const Problem& problem) {
  if (is_persistent_in_cudnn(problem)) return kUnlimited;
  const int64_t loops = int64_t{problem.layers} * problem.directions;
  const int64_t states = loops * problem.batch * problem.units *
                         ((problem.is_gru ? 8 : 12) - (problem.is_packed ? 3 : 0));
  const int64_t elements =
      weights_size(problem) + problem.rows() * elements_per_row(problem) + states;
  return cudnn_scratch_bytes(problem) + elements * size_of(problem.dtype);
}

int64_t spare_bytes(const Problem& problem) {
  constexpr int64_t kScratch = 4 << 20;
  const int64_t cells = int64_t{problem.directions} * problem.units;
  const int64_t outputs = int64_t{problem.directions} * problem.outputs;
  // The gradients of the gates and of a projection, the operands, and partial sums.
  const int64_t our_row = kGates * cells + (problem.projects ? cells + outputs : 0) +
                          operands_width(problem) + cells / 2;
  const int64_t spare_row = std::min(elements_per_row(problem) - our_row, cells / 2);
  const int64_t weights = weights_size(problem);
  // Smaller pieces of a gradient would leave the card idle.
  const int64_t elements = std::max(weights + problem.rows() * spare_row, weights / 8);
  return kScratch + elements * size_of(problem.dtype);
}

// The weights' gradients do not exist yet, so there is room for a second copy of the weights.
int64_t forward_budget(const Problem& problem) {
  if (is_persistent_in_cudnn(problem)) return kUnlimited;
  const int64_t cells = problem.rows() * problem.directions * problem.units;
  return cudnn_scratch_bytes(problem) +
         (2 * weights_size(problem) + 3 * cells) * size_of(problem.dtype);
}

}  // namespace hotlayers::lstm_detail
