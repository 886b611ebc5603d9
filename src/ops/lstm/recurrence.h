#pragma once

#include <algorithm>
#include <array>

#include "ops/lstm/cell.h"
#include "ops/lstm/problem.h"

namespace hotlayers::lstm_detail {

enum class Pass { kForward, kBackward };

/// A layer's outputs, or their gradient: the caller's tensor, or a padded buffer of ours. Its first
/// axis is indexed by Recurrence::position_of.
struct Sequences {
  void* data = nullptr;
  int64_t position_stride = 0, batch_stride = 0, unit_stride = 0;
  /// The units of one direction. 0 stands for a tensor of zeros.
  int units = 0;

  static Sequences of(const Problem& problem, const ConstTensorView& view) {
    const int last = view.shape.size() - 1;
    return {const_cast<void*>(view.data), view.strides[0], view.strides[last - 1],
            view.strides[last], problem.outputs};
  }
  static Sequences padded(const Problem& problem, void* buffer, int64_t row_stride) {
    return {buffer, problem.rows_per_position() * row_stride, row_stride, 1,
            problem.padded_outputs()};
  }
  static Sequences padded(const Problem& problem, void* buffer) {
    return padded(problem, buffer, problem.padded_inputs(1));
  }

  HOTLAYERS_HOST_DEVICE int64_t offset_of(int position, int sequence, int direction,
                                          int unit) const {
    return (direction * units + unit) * unit_stride + sequence * batch_stride +
           position * position_stride;
  }
  template <class T>
  HOTLAYERS_HOST_DEVICE T& at(int position, int sequence, int direction, int unit) const {
    return static_cast<T*>(data)[offset_of(position, sequence, direction, unit)];
  }
};

/// The lengths in the device's memory.
struct Lengths {
  /// Null if every sequence is whole.
  const int32_t* of_sequences = nullptr;
  /// The first row of each time. Null unless the batch is packed.
  const int32_t* first_rows = nullptr;
  /// See Problem::ranks. Null unless padding is skipped.
  const int32_t* ranks = nullptr;
  /// The sequences with the longest first, if the device has sorted them. Their rows stay in place.
  const int32_t* order = nullptr;
  /// The steps and the rows that lie before a window.
  int skipped = 0, skipped_rows = 0;
};

/// The loop over time of one layer, in all its directions. Sizes in brackets are padded, and
/// buffers are of the input's type unless they are called wide.
struct Recurrence : Problem {
  Lengths lengths;
  /// [D][units][the cell's gates][outputs], which the backward pass has transposed.
  void* weights = nullptr;
  /// [D][outputs][units], which it has transposed too.
  void* projection = nullptr;
  /// Wide [2][D][units][4].
  void* biases = nullptr;

  /// [rows][D][units][4]. The forward pass finds the input's share here. If there are `cells` to
  /// keep, it leaves the whole sums. Recomputed ones lie where their gradients will.
  void* gates = nullptr;
  void* cells = nullptr;
  /// Written by the forward pass. For the backward pass, their gradient.
  Sequences sequences;
  /// Wide [D][B][outputs] and [D][B][units], updated in place. For the backward pass, their
  /// gradients, of which a GRU has only the first.
  void* hidden_states = nullptr;
  void* cell_states = nullptr;

  /// What the backward pass leaves for the weights' gradients: [rows][D][units][4], and for a
  /// projection [rows][D][units] and [rows][D][outputs]. They are zero past each length, unless the
  /// products gather.
  void* gate_grads = nullptr;
  void* unprojected = nullptr;
  void* projected_grads = nullptr;

  /// Its place among the layers in flight, each of which has weights of its own.
  int slot = 0;

  /// The loop of one direction from time `first` to before `end`, whose rows count from 0 again.
  /// The buffers that the backward pass fills hold one window at a time, and so do gates that the
  /// reserve lacks.
  Recurrence window(int first, int end) const {
    Recurrence part = *this;
    part.steps = end - first;
    part.lengths.skipped = first;
    part.lengths.skipped_rows = static_cast<int>(rows_before(first));
    if (is_packed) {
      part.lengths.first_rows += first;
      part.packed_rows = static_cast<int>(rows_before(end)) - part.lengths.skipped_rows;
    }
    const int position = is_packed ? part.lengths.skipped_rows : first;
    const int64_t skipped_cells = in_rows(position, 0, 0, padded_units(), 0);
    if (!recomputes_gates) part.gates = advance(gates, kGates * skipped_cells, dtype);
    part.cells = advance(cells, skipped_cells, dtype);
    part.sequences.data = advance(sequences.data, position * sequences.position_stride, dtype);
    return part;
  }

