#pragma once

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/cell.h"
#include "ops/lstm/recurrence.h"

// What the stepwise path does between its matrix products. Work has a `run` for sums
// that lie in memory. A kernel that has the sums itself calls `load` early, and then `finish`.

namespace hotlayers::lstm_detail {

/// The neighbouring units of a thread's item, in a kernel that has the sums itself.
inline constexpr int kPair = 2;

/// Buffers of one step, each [D][B][its width], with the sequences in the order of their places.
struct StepBuffers {
  /// The recurrent product's operand, which this step writes: the hidden state, or the gates'
  /// gradient.
  void* operand;
  /// The one that the step before wrote. It is another buffer if one kernel reads and writes.
  void* previous;
  /// The wide result of a product.
  void* sums;
  void* projection_operand;
  void* projection_sums;

  HOTLAYERS_HOST_DEVICE StepBuffers next() const {
    return {previous, operand, sums, projection_operand, projection_sums};
  }
};

/// An item of a step's work: some neighbouring units of one sequence.
struct Item {
  int direction, sequence, unit, position;
  /// The steps that the sequence has after this one. It is negative in the padding.
  int later_steps;
  /// Where it lies in the step's buffers, in the states, and in a buffer of [rows][D][width].
  int64_t in_buffers, in_states, in_rows;

  HOTLAYERS_HOST_DEVICE bool is_active() const { return later_steps >= 0; }

  HOTLAYERS_HOST_DEVICE Item shifted(int units) const {
    return {direction,   sequence,           unit + units,      position,
            later_steps, in_buffers + units, in_states + units, in_rows + units};
  }
};

/// What the work of a step has in common.
struct Step {
  Recurrence layer;
  StepBuffers buffers;
  int step;
  /// Those that have a row at this step.
  int sequences;

  HOTLAYERS_HOST_DEVICE Item item_at(int direction, int place, int unit, int width) const {
    const int sequence = layer.sequence_at(place);
    const int length = layer.length_of(sequence);
    const int position = layer.position_of(layer.time_of(step, length, direction));
    return {direction,
            sequence,
            unit,
            position,
            length - 1 - step,
            layer.in_states(place, direction, width, unit),
            layer.in_states(sequence, direction, width, unit),
            layer.in_rows(position, sequence, direction, width, unit)};
  }
};

/// Work on items of `kWidth` of the cells' units, or of the outputs.
template <int kWidth, bool kOnCells>
struct StepWork : Step {
  template <class T>
  using Each = AlignedVector<T, kWidth>;

  HOTLAYERS_HOST_DEVICE int width() const {
    return kOnCells ? layer.padded_units() : layer.padded_outputs();
  }
  HOTLAYERS_HOST_DEVICE int64_t count() const {
    return int64_t{layer.directions} * sequences * (width() / kWidth);
  }

  HOTLAYERS_HOST_DEVICE Item item_of(int64_t index) const {
    const auto state = static_cast<int>(index * kWidth / width());
    const int direction = state < sequences ? 0 : 1;
    const auto unit = static_cast<int>(index * kWidth - int64_t{state} * width());
    return item_at(direction, state - direction * sequences, unit, width());
  }

 protected:
  template <class T>
  HOTLAYERS_HOST_DEVICE static Each<T>& at(void* buffer, int64_t index) {
    return Each<T>::at(buffer, index);
  }

  template <class T>
  HOTLAYERS_HOST_DEVICE T* in_sequences(const Item& item) const {
    return &layer.sequences.at<T>(item.position, item.sequence, item.direction, item.unit);
  }

  template <class T>
  HOTLAYERS_HOST_DEVICE void store_output(const Item& item, const Each<T>& output) const {
    T* to = in_sequences<T>(item);
    const int units = layer.sequences.units - item.unit;
    const int64_t stride = layer.sequences.unit_stride;
    if (units >= kWidth && stride == 1 && reinterpret_cast<uintptr_t>(to) % alignof(Each<T>) == 0) {
      at<T>(to, 0) = output;
      return;
    }
    for (int i = 0; i < kWidth; ++i) {
      if (i < units) to[i * stride] = output[i];
    }
  }

