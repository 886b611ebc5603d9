#pragma once

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/cell.h"
#include "ops/lstm/recurrence.h"

// What the stepwise path does between its matrix products.

namespace hotlayers::lstm_detail {

/// Buffers of one step, each [D][B][its width].
struct StepBuffers {
  /// The recurrent product's operand: the hidden state, or the gates' gradient.
  void* operand;
  /// Its wide result, in the forward pass. The backward pass adds into the state.
  void* sums;
  /// The same for the projection.
  void* projection_operand;
  void* projection_sums;
};

struct Step {
  Recurrence layer;
  StepBuffers buffers;
  int step;
  /// Those that have a row at this step.
  int sequences = layer.sequences_at(step);
};

/// What the work of a step has in common. An item is `kWidth` units of one sequence.
template <int kWidth>
struct StepItems : Step {
  template <class T>
  using Vector = AlignedVector<T, kWidth>;

  struct Place {
    int direction, sequence, unit, position;
    bool active;
    /// Its index into buffers of [D][B][width], and of [rows][D][width].
    int64_t in_states, in_rows;
  };

  int64_t vectors(int width) const {
    return int64_t{layer.directions} * sequences * width / kWidth;
  }

  HOTLAYERS_HOST_DEVICE Place place_of(int64_t vector, int width) const {
    const auto state = static_cast<int>(vector * kWidth / width);
    const int direction = state < sequences ? 0 : 1;
    const int sequence = state - direction * sequences;
    const auto unit = static_cast<int>(vector * kWidth - int64_t{state} * width);
    return place_at(direction, sequence, unit, width);
  }

  HOTLAYERS_HOST_DEVICE Place place_at(int direction, int sequence, int unit, int width) const {
    const int length = layer.length_of(sequence);
    const int position = layer.position_of(layer.time_of(step, length, direction));
    return {direction,
            sequence,
            unit,
            position,
            step < length,
            layer.in_states(sequence, direction, width, unit),
            layer.in_rows(position, sequence, direction, width, unit)};
  }

  /// Makes `hidden` the output, the state, and the next step's operand.
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void emit(const Place& place, Vector<Real> hidden) const {
    // A zero weight times an infinite input would leave NaN in the padding.
    for (int i = 0; i < kWidth; ++i) {
      hidden[i] = place.active && place.unit + i < layer.outputs ? hidden[i] : 0;
    }
    if (place.active) Vector<Real>::at(layer.hidden_states, place.in_states) = hidden;
    const Vector<T> rounded = hidden.template as<T>();
    Vector<T>::at(buffers.operand, place.in_states) = rounded;
    for (int i = 0; i < kWidth; ++i) {
      if (place.unit + i >= layer.sequences.units) break;
      layer.sequences.at<T>(place.position, place.sequence, place.direction, place.unit + i) =
          rounded[i];
    }
  }

  /// The whole gradient of the hidden state: the part from later steps, and the output's.
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE Vector<Real> collect(const Place& place) const {
    if (!place.active) return {};
    Vector<Real> total = Vector<Real>::at(layer.hidden_states, place.in_states);
    for (int i = 0; i < kWidth; ++i) {
      if (place.unit + i >= layer.sequences.units) break;
      total[i] += static_cast<Real>(
          layer.sequences.at<T>(place.position, place.sequence, place.direction, place.unit + i));
    }
    return total;
  }
};

template <CellKind kKind, int kWidth>
struct CellStep : StepItems<kWidth> {
  using Step::buffers, Step::layer;
  template <class T>
  using Vector = AlignedVector<T, kWidth>;