  /// The same rows as that window, for products in a backward pass whose buffers hold all steps.
  Recurrence chunk(int first, int end) const {
    Recurrence part = window(first, end);
    const int64_t skipped = int64_t{part.lengths.skipped_rows} * directions;
    if (recomputes_gates) part.gates = advance(gates, skipped * padded_gates(), dtype);
    part.gate_grads = advance(gate_grads, skipped * padded_gates(), dtype);
    if (!projects) return part;
    part.unprojected = advance(unprojected, skipped * padded_units(), dtype);
    part.projected_grads = advance(projected_grads, skipped * padded_outputs(), dtype);
    return part;
  }

  /// This window's part of a tensor of the caller's, which may be padded or packed.
  ConstTensorView part_of(ConstTensorView view) const {
    const bool has_times = view.shape.size() == 3;
    const int first = has_times ? lengths.skipped : lengths.skipped_rows;
    view.data = advance(view.data, first * view.strides[0], view.dtype);
    view.shape[0] = has_times ? steps : packed_rows;
    return view;
  }

  HOTLAYERS_HOST_DEVICE int length_of(int sequence) const {
    if (lengths.of_sequences == nullptr) return steps;
    return std::min(std::max(lengths.of_sequences[sequence] - lengths.skipped, 0), int{steps});
  }
  /// Teams take the sequences in this order. A place past the batch stays past it.
  HOTLAYERS_HOST_DEVICE int sequence_at(int place) const {
    return lengths.order != nullptr && place < batch ? lengths.order[place] : place;
  }
  /// The sequences that have a row at a step.
  int sequences_at(int step) const {
    return is_packed ? rows_of_step(lengths.skipped + step) : batch;
  }
  HOTLAYERS_HOST_DEVICE bool is_reversed(int direction) const {
    return direction == 1 || reverse_only;
  }

  /// Each sequence starts at step 0, in reverse too. The steps past its length visit its padding.
  HOTLAYERS_HOST_DEVICE int time_of(int step, int length, int direction) const {
    return is_reversed(direction) && step < length ? length - 1 - step : step;
  }

  /// Where a time's first sequence lies.
  HOTLAYERS_HOST_DEVICE int position_of(int time) const {
    return is_packed ? lengths.first_rows[time] - lengths.skipped_rows : time;
  }

  /// The sum of a unit's two.
  template <class Real>
  HOTLAYERS_HOST_DEVICE Gates<Real> bias_of(int direction, int unit) const {
    const auto* both = static_cast<const Gates<Real>*>(biases) + direction * padded_units() + unit;
    return both[0] + both[int64_t{directions} * padded_units()];
  }

  /// An index into [rows][D][width].
  HOTLAYERS_HOST_DEVICE int64_t in_rows(int position, int sequence, int direction, int width,
                                        int unit) const {
    return int64_t{position * rows_per_position() + sequence} * (directions * width) +
           (direction * width + unit);
  }
  /// An index into [D][B][width].
  HOTLAYERS_HOST_DEVICE int64_t in_states(int sequence, int direction, int width, int unit) const {
    return int64_t{direction * batch + sequence} * width + unit;
  }
};

/// The most layers that run at once.
inline constexpr int kMaxOverlap = 4;

/// Loops that share a launch.
struct Wave {
  std::array<Recurrence, kMaxOverlap> layers;
  int size = 0;

  void add(const Recurrence& layer) { layers.at(size++) = layer; }
  const Recurrence* begin() const { return layers.data(); }
  const Recurrence* end() const { return layers.data() + size; }
};

/// What a vector of [rows][D][width] belongs to.
struct RowVector {
  int direction, unit, time, sequence, length;
  /// From one step's time to the next one's: 1, or -1 in reverse.
  int onward;

  HOTLAYERS_HOST_DEVICE RowVector(const Recurrence& layer, int width, int64_t index) {
    const int vectors = width / kVectorWidth;
    const auto row = static_cast<int>(index / (layer.directions * vectors));
    const auto vector = static_cast<int>(index - int64_t{row} * layer.directions * vectors);
    direction = vector / vectors;
    unit = vector % vectors * kVectorWidth;
    const auto has_begun = [&](int time) { return layer.position_of(time) <= row; };
    time = layer.is_packed ? count_while(layer.steps, has_begun) - 1 : row / layer.batch;
    sequence = row - layer.position_of(time) * layer.rows_per_position();
    length = layer.length_of(sequence);
    onward = layer.is_reversed(direction) ? -1 : 1;
  }

  /// Whether the sequence has the step that many later. 0 asks for this one.
  HOTLAYERS_HOST_DEVICE bool has_step(int later) const {
    return time < length && time + later * onward >= 0 && time + later * onward < length;
  }
};

}  // namespace hotlayers::lstm_detail