  template <class T>
  HOTLAYERS_HOST_DEVICE Each<T> load_output_grad(const Item& item) const {
    Each<T> grads{};
    const int64_t first =
        layer.sequences.offset_of(item.position, item.sequence, item.direction, item.unit);
    for (int i = 0; i < kWidth; ++i) {
      if (item.unit + i >= layer.sequences.units) continue;
      grads[i] = static_cast<T*>(layer.sequences.data)[first + i * layer.sequences.unit_stride];
    }
    return grads;
  }

  /// A zero weight times an infinite input would leave NaN in the units of padding.
  template <class T>
  HOTLAYERS_HOST_DEVICE static Each<T> without_padding(const Item& item, Each<T> values,
                                                       int units) {
    for (int i = 0; i < kWidth; ++i) {
      if (item.unit + i >= units) values[i] = {};
    }
    return values;
  }

  /// Makes `hidden` the output and the next step's operand, and at the end the state.
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void emit(const Item& item, Each<Real> hidden) const {
    hidden = without_padding(item, hidden, layer.outputs);
    const Each<T> rounded = hidden.template as<T>();
    at<T>(buffers.operand, item.in_buffers) = rounded;
    store_output(item, rounded);
    if (item.later_steps == 0) at<Real>(layer.hidden_states, item.in_states) = hidden;
  }
};

/// The hidden state that the first step starts from.
template <int kWidth>
struct FirstOperand : StepWork<kWidth, false> {
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    const Item item = this->item_of(index);
    AlignedVector<T, kWidth>::at(this->buffers.previous, item.in_buffers) =
        AlignedVector<typename Numerics::Real, kWidth>::at(this->layer.hidden_states,
                                                           item.in_states)
            .template as<T>();
  }
};

template <int kWidth>
struct CellStep : StepWork<kWidth, true> {
  using Step::buffers, Step::layer;
  template <class T>
  using Each = AlignedVector<T, kWidth>;

  template <class T, class Real>
  struct Inputs {
    Each<Gates<T>> gates;
    Each<Real> states;
  };

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Real = typename Numerics::Real;
    const Item item = this->item_of(index);
    if (!item.is_active()) return clear<Numerics>(item);
    finish<Numerics>(item, load<Numerics>(item), load_sums<Real>(item),
                     biases_of<Real>(item.direction, item.unit));
  }

  template <class Real>
  HOTLAYERS_HOST_DEVICE Each<Gates<Real>> biases_of(int direction, int unit) const {
    Each<Gates<Real>> biases;
    for (int i = 0; i < kWidth; ++i) biases[i] = layer.template bias_of<Real>(direction, unit + i);
    return biases;
  }

  template <class Numerics, class T = typename Numerics::Element,
            class Real = typename Numerics::Real>
  HOTLAYERS_HOST_DEVICE Inputs<T, Real> load(const Item& item) const {
    return {Each<Gates<T>>::at(layer.gates, item.in_rows),
            Each<Real>::at(layer.cell_states, item.in_states)};
  }

  template <class Numerics, class T, class Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item& item, const Inputs<T, Real>& inputs,
                                    const Each<Gates<Real>>& recurrent,
                                    const Each<Gates<Real>>& biases) const {
    const Results<Real> results = layer.is_gru
                                      ? update<GruCell<Numerics>>(inputs, recurrent, biases)
                                      : update<LstmCell<Numerics>>(inputs, recurrent, biases);
    if (layer.projects) {
      Each<T>::at(buffers.projection_operand, item.in_buffers) =
          this->without_padding(item, results.hidden, layer.units).template as<T>();
    } else {
      this->template emit<T>(item, results.hidden);
    }
    Each<Real>::at(layer.cell_states, item.in_states) = results.states;
    if (layer.cells == nullptr) return;
    Each<Gates<T>> sums;
    for (int i = 0; i < kWidth; ++i) sums[i] = results.sums[i].template as<T>();
    Each<Gates<T>>::at(layer.gates, item.in_rows) = sums;
    Each<T>::at(layer.cells, item.in_rows) = inputs.states.template as<T>();
  }

  /// Writes a row of padding, in the reserve too, so that all its bits are the same on every run.
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void clear(const Item& item) const {
    using T = typename Numerics::Element;
    if (!layer.projects) this->store_output(item, Each<T>{});
    if (layer.cells == nullptr) return;
    Each<Gates<T>>::at(layer.gates, item.in_rows) = {};
    Each<T>::at(layer.cells, item.in_rows) = {};
  }

 private:
  template <class Real>
  struct Results {
    Each<Gates<Real>> sums;
    Each<Real> states, hidden;
  };

  template <class Real>
  HOTLAYERS_HOST_DEVICE Each<Gates<Real>> load_sums(const Item& item) const {
    if (!layer.is_gru) return Each<Gates<Real>>::at(buffers.sums, item.in_buffers);
    const auto found = Each<RecurrentGates<Real>>::at(buffers.sums, item.in_buffers);
    Each<Gates<Real>> sums;
    for (int i = 0; i < kWidth; ++i) sums[i] = found[i].with_gap();
    return sums;
  }

  template <class Cell, class T, class Real>
  HOTLAYERS_HOST_DEVICE static Results<Real> update(const Inputs<T, Real>& inputs,
                                                    const Each<Gates<Real>>& recurrent,
                                                    const Each<Gates<Real>>& biases) {
    Results<Real> results;
    for (int i = 0; i < kWidth; ++i) {
      results.sums[i] = Cell::of_input(inputs.gates[i].template as<Real>()) + biases[i] +
                        Cell::of_hidden(recurrent[i]);
    }
    for (int i = 0; i < kWidth; ++i) {
      const Cell cell(results.sums[i], inputs.states[i]);
      results.states[i] = cell.state();
      results.hidden[i] = cell.hidden();
    }
    return results;
  }
};