  int64_t count() const { return this->vectors(layer.padded_units()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Sums = Vector<Gates<typename Numerics::Real>>;
    const auto place = this->place_of(index, layer.padded_units());
    finish<Numerics>(place, Sums::at(buffers.sums, place.in_states));
  }

  template <class Numerics, class Real = typename Numerics::Real>
  HOTLAYERS_HOST_DEVICE void finish(const typename StepItems<kWidth>::Place& place,
                                    const Vector<Gates<Real>>& recurrent) const {
    using T = typename Numerics::Element;
    using Cell = CellOf<kKind, Numerics>;
    const int width = layer.padded_units();
    auto& gates = Vector<Gates<T>>::at(layer.gates, place.in_rows);
    auto& states = Vector<Real>::at(layer.cell_states, place.in_states);
    const auto bias = [&](int which) -> const auto& {
      const int row = which * layer.directions + place.direction;
      return Vector<Gates<Real>>::at(layer.biases, row * width + place.unit);
    };

    Vector<Gates<Real>> sums;
    Vector<Real> hidden;
    Vector<Real> next;
    for (int i = 0; i < kWidth; ++i) {
      sums[i] = Cell::of_input(gates[i].template as<Real>()) + bias(0)[i] + bias(1)[i] +
                Cell::of_hidden(recurrent[i]);
    }
    for (int i = 0; i < kWidth; ++i) {
      const Cell cell(sums[i], states[i]);
      next[i] = cell.state();
      hidden[i] = cell.hidden();
    }
    if (layer.cells != nullptr) {
      for (int i = 0; i < kWidth; ++i) gates[i] = sums[i].template as<T>();
      Vector<T>::at(layer.cells, place.in_rows) = states.template as<T>();
    }
    if (place.active) states = next;
    if (!layer.projects) return this->template emit<T>(place, hidden);
    for (int i = 0; i < kWidth; ++i) hidden[i] = place.unit + i < layer.units ? hidden[i] : 0;
    Vector<T>::at(buffers.projection_operand, place.in_states) = hidden.template as<T>();
  }
};

template <int kWidth>
struct ProjectionStep : StepItems<kWidth> {
  using Step::buffers, Step::layer;
  template <class T>
  using Vector = AlignedVector<T, kWidth>;

  int64_t count() const { return this->vectors(layer.padded_outputs()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const auto place = this->place_of(index, layer.padded_outputs());
    this->template emit<typename Numerics::Element>(
        place, Vector<typename Numerics::Real>::at(buffers.projection_sums, place.in_states));
  }
};

template <int kWidth>
struct ProjectionGradStep : StepItems<kWidth> {
  using Step::buffers, Step::layer;
  template <class T>
  using Vector = AlignedVector<T, kWidth>;

  int64_t count() const { return this->vectors(layer.padded_outputs()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const auto place = this->place_of(index, layer.padded_outputs());
    const Vector<T> gradient = this->template collect<T, Real>(place).template as<T>();
    if (place.active) Vector<Real>::at(layer.hidden_states, place.in_states) = {};
    Vector<T>::at(buffers.projection_operand, place.in_states) = gradient;
    Vector<T>::at(layer.projected_grads, place.in_rows) = gradient;
  }
};

template <CellKind kKind, int kWidth>
struct CellGradStep : StepItems<kWidth> {
  using Step::buffers, Step::layer;
  template <class T>
  using Vector = AlignedVector<T, kWidth>;

  int64_t count() const { return this->vectors(layer.padded_units()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    using Cell = CellOf<kKind, Numerics>;
    const auto place = this->place_of(index, layer.padded_units());
    Vector<Gates<T>> gate_grads{};
    Vector<T> unprojected{};
    if (place.active) {
      const auto gates = Vector<Gates<T>>::at(layer.gates, place.in_rows);
      const auto previous = Vector<T>::at(layer.cells, place.in_rows).template as<Real>();
      const Vector<Real> hidden_grads =
          layer.projects ? Vector<Real>::at(buffers.projection_sums, place.in_states)
                         : this->template collect<T, Real>(place);
      Vector<Real> state_grads = Vector<Real>::at(layer.cell_states, place.in_states);
      for (int i = 0; i < kWidth; ++i) {
        const Cell cell(gates[i].template as<Real>(), previous[i]);
        const auto gradients = cell.slopes().backward(hidden_grads[i], state_grads[i]);
        state_grads[i] = gradients.previous;
        gate_grads[i] = gradients.sums.template as<T>();
        unprojected[i] = static_cast<T>(cell.hidden());
      }
      // The next product adds to what is left in the hidden state's gradient.
      if (!layer.projects) {
        Vector<Real>::at(layer.hidden_states, place.in_states) =
            Cell::kStateIsHidden ? state_grads : Vector<Real>{};
      }
      if (!Cell::kStateIsHidden) Vector<Real>::at(layer.cell_states, place.in_states) = state_grads;
      for (int i = 0; i < kWidth; ++i) {
        if (place.unit + i >= layer.units) gate_grads[i] = {};
      }
    }
    Vector<Gates<T>>::at(buffers.operand, place.in_states) = gate_grads;
    Vector<Gates<T>>::at(layer.gate_grads, place.in_rows) = gate_grads;
    if (layer.projects) Vector<T>::at(layer.unprojected, place.in_rows) = unprojected;
  }
};

template <int kWidth>
using LstmStep = CellStep<CellKind::kLstm, kWidth>;
template <int kWidth>
using GruStep = CellStep<CellKind::kGru, kWidth>;
template <int kWidth>
using LstmGradStep = CellGradStep<CellKind::kLstm, kWidth>;
template <int kWidth>
using GruGradStep = CellGradStep<CellKind::kGru, kWidth>;

}  // namespace hotlayers::lstm_detail
