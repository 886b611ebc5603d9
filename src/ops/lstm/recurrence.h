#pragma once

#include "ops/lstm/problem.h"

namespace hotlayers::recurrent {

enum class Pass { kForward, kBackward };

/// A layer's outputs, or their gradient: the caller's tensor, or a padded buffer of ours.
struct Sequences {
  void* data = nullptr;
  int64_t time_stride = 0, batch_stride = 0, unit_stride = 0;
  /// Of one direction. 0 stands for a tensor of zeros.
  int units = 0;

  static Sequences of(const Problem& problem, const ConstTensorView& view) {
    return {const_cast<void*>(view.data), view.strides[0], view.strides[1], view.strides[2],
            problem.outputs};
  }
  static Sequences padded(const Problem& problem, void* buffer) {
    const int64_t width = problem.padded_inputs(1);
    return {buffer, problem.batch * width, width, 1, problem.padded_outputs()};
  }

  HOTLAYERS_HOST_DEVICE int64_t offset_of(int time, int sequence, int direction, int unit) const {
    return (direction * units + unit) * unit_stride + sequence * batch_stride + time * time_stride;
  }
  template <class T>
  HOTLAYERS_HOST_DEVICE T& at(int time, int sequence, int direction, int unit) const {
    return static_cast<T*>(data)[offset_of(time, sequence, direction, unit)];
  }
};

/// The loop over time of one layer, in all its directions. Sizes in brackets are padded, and
/// buffers are of the input's type unless they are called wide.
struct Recurrence : Problem {
  /// Null if every sequence is whole.
  const int32_t* lengths = nullptr;
  /// [D][units][4][outputs], which the backward pass has transposed.
  void* weights = nullptr;
  /// [D][outputs][units]
  void* projection = nullptr;
  /// Wide [2][D][units][4].
  void* biases = nullptr;

  /// [rows][D][units][4]. The forward pass finds the input's share here. If there are `cells` to
  /// keep, it leaves the whole sums.
  void* gates = nullptr;
  void* cells = nullptr;
  /// Written by the forward pass. For the backward pass, their gradient.
  Sequences sequences;
  /// Wide [D][B][outputs] and [D][B][units], updated in place. For the backward pass, their
  /// gradients.
  void* hidden_states = nullptr;
  void* cell_states = nullptr;

  /// What the backward pass leaves for the weights' gradients, zero past each length:
  /// [rows][D][units][4], and for a projection [rows][D][units] and [rows][D][outputs].
  void* gate_grads = nullptr;
  void* unprojected = nullptr;
  void* projected_grads = nullptr;

  HOTLAYERS_HOST_DEVICE int length_of(int sequence) const {
    return lengths == nullptr ? steps : lengths[sequence];
  }
  HOTLAYERS_HOST_DEVICE bool is_reversed(int direction) const {
    return direction == 1 || reverse_only;
  }

  /// Each sequence starts at step 0, in reverse too. The steps past its length visit its padding.
  HOTLAYERS_HOST_DEVICE int time_of(int step, int length, int direction) const {
    return is_reversed(direction) && step < length ? length - 1 - step : step;
  }

  /// An index into [rows][D][width].
  HOTLAYERS_HOST_DEVICE int64_t in_rows(int time, int sequence, int direction, int width,
                                        int unit) const {
    return int64_t{time * batch + sequence} * (directions * width) + (direction * width + unit);
  }
  /// An index into [D][B][width].
  HOTLAYERS_HOST_DEVICE int64_t in_states(int sequence, int direction, int width, int unit) const {
    return int64_t{direction * batch + sequence} * width + unit;
  }
};

}  // namespace hotlayers::recurrent
