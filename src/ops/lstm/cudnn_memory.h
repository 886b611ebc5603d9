#pragma once

#include <array>

#include "ops/lstm/problem.h"

// What a training step of torch's holds on cuDNN. The figures are lower bounds, fitted to the peaks
// of torch 2.11 at thousands of shapes on Hopper.

namespace hotlayers::lstm_detail {

/// To skip a batch's padding, torch's caller would pack it.
inline int64_t cudnn_rows(const Problem& problem) {
  return problem.rows() - (problem.is_packed ? 0 : problem.padding_rows);
}

/// There cuDNN has another kernel, which takes far more for each row.
bool is_persistent_in_cudnn(const Problem& problem);

/// What cuDNN holds for any number of rows.
int64_t cudnn_scratch_bytes(const Problem& problem);

/// The elements of each row's reserve. It has the gates, and no padding.
int64_t cudnn_reserve_width(const Problem& problem);

/// The elements that a part of its backward pass holds beside those, a copy of the weights, and the
/// results that we have too.
struct CudnnPhase {
  int64_t of_row;
  /// For each unit of each sequence, layer and direction.
  int of_state;
};

/// While it loops over time, and while it finds the weights' gradients.
std::array<CudnnPhase, 2> cudnn_phases(const Problem& problem);

}  // namespace hotlayers::lstm_detail