template <int kWidth>
struct ProjectionStep : StepWork<kWidth, false> {
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Sums = AlignedVector<typename Numerics::Real, kWidth>;
    const Item item = this->item_of(index);
    if (!item.is_active()) return clear<Numerics>(item);
    finish<Numerics>(item, Sums::at(this->buffers.projection_sums, item.in_buffers));
  }

  template <class Numerics, class Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item& item,
                                    const AlignedVector<Real, kWidth>& sums) const {
    this->template emit<typename Numerics::Element>(item, sums);
  }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void clear(const Item& item) const {
    this->store_output(item, AlignedVector<typename Numerics::Element, kWidth>{});
  }
};

// In the backward pass, cuBLAS adds the gradient that a step passes back to the hidden state's. A
// kernel of ours gives it to the next `finish` instead.

template <int kWidth>
struct ProjectionGradStep : StepWork<kWidth, false> {
  using Step::buffers, Step::layer;
  template <class T>
  using Each = AlignedVector<T, kWidth>;

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    const Item item = this->item_of(index);
    item.is_active() ? finish<Numerics>(item, Each<typename Numerics::Real>{})
                     : clear<Numerics>(item);
  }

  template <class Numerics, class Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item& item, const Each<Real>& passed_back) const {
    using T = typename Numerics::Element;
    auto& state = Each<Real>::at(layer.hidden_states, item.in_states);
    const Each<Real> output = this->template load_output_grad<T>(item).template as<Real>();
    const Each<T> gradient = (state + output + passed_back).template as<T>();
    state = {};
    Each<T>::at(buffers.projection_operand, item.in_buffers) = gradient;
    Each<T>::at(layer.projected_grads, item.in_rows) = gradient;
  }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void clear(const Item& item) const {
    if (layer.lengths.order != nullptr) return;
    Each<typename Numerics::Element>::at(layer.projected_grads, item.in_rows) = {};
  }
};

template <int kWidth>
struct CellGradStep : StepWork<kWidth, true> {
  using Step::buffers, Step::layer;
  template <class T>
  using Each = AlignedVector<T, kWidth>;

