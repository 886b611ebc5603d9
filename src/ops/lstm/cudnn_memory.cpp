#include "ops/lstm/cudnn_memory.h"

#include <algorithm>

namespace hotlayers::lstm_detail {
namespace {

/// cuDNN holds the gates of at most this many steps at once.
constexpr int kHeldSteps = 256;

bool is_packed_in_torch(const Problem& problem) {
  return problem.is_packed || problem.may_skip_padding;
}

/// No wider projection was measured.
int64_t projected_units(const Problem& problem) {
  return problem.projects ? std::min(problem.outputs, problem.units / 2) : 0;
}

int64_t padded_loop_row(const Problem& problem) {
  const int64_t units = problem.units;
  const int64_t projected = projected_units(problem);
  const int64_t common = problem.inputs + projected * problem.directions * (3 * problem.layers + 1);
  if (is_persistent_in_cudnn(problem)) {
    const bool is_lone_gru = problem.is_gru && problem.layers == 1;
    if (problem.directions > 1) return common + (is_lone_gru ? 26 : 30) * units;
    return common + (is_lone_gru ? 19 : 21) * units;
  }
  if (problem.directions > 1) return common + 14 * units;
  const int64_t second_input = problem.layers == 1 ? std::min(problem.inputs, problem.units) : 0;
  if (problem.is_gru) return common + 5 * units + second_input;
  if (problem.steps <= kHeldSteps) return common + 5 * units;
  const int64_t least = (problem.layers == 1 ? 4 : 3) * units + second_input - projected;
  return common + std::max(least, units + kGates * units * kHeldSteps / problem.steps);
}

int64_t padded_weights_row(const Problem& problem) {
  const int64_t if_persistent = problem.directions > 1 ? 9 : 15;
  const int64_t of_unit = is_persistent_in_cudnn(problem) ? if_persistent : 1;
  return problem.directions * (int64_t{3} * problem.inputs + of_unit * problem.units);
}

int64_t packed_loop_row(const Problem& problem) {
  const int64_t units = problem.units;
  const int64_t projected = 4 * projected_units(problem) * problem.directions;
  if (problem.directions > 1) return 12 * units + projected;
  return (kGates * units + projected) * problem.rows_before(std::min(kHeldSteps, problem.steps)) /
         std::max<int64_t>(problem.rows(), 1);
}

int64_t packed_weights_row(const Problem& problem) {
  const int64_t units = problem.units;
  const int64_t inputs = problem.inputs;
  int64_t row = problem.directions > 1 ? 4 * inputs : inputs;
  if (problem.layers == 1) row = std::max(row, std::max(inputs, units) + units);
  if (problem.is_gru) row = std::max(row, std::max(inputs, units) + 2 * units);
  if (problem.projects) row = std::max(row, std::max(inputs, units) + 3 * units);
  return row;
}

struct StateCounts {
  int padded, packed_loop, packed_weights;
  /// Given initial states, torch makes no zeros for them, and we have their gradients too.
  int saved_if_given;
};

StateCounts states_of(const Problem& problem) {
  if (problem.is_gru) return {8, 6, 4, 2};
  return problem.projects ? StateCounts{12, 11, 7, 3} : StateCounts{12, 12, 9, 4};
}

}  // namespace

bool is_persistent_in_cudnn(const Problem& problem) {
  constexpr int kMostUnits = 128;
  return problem.units <= kMostUnits && !is_packed_in_torch(problem) && !problem.projects;
}

int64_t cudnn_scratch_bytes(const Problem& problem) {
  constexpr int64_t kOfALoop = 7872 << 10;
  return kOfALoop * problem.layers * problem.directions;
}

int64_t cudnn_reserve_width(const Problem& problem) {
  const int64_t layers = problem.layers;
  return problem.directions *
         (layers * (kGates + 1) * problem.units + (layers - 1) * problem.outputs);
}

std::array<CudnnPhase, 2> cudnn_phases(const Problem& problem) {
  const StateCounts states = states_of(problem);
  const int given = problem.has_initial_states ? states.saved_if_given : 0;
  if (!is_packed_in_torch(problem)) {
    return {{{padded_loop_row(problem), states.padded - given},
             {padded_weights_row(problem), states.padded - given}}};
  }
  // A caller that packs a padded batch holds its input, output and gradient packed too.
  const int64_t outputs = int64_t{problem.directions} * problem.outputs;
  const int64_t copies = problem.may_skip_padding ? problem.inputs + 2 * outputs : 0;
  return {{{packed_loop_row(problem) + copies, states.packed_loop - given},
           {packed_weights_row(problem) + copies, states.packed_weights - given}}};
}

}  // namespace hotlayers::lstm_detail
