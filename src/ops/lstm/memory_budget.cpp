#include "ops/lstm/memory_budget.h"

#include <algorithm>
#include <limits>

#include "ops/lstm/cudnn_memory.h"
#include "ops/lstm/previous_outputs.h"

namespace hotlayers::lstm_detail {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

/// The elements that a phase of cuDNN's holds for each of our rows, beyond those of our reserve.
int64_t room_per_row(const Problem& problem, const CudnnPhase& phase) {
  // Our input's gradient has its padding at once, and torch's gets it after cuDNN's pass.
  const int64_t elements = cudnn_rows(problem) * (cudnn_reserve_width(problem) + phase.of_row) -
                           int64_t{problem.padding_rows} * problem.inputs;
  return elements / std::max<int64_t>(problem.rows(), 1) - problem.reserve_width(problem.layers);
}

int64_t room_per_row(const Problem& problem) {
  return room_per_row(problem, std::ranges::max(cudnn_phases(problem), {}, &CudnnPhase::of_row));
}

/// The gradients of the gates and of a projection, and partial sums.
int64_t loop_row(const Problem& problem) {
  const int64_t cells = int64_t{problem.directions} * problem.padded_units();
  const int64_t outputs = int64_t{problem.directions} * problem.padded_outputs();
  return kGates * cells + (problem.projects ? cells + outputs : 0) + cells / 2;
}

/// The packed copy of the output, if padding is skipped.
int64_t copied_row(const Problem& problem) {
  return problem.skips_padding ? problem.padded_inputs(1) : 0;
}

int64_t our_row(const Problem& problem) {
  return loop_row(problem) + operands_width(problem) + copied_row(problem);
}

/// We can come no nearer than small windows, beside which a stack holds a row for every step. So
/// does a loop in both directions.
int64_t least_per_row(const Problem& problem) {
  const int operands = operands_width(problem);
  const int of_stack = problem.recomputes_gates ? problem.padded_inputs(1) : operands;
  return (problem.directions > 1 ? loop_row(problem) : problem.padded_gates() / 8) + operands / 8 +
         (problem.layers > 1 || problem.skips_padding ? of_stack : 0) + copied_row(problem);
}

/// The bytes of cuDNN's higher phase, if each had room for at least that much of a row.
int64_t room_with(const Problem& problem, int64_t least_per_row) {
  const int64_t states =
      int64_t{problem.layers} * problem.directions * problem.batch * problem.units;
  int64_t most = std::numeric_limits<int64_t>::min();
  for (const CudnnPhase& phase : cudnn_phases(problem)) {
    const int64_t row = std::max(room_per_row(problem, phase), least_per_row);
    most = std::max(most, problem.rows() * row + states * phase.of_state);
  }
  return cudnn_scratch_bytes(problem) + (weights_size(problem) + most) * size_of(problem.dtype);
}

/// A forward pass also has the room of the gradients that do not exist yet, less its states and any
/// copy of its input or output.
int64_t forward_gain(const Problem& problem) {
  const bool copies =
      !problem.recomputes_gates && (problem.inputs % kVectorWidth != 0 || problem.skips_padding);
  const int64_t copy =
      std::max<int64_t>(copies ? problem.padded_inputs(0) : 0, copied_row(problem));
  const int64_t rows = cudnn_rows(problem) + problem.padding_rows;
  const int64_t states = int64_t{problem.layers} * problem.directions * problem.batch *
                         (problem.padded_units() + problem.padded_outputs());
  return (weights_size(problem) + rows * problem.inputs - problem.rows() * copy - states) *
             size_of(problem.dtype) -
         states * size_of(accumulator_type(problem.dtype));
}

}  // namespace

int64_t room_below_cudnn(const Problem& problem, Pass pass) {
  return room_with(problem, -kUnlimited) + (pass == Pass::kForward ? forward_gain(problem) : 0);
}

bool has_room_for_all_rows(const Problem& problem) {
  return room_per_row(problem) >= our_row(problem);
}

int64_t backward_budget(const Problem& problem) {
  return room_with(problem, least_per_row(problem));
}

int64_t spare_bytes(const Problem& problem) {
  constexpr int64_t kScratch = 4 << 20;
  const int64_t cells = int64_t{problem.directions} * problem.units;
  const int64_t spare_row = std::min(
      std::max(room_per_row(problem), least_per_row(problem)) - our_row(problem), cells / 2);
  const int64_t weights = weights_size(problem);
  // Smaller pieces of a gradient would leave the card idle.
  const int64_t elements = std::max(weights + problem.rows() * spare_row, weights / 8);
  return kScratch + elements * size_of(problem.dtype);
}

// The weights' gradients do not exist yet, so there is room for a second copy of the weights.
int64_t forward_budget(const Problem& problem) {
  if (problem.recomputes_gates) return backward_budget(problem) + forward_gain(problem);
  if (is_persistent_in_cudnn(problem)) return kUnlimited;
  const int64_t cells = problem.rows() * problem.directions * problem.units;
  // The states and a padded copy of the input take a part of cuDNN's scratch memory.
  return cudnn_scratch_bytes(problem) / 4 * 3 +
         (2 * weights_size(problem) + 3 * cells) * size_of(problem.dtype);
}

}  // namespace hotlayers::lstm_detail