  template <class T, class Real>
  struct Inputs {
    Each<Gates<T>> gates;
    Each<T> previous, output_grads;
    Each<Real> state_grads, hidden_grads;
  };

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Sums = Each<typename Numerics::Real>;
    const Item item = this->item_of(index);
    if (!item.is_active()) return clear<Numerics>(item);
    finish<Numerics>(item, load<Numerics>(item),
                     layer.projects ? Sums::at(buffers.projection_sums, item.in_buffers) : Sums{});
  }

  template <class Numerics, class T = typename Numerics::Element,
            class Real = typename Numerics::Real>
  HOTLAYERS_HOST_DEVICE Inputs<T, Real> load(const Item& item) const {
    Inputs<T, Real> inputs{Each<Gates<T>>::at(layer.gates, item.in_rows),
                           Each<T>::at(layer.cells, item.in_rows)};
    if (!layer.is_gru) inputs.state_grads = Each<Real>::at(layer.cell_states, item.in_states);
    if (layer.projects) return inputs;
    inputs.hidden_grads = Each<Real>::at(layer.hidden_states, item.in_states);
    inputs.output_grads = this->template load_output_grad<T>(item);
    return inputs;
  }

  /// The `product` is the rest of the hidden state's gradient.
  template <class Numerics, class T, class Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item& item, const Inputs<T, Real>& inputs,
                                    const Each<Real>& product) const {
    const Each<Real> total =
        inputs.hidden_grads + inputs.output_grads.template as<Real>() + product;
    const Results<T, Real> results = layer.is_gru ? update<GruCell<Numerics>>(inputs, total)
                                                  : update<LstmCell<Numerics>>(inputs, total);
    const auto gate_grads = this->without_padding(item, results.gate_grads, layer.units);
    store_operand(item, gate_grads);
    Each<Gates<T>>::at(layer.gate_grads, item.in_rows) = gate_grads;
    // A GRU's state is its hidden state.
    void* states = layer.is_gru ? layer.hidden_states : layer.cell_states;
    Each<Real>::at(states, item.in_states) = results.state_grads;
    if (layer.projects) {
      Each<T>::at(layer.unprojected, item.in_rows) = results.hidden;
    } else if (!layer.is_gru) {
      Each<Real>::at(layer.hidden_states, item.in_states) = {};
    }
  }

  /// Products that gather, for which the sequences have an order, read no padding.
  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void clear(const Item& item) const {
    using T = typename Numerics::Element;
    if (layer.lengths.order != nullptr) return;
    Each<Gates<T>>::at(layer.gate_grads, item.in_rows) = {};
    if (layer.projects) Each<T>::at(layer.unprojected, item.in_rows) = {};
  }

 private:
  template <class T, class Real>
  struct Results {
    Each<Gates<T>> gate_grads;
    Each<Real> state_grads;
    Each<T> hidden;
  };

  template <class T>
  HOTLAYERS_HOST_DEVICE void store_operand(const Item& item, const Each<Gates<T>>& grads) const {
    if (!layer.is_gru) {
      Each<Gates<T>>::at(buffers.operand, item.in_buffers) = grads;
      return;
    }
    Each<RecurrentGates<T>> recurrent;
    for (int i = 0; i < kWidth; ++i) recurrent[i] = RecurrentGates<T>::of(grads[i]);
    Each<RecurrentGates<T>>::at(buffers.operand, item.in_buffers) = recurrent;
  }

  template <class Cell, class T, class Real>
  HOTLAYERS_HOST_DEVICE static Results<T, Real> update(const Inputs<T, Real>& inputs,
                                                       const Each<Real>& hidden_grads) {
    Results<T, Real> results;
    for (int i = 0; i < kWidth; ++i) {
      const Cell cell(inputs.gates[i].template as<Real>(), static_cast<Real>(inputs.previous[i]));
      const auto gradients = cell.slopes().backward(hidden_grads[i], inputs.state_grads[i]);
      results.gate_grads[i] = gradients.sums.template as<T>();
      results.state_grads[i] = gradients.previous;
      results.hidden[i] = static_cast<T>(cell.hidden());
    }
    return results;
  }
};

/// Adds what the first step passes back to the initial state's gradient.
template <int kWidth>
struct InitialGradStep : StepWork<kWidth, false> {
  template <class Numerics, class Real>
  HOTLAYERS_HOST_DEVICE void finish(const Item& item,
                                    const AlignedVector<Real, kWidth>& passed_back) const {
    auto& state = AlignedVector<Real, kWidth>::at(this->layer.hidden_states, item.in_states);
    state = state + passed_back;
  }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void clear(const Item& /*item*/) const {}
};

}  // namespace hotlayers::lstm_detail
