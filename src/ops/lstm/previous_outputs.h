#pragma once

#include "ops/lstm/recurrence.h"
#include "ops/lstm/run.h"

namespace hotlayers::recurrent {

/// Lays out the hidden state that each step started from as [rows][D][width]. A column of ones
/// follows it, so the product that gives weight_hh's gradient gives the bias's too.
struct PreviousOutputs {
  Recurrence layer;
  Sequences outputs;
  /// Wide [D][B][outputs].
  void* initial;
  void* to;

  HOTLAYERS_HOST_DEVICE static int width(const Problem& problem) {
    return problem.padded_outputs() + (problem.has_bias ? kRun : 0);
  }

  int64_t count() const { return layer.rows() * layer.directions * width(layer) / kRun; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const int runs = width(layer) / kRun;
    const auto row = static_cast<int>(index / (layer.directions * runs));
    const auto run = static_cast<int>(index - int64_t{row} * layer.directions * runs);
    const int direction = run / runs;
    const int unit = run % runs * kRun;
    const int time = row / layer.batch;
    const int sequence = row % layer.batch;
    const int before = layer.is_reversed(direction) ? time + 1 : time - 1;
    const int length = layer.length_of(sequence);

    Run<T> values{};
    if (unit == layer.padded_outputs()) {
      values[0] = static_cast<T>(Real{1});
    } else if (time < length && (before < 0 || before == length)) {
      const int64_t at = layer.in_states(sequence, direction, layer.padded_outputs(), unit);
      values = Run<Real>::at(initial, at).template as<T>();
    } else if (time < length) {
      for (int i = 0; i < kRun; ++i) {
        if (unit + i < outputs.units)
          values[i] = outputs.at<T>(before, sequence, direction, unit + i);
      }
    }
    Run<T>::at(to, index * kRun) = values;
  }
};

}  // namespace hotlayers::recurrent
