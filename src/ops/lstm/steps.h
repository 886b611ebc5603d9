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

/// An item of a step's work: `kWidth` units of one sequence.
template <int kWidth>
struct Item {
  int direction, sequence, unit, position;
  bool active;
  int64_t state_index, row_index;
};

/// An item's part of a buffer of [D][B][width].
template <class T, int kWidth>
HOTLAYERS_HOST_DEVICE AlignedVector<T, kWidth>& in_states(void* buffer, const Item<kWidth>& item) {
  return AlignedVector<T, kWidth>::at(buffer, item.state_index);
}

/// An item's part of a buffer of [rows][D][width].
template <class T, int kWidth>
HOTLAYERS_HOST_DEVICE AlignedVector<T, kWidth>& in_rows(void* buffer, const Item<kWidth>& item) {
  return AlignedVector<T, kWidth>::at(buffer, item.row_index);
}

/// What the work of a step has in common.
struct Step {
  Recurrence layer;
  StepBuffers buffers;
  int step;
  /// Those that have a row at this step.
  int sequences = layer.sequences_at(step);

  int64_t elements(int width) const { return int64_t{layer.directions} * sequences * width; }

  template <int kWidth>
  HOTLAYERS_HOST_DEVICE Item<kWidth> item_of(int64_t index, int width) const {
    const auto state = static_cast<int>(index * kWidth / width);
    const int direction = state < sequences ? 0 : 1;
    const int sequence = state - direction * sequences;
    const auto unit = static_cast<int>(index * kWidth - int64_t{state} * width);
    return item_from<kWidth>(direction, sequence, unit, width);
  }

  template <int kWidth>
  HOTLAYERS_HOST_DEVICE Item<kWidth> item_from(int direction, int sequence, int unit,
                                               int width) const {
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
  template <class T, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void emit(const Item<kWidth>& item,
                                  AlignedVector<Real, kWidth> hidden) const {
    // A zero weight times an infinite input would leave NaN in the padding.
    for (int i = 0; i < kWidth; ++i) {
      hidden[i] = item.active && item.unit + i < layer.outputs ? hidden[i] : 0;
    }
    if (item.active) in_states<Real>(layer.hidden_states, item) = hidden;
    const auto rounded = hidden.template as<T>();
    in_states<T>(buffers.operand, item) = rounded;
    for (int i = 0; i < kWidth; ++i) {
      if (item.unit + i >= layer.sequences.units) break;
      layer.sequences.at<T>(item.position, item.sequence, item.direction, item.unit + i) =
          rounded[i];
    }
  }

  /// The whole gradient of the hidden state: the part from later steps, and the output's.
  template <class T, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE AlignedVector<Real, kWidth> collect(const Item<kWidth>& item) const {
    if (!item.active) return {};
    auto total = in_states<Real>(layer.hidden_states, item);
    for (int i = 0; i < kWidth; ++i) {
      if (item.unit + i >= layer.sequences.units) break;
      total[i] += static_cast<Real>(
          layer.sequences.at<T>(item.position, item.sequence, item.direction, item.unit + i));
    }
    return total;
  }
};

template <CellKind kKind, int kWidth>
struct CellStep : Step {
  int64_t count() const { return elements(layer.padded_units()) / kWidth; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const auto item = item_of<kWidth>(index, layer.padded_units());
    finish<Numerics>(item, in_states<Gates<typename Numerics::Real>>(buffers.sums, item));
  }

  template <class Numerics, class Real = typename Numerics::Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item<kWidth>& item,
                                    const AlignedVector<Gates<Real>, kWidth>& recurrent) const {
    using T = typename Numerics::Element;
    using Cell = CellOf<kKind, Numerics>;
    const int width = layer.padded_units();
    auto& gates = in_rows<Gates<T>>(layer.gates, item);
    auto& states = in_states<Real>(layer.cell_states, item);
    const auto bias = [&](int which) -> const auto& {
      const int row = which * layer.directions + item.direction;
      return AlignedVector<Gates<Real>, kWidth>::at(layer.biases, row * width + item.unit);
    };

    // No product may have written the gates of padding.
    if (!item.active) gates = {};
    AlignedVector<Gates<Real>, kWidth> sums;
    AlignedVector<Real, kWidth> hidden;
    AlignedVector<Real, kWidth> next;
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
      in_rows<T>(layer.cells, item) = states.template as<T>();
    }
    if (item.active) states = next;
    if (!layer.projects) return emit<T>(item, hidden);
    for (int i = 0; i < kWidth; ++i) hidden[i] = item.unit + i < layer.units ? hidden[i] : 0;
    in_states<T>(buffers.projection_operand, item) = hidden.template as<T>();
  }
};

template <int kWidth>
struct ProjectionStep : Step {
  int64_t count() const { return elements(layer.padded_outputs()) / kWidth; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const auto item = item_of<kWidth>(index, layer.padded_outputs());
    emit<typename Numerics::Element>(
        item, in_states<typename Numerics::Real>(buffers.projection_sums, item));
  }
};

template <int kWidth>
struct ProjectionGradStep : Step {
  int64_t count() const { return elements(layer.padded_outputs()) / kWidth; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const auto item = item_of<kWidth>(index, layer.padded_outputs());
    const auto gradient = collect<T, Real>(item).template as<T>();
    if (item.active) in_states<Real>(layer.hidden_states, item) = {};
    in_states<T>(buffers.projection_operand, item) = gradient;
    in_rows<T>(layer.projected_grads, item) = gradient;
  }
};

template <CellKind kKind, int kWidth>
struct CellGradStep : Step {
  int64_t count() const { return elements(layer.padded_units()) / kWidth; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Real = typename Numerics::Real;
    const auto item = item_of<kWidth>(index, layer.padded_units());
    finish<Numerics>(item, layer.projects ? in_states<Real>(buffers.projection_sums, item)
                                          : collect<typename Numerics::Element, Real>(item));
  }

  template <class Numerics, class Real = typename Numerics::Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item<kWidth>& item,
                                    AlignedVector<Real, kWidth> hidden_grads) const {
    using T = typename Numerics::Element;
    using Cell = CellOf<kKind, Numerics>;
    AlignedVector<Gates<T>, kWidth> gate_grads{};
    AlignedVector<T, kWidth> unprojected{};
    if (item.active) {
      const auto gates = in_rows<Gates<T>>(layer.gates, item);
      const auto previous = in_rows<T>(layer.cells, item).template as<Real>();
      auto state_grads = in_states<Real>(layer.cell_states, item);
      for (int i = 0; i < kWidth; ++i) {
        const Cell cell(gates[i].template as<Real>(), previous[i]);
        const auto gradients = cell.slopes().backward(hidden_grads[i], state_grads[i]);
        state_grads[i] = gradients.previous;
        gate_grads[i] = gradients.sums.template as<T>();
        unprojected[i] = static_cast<T>(cell.hidden());
      }
      // The next product adds to what is left in the hidden state's gradient.
      if (!layer.projects) {
        in_states<Real>(layer.hidden_states, item) =
            Cell::kStateIsHidden ? state_grads : AlignedVector<Real, kWidth>{};
      }
      if (!Cell::kStateIsHidden) in_states<Real>(layer.cell_states, item) = state_grads;
      for (int i = 0; i < kWidth; ++i) {
        if (item.unit + i >= layer.units) gate_grads[i] = {};
      }
    }
    in_states<Gates<T>>(buffers.operand, item) = gate_grads;
    in_rows<Gates<T>>(layer.gate_grads, item) = gate_grads;
    if (layer.projects) in_rows<T>(layer.unprojected, item) = unprojected;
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
