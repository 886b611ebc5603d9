#pragma once

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/cell.h"
#include "ops/lstm/recurrence.h"

// The elementwise work before and after the loop of a folded projection. See folded_projection.h.

namespace hotlayers::lstm_detail {

/// Adds wide [D][B][units][4] to the gates of each sequence's first step.
struct AddToFirstStep {
  Recurrence layer;
  void* sums;

  int64_t count() const {
    return int64_t{layer.directions} * layer.batch * layer.padded_gates() / kVectorWidth;
  }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const int width = layer.padded_gates();
    const auto state = static_cast<int>(index * kVectorWidth / width);
    const auto column = static_cast<int>(index * kVectorWidth % width);
    const int direction = state / layer.batch;
    const int sequence = state % layer.batch;
    const int length = layer.length_of(sequence);
    if (length == 0) return;
    const int position = layer.position_of(layer.time_of(0, length, direction));
    auto& gates = AlignedVector<T>::at(layer.gates,
                                       layer.in_rows(position, sequence, direction, width, column));
    const auto& added = AlignedVector<Real>::at(sums, index * kVectorWidth);
    gates = (gates.template as<Real>() + added).template as<T>();
  }
};

/// Work on each vector of [rows][D][outputs].
struct OnProjectedRows {
  Recurrence layer;
  /// A buffer of that shape, which each kind of work describes.
  void* rows;

  int64_t count() const {
    return layer.rows() * layer.directions * layer.padded_outputs() / kVectorWidth;
  }

 protected:
  template <class Real>
  HOTLAYERS_HOST_DEVICE AlignedVector<Real>& state_of(const RowVector& row) const {
    return AlignedVector<Real>::at(
        layer.hidden_states,
        layer.in_states(row.sequence, row.direction, layer.padded_outputs(), row.unit));
  }

  /// Calls `body(i, element)` for those of the vector's units that `layer.sequences` has.
  template <class T, class Body>
  HOTLAYERS_HOST_DEVICE void visit_sequences(const RowVector& row, const Body& body) const {
    const int position = layer.position_of(row.time);
    for (int i = 0; i < kVectorWidth && row.unit + i < layer.sequences.units; ++i) {
      body(i, layer.sequences.at<T>(position, row.sequence, row.direction, row.unit + i));
    }
  }
};

/// Makes the projected `rows` the outputs, and the last step's the state.
struct EmitProjected : OnProjectedRows {
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const RowVector row(layer, layer.padded_outputs(), index);
    AlignedVector<T> hidden{};
    // A zero weight times an infinite input would leave NaN in the padding.
    for (int i = 0; i < kVectorWidth && row.has_step(0) && row.unit + i < layer.outputs; ++i) {
      hidden[i] = AlignedVector<T>::at(rows, index * kVectorWidth)[i];
    }
    visit_sequences<T>(row, [&](int i, T& output) { output = hidden[i]; });
    if (row.has_step(0) && !row.has_step(1)) state_of<Real>(row) = hidden.template as<Real>();
  }
};

/// Fills `rows` with the hidden states' gradients from outside the layer: those of the outputs, and
/// of the final state.
struct CollectOutputGrads : OnProjectedRows {
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const RowVector row(layer, layer.padded_outputs(), index);
    AlignedVector<Real> total{};
    if (row.has_step(0)) {
      if (!row.has_step(1)) total = state_of<Real>(row);
      visit_sequences<T>(row, [&](int i, T gradient) { total[i] += static_cast<Real>(gradient); });
    }
    AlignedVector<T>::at(rows, index * kVectorWidth) = total.template as<T>();
  }
};

/// The `rows` hold the gradient of the hidden state that each step started from. It completes
/// that of the step before, or is the initial state's.
struct PassGradsBack : OnProjectedRows {
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const RowVector row(layer, layer.padded_outputs(), index);
    if (!row.has_step(0)) return;
    const auto carried = AlignedVector<T>::at(rows, index * kVectorWidth).template as<Real>();
    if (!row.has_step(-1)) {
      state_of<Real>(row) = carried;
      return;
    }
    auto& before = AlignedVector<T>::at(
        layer.projected_grads, layer.in_rows(layer.position_of(row.time - row.onward), row.sequence,
                                             row.direction, layer.padded_outputs(), row.unit));
    before = (before.template as<Real>() + carried).template as<T>();
  }
};

/// Computes the hidden states before their projection again, from the reserve.
struct RecomputeUnprojected {
  Recurrence layer;

  int64_t count() const {
    return layer.rows() * layer.directions * layer.padded_units() / kVectorWidth;
  }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    AlignedVector<T> hidden{};
    if (RowVector(layer, layer.padded_units(), index).has_step(0)) {
      const auto& gates = AlignedVector<Gates<T>>::at(layer.gates, index * kVectorWidth);
      const auto previous =
          AlignedVector<T>::at(layer.cells, index * kVectorWidth).template as<Real>();
      for (int i = 0; i < kVectorWidth; ++i) {
        const LstmCell<Numerics> cell(gates[i].template as<Real>(), previous[i]);
        hidden[i] = static_cast<T>(cell.hidden());
      }
    }
    AlignedVector<T>::at(layer.unprojected, index * kVectorWidth) = hidden;
  }
};

}  // namespace hotlayers::lstm_detail
