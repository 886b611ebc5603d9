#pragma once

#include "ops/lstm/cell.h"
#include "ops/lstm/recurrence.h"
#include "ops/lstm/run.h"

// What the stepwise path does between its matrix products.

namespace hotlayers::recurrent {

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

 protected:
  /// A run of units of one sequence.
  struct Place {
    int direction, sequence, unit, time;
    bool active;
    /// Its index into buffers of [D][B][width], and of [rows][D][width].
    int64_t in_states, in_rows;
  };

  int64_t runs(int width) const { return int64_t{layer.directions} * layer.batch * width / kRun; }

  HOTLAYERS_HOST_DEVICE Place place_of(int64_t run, int width) const {
    const auto state = static_cast<int>(run * kRun / width);
    const int direction = state < layer.batch ? 0 : 1;
    const int sequence = state - direction * layer.batch;
    const auto unit = static_cast<int>(run * kRun - int64_t{state} * width);
    const int length = layer.length_of(sequence);
    const int time = layer.time_of(step, length, direction);
    return {direction,
            sequence,
            unit,
            time,
            step < length,
            run * kRun,
            layer.in_rows(time, sequence, direction, width, unit)};
  }

  /// Makes `hidden` the output, the state, and the next step's operand.
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void emit(const Place& place, Run<Real> hidden) const {
    // A zero weight times an infinite input would leave NaN in the padding.
    for (int i = 0; i < kRun; ++i) {
      hidden[i] = place.active && place.unit + i < layer.outputs ? hidden[i] : 0;
    }
    if (place.active) Run<Real>::at(layer.hidden_states, place.in_states) = hidden;
    const Run<T> rounded = hidden.template as<T>();
    Run<T>::at(buffers.operand, place.in_states) = rounded;
    for (int i = 0; i < kRun; ++i) {
      if (place.unit + i >= layer.sequences.units) break;
      layer.sequences.at<T>(place.time, place.sequence, place.direction, place.unit + i) =
          rounded[i];
    }
  }

  /// The whole gradient of the hidden state. It clears the part that came from later steps.
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE Run<Real> collect(const Place& place) const {
    if (!place.active) return {};
    Run<Real> total = Run<Real>::at(layer.hidden_states, place.in_states);
    Run<Real>::at(layer.hidden_states, place.in_states) = {};
    for (int i = 0; i < kRun; ++i) {
      if (place.unit + i >= layer.sequences.units) break;
      total[i] += static_cast<Real>(
          layer.sequences.at<T>(place.time, place.sequence, place.direction, place.unit + i));
    }
    return total;
  }
};

struct CellStep : Step {
  int64_t count() const { return runs(layer.padded_units()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const int width = layer.padded_units();
    const Place place = place_of(index, width);
    auto& gates = Run<Gates<T>>::at(layer.gates, place.in_rows);
    auto& states = Run<Real>::at(layer.cell_states, place.in_states);
    const auto& recurrent = Run<Gates<Real>>::at(buffers.sums, place.in_states);
    const auto bias = [&](int which) -> const auto& {
      const int row = which * layer.directions + place.direction;
      return Run<Gates<Real>>::at(layer.biases, row * width + place.unit);
    };

    Run<Gates<Real>> sums;
    Run<Real> hidden;
    Run<Real> next;
    for (int i = 0; i < kRun; ++i) {
      sums[i] = gates[i].template as<Real>() + bias(0)[i] + bias(1)[i] + recurrent[i];
    }
    for (int i = 0; i < kRun; ++i) {
      const Cell<Numerics> cell(sums[i], states[i]);
      next[i] = cell.state();
      hidden[i] = cell.hidden();
    }
    if (layer.cells != nullptr) {
      for (int i = 0; i < kRun; ++i) gates[i] = sums[i].template as<T>();
      Run<T>::at(layer.cells, place.in_rows) = states.template as<T>();
    }
    if (place.active) states = next;
    if (!layer.projects) return emit<T>(place, hidden);
    for (int i = 0; i < kRun; ++i) hidden[i] = place.unit + i < layer.units ? hidden[i] : 0;
    Run<T>::at(buffers.projection_operand, place.in_states) = hidden.template as<T>();
  }
};

struct ProjectionStep : Step {
  int64_t count() const { return runs(layer.padded_outputs()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const Place place = place_of(index, layer.padded_outputs());
    emit<typename Numerics::Element>(
        place, Run<typename Numerics::Real>::at(buffers.projection_sums, place.in_states));
  }
};

struct ProjectionGradStep : Step {
  int64_t count() const { return runs(layer.padded_outputs()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    const Place place = place_of(index, layer.padded_outputs());
    const Run<T> gradient = collect<T, typename Numerics::Real>(place).template as<T>();
    Run<T>::at(buffers.projection_operand, place.in_states) = gradient;
    Run<T>::at(layer.projected_grads, place.in_rows) = gradient;
  }
};

struct CellGradStep : Step {
  int64_t count() const { return runs(layer.padded_units()); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const Place place = place_of(index, layer.padded_units());
    Run<Gates<T>> gate_grads{};
    Run<T> unprojected{};
    if (place.active) {
      const auto& gates = Run<Gates<T>>::at(layer.gates, place.in_rows);
      const auto previous = Run<T>::at(layer.cells, place.in_rows).template as<Real>();
      const Run<Real> hidden_grads = layer.projects
                                         ? Run<Real>::at(buffers.projection_sums, place.in_states)
                                         : collect<T, Real>(place);
      Run<Real> state_grads = Run<Real>::at(layer.cell_states, place.in_states);
      for (int i = 0; i < kRun; ++i) {
        const Cell<Numerics> cell(gates[i].template as<Real>(), previous[i]);
        const auto gradients = cell.slopes().backward(hidden_grads[i], state_grads[i]);
        state_grads[i] = gradients.previous;
        gate_grads[i] = gradients.sums.template as<T>();
        unprojected[i] = static_cast<T>(cell.hidden());
      }
      Run<Real>::at(layer.cell_states, place.in_states) = state_grads;
      for (int i = 0; i < kRun; ++i) {
        if (place.unit + i >= layer.units) gate_grads[i] = {};
      }
    }
    Run<Gates<T>>::at(buffers.operand, place.in_states) = gate_grads;
    Run<Gates<T>>::at(layer.gate_grads, place.in_rows) = gate_grads;
    if (layer.projects) Run<T>::at(layer.unprojected, place.in_rows) = unprojected;
  }
};

}  // namespace hotlayers::recurrent
