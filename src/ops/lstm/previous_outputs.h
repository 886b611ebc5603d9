#pragma once

#include <algorithm>

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/recurrence.h"

namespace hotlayers::lstm_detail {

/// Lays out the hidden state that each step started from as [rows][D][width]. A column of ones
/// follows it, so the product that gives weight_hh's gradient gives the bias's too.
struct PreviousOutputs {
  Recurrence layer;
  Sequences outputs;
  /// [D][B][outputs].
  void* initial;
  /// It takes so many `rows`, from the `first` on.
  int64_t first, rows;
  void* to;

  HOTLAYERS_HOST_DEVICE static int width(const Problem& problem) {
    return problem.padded_outputs() + (problem.has_bias ? kVectorWidth : 0);
  }

  int64_t count() const { return rows * row_vectors(); }
  HOTLAYERS_HOST_DEVICE int row_vectors() const {
    return layer.directions * width(layer) / kVectorWidth;
  }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const RowVector row(layer, width(layer), first * row_vectors() + index);

    AlignedVector<T> values{};
    if (row.unit == layer.padded_outputs()) {
      values[0] = static_cast<T>(Real{1});
    } else if (row.has_step(-1)) {
      const int before = layer.position_of(row.time - row.onward);
      for (int i = 0; i < kVectorWidth; ++i) {
        if (row.unit + i < outputs.units)
          values[i] = outputs.at<T>(before, row.sequence, row.direction, row.unit + i);
      }
    } else if (row.has_step(0)) {
      const int64_t at =
          layer.in_states(row.sequence, row.direction, layer.padded_outputs(), row.unit);
      values = AlignedVector<T>::at(initial, at);
    }
    AlignedVector<T>::at(to, index * kVectorWidth) = values;
  }
};

/// The widest row that the products of a backward pass read or write, beside the gates.
inline int operands_width(const Problem& problem) {
  return std::max(problem.widest_inputs(), problem.directions * PreviousOutputs::width(problem));
}

}  // namespace hotlayers::lstm_detail
