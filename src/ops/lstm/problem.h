#pragma once

#include <hotlayers/lstm.h>

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "core/check.h"

namespace hotlayers::lstm_detail {

enum class CellKind { kLstm, kGru };

/// The sums of each unit. A GRU has three gates, and keeps its candidate's two shares apart.
inline constexpr int kGates = 4;

/// The gates in the caller's weights.
HOTLAYERS_HOST_DEVICE constexpr int gates_of(CellKind cell) {
  return cell == CellKind::kGru ? 3 : kGates;
}

/// The sum that weight_ih lacks, and the one that weight_hh lacks, or kGates for none. See GruCell.
HOTLAYERS_HOST_DEVICE constexpr int input_gap(CellKind cell) {
  return cell == CellKind::kGru ? 3 : kGates;
}
HOTLAYERS_HOST_DEVICE constexpr int recurrent_gap(CellKind cell) {
  return cell == CellKind::kGru ? 2 : kGates;
}

/// The gate that gives a sum, in weights that lack the sum `gap`.
HOTLAYERS_HOST_DEVICE constexpr int gate_of(int sum, int gap) { return sum >= gap ? sum - 1 : sum; }

/// Every buffer of ours pads its units with zeros to a multiple of this, so rows are 16-byte
/// aligned whatever the sizes.
inline constexpr int kVectorWidth = 8;

/// How many indices below `size` pass a test that fails from some index on.
template <class Test>
HOTLAYERS_HOST_DEVICE int count_while(int size, const Test& passes) {
  int low = 0;
  for (int high = size; low < high;) {
    const int middle = low + (high - low) / 2;
    passes(middle) ? low = middle + 1 : high = middle;
  }
  return low;
}

/// A checked int32 or int64 vector.
class Integers {
 public:
  Integers() = default;
  explicit Integers(const ConstTensorView& view)
      : data_(view.data), stride_(view.strides[0]), wide_(view.dtype == DType::kInt64) {}
  explicit Integers(const std::vector<int32_t>& values) : data_(values.data()), stride_(1) {}

  HOTLAYERS_HOST_DEVICE int64_t operator[](int64_t index) const {
    return wide_ ? static_cast<const int64_t*>(data_)[index * stride_]
                 : static_cast<const int32_t*>(data_)[index * stride_];
  }

 private:
  const void* data_ = nullptr;
  int64_t stride_ = 0;
  bool wide_ = false;
};

/// The sizes of a checked call.
struct Problem {
  DType dtype = DType::kFloat32;
  int steps = 0, batch = 0;
  int layers = 1, directions = 1;
  /// The widths of the first layer's input, of the cell state, and of one direction's output.
  int inputs = 0, units = 0, outputs = 0;
  bool reverse_only = false, has_bias = false, projects = false;
  bool is_gru = false;
  bool has_initial_states = false;
  bool is_packed = false;
  /// Whether the caller's batch is padded, and ours is packed. See SortedBatch.
  bool skips_padding = false;
  /// Whether the caller asked for that. If so, its batch has at most so many rows of padding.
  bool may_skip_padding = false;
  int padding_rows = 0;
  /// Whether it has lengths that only the GPU knows.
  bool has_device_lengths = false;
  /// Whether the reserve lacks the gates, so that the backward pass computes them again.
  bool recomputes_gates = false;
  /// For a packed batch: the sum of its lengths, and those lengths on the host.
  int packed_rows = 0;
  Integers packed_lengths;
  /// If it skips padding: the place among our sequences of each of the caller's.
  Integers ranks;

  static Problem of(const Check& check, const LstmConfig& config, CellKind cell);
  static Problem of(const Check& check, const LstmInputs& inputs, CellKind cell);

  HOTLAYERS_HOST_DEVICE CellKind cell() const { return is_gru ? CellKind::kGru : CellKind::kLstm; }

  /// The layer that a folded projection leaves for the loop over time.
  Problem without_projection() const {
    Problem plain = *this;
    plain.outputs = units;
    plain.projects = false;
    return plain;
  }

  /// The same call with a reserve that lacks the gates. Its products never gather.
  Problem with_recomputed_gates() const {
    Problem smaller = *this;
    smaller.recomputes_gates = true;
    smaller.has_device_lengths = false;
    return smaller;
  }

  /// A buffer has one row for each step of each sequence, in the order [T, B]. A packed batch has
  /// none past a sequence's length.
  HOTLAYERS_HOST_DEVICE int64_t rows() const {
    return is_packed ? packed_rows : int64_t{steps} * batch;
  }
  /// The rows of one sequence, and those of one step. Neither grows with its argument.
  int rows_of_sequence(int sequence) const;
  int rows_of_step(int step) const;
  int64_t rows_before(int step) const;
  /// A *position* is an index along the first axis: a time, or a row if the batch is packed.
  HOTLAYERS_HOST_DEVICE int rows_per_position() const { return is_packed ? 1 : batch; }

  HOTLAYERS_HOST_DEVICE int padded_units() const { return round_up(units, kVectorWidth); }
  HOTLAYERS_HOST_DEVICE int padded_outputs() const { return round_up(outputs, kVectorWidth); }
  HOTLAYERS_HOST_DEVICE int padded_gates() const { return kGates * padded_units(); }
  /// The rows of one direction's packed weight_hh, which leaves no room for a GRU's gap.
  int recurrent_gates() const { return gates_of(cell()) * padded_units(); }
  int padded_inputs(int layer) const {
    return layer == 0 ? round_up(inputs, kVectorWidth) : directions * padded_outputs();
  }
  int widest_inputs() const { return std::max(padded_inputs(0), padded_inputs(layers - 1)); }

  Dims rows_shape(int64_t width) const {
    return is_packed ? Dims{packed_rows, width} : Dims{steps, batch, width};
  }
  Dims input_shape() const { return rows_shape(inputs); }
  Dims output_shape() const { return rows_shape(int64_t{directions} * outputs); }
  Dims state_shape(int width) const { return {layers * directions, batch, width}; }

  /// A row's share of the reserve, for the layers before `layer`.
  int64_t reserve_width(int layer) const;
};

/// Orders a padded batch with the longest sequences first, if the call asks to skip its padding.
class SortedBatch {
 public:
  SortedBatch(const Problem& checked, const LstmInputs& inputs,
              const std::optional<ConstTensorView>& reserve);
  SortedBatch(const SortedBatch&) = delete;
  SortedBatch& operator=(const SortedBatch&) = delete;

  /// The problem that our buffers hold. It points into this object.
  const Problem& problem() const { return problem_; }

 private:
  Problem problem_;
  std::vector<int32_t> lengths_, ranks_;
};

/// The elements of all the weights.
int64_t weights_size(const Problem& problem);

/// One layer's part of the reserve.
struct Reserved {
  /// [rows][D][units][4], before their activation. Null if they are recomputed.
  void* gates;
  /// [rows][D][units]: the cell state that each step started from.
  void* cells;
  /// [rows][D][outputs], before dropout. The last layer has none: the caller keeps its output.
  void* outputs;

  static Reserved of(const Problem& problem, const ConstTensorView& reserve, int layer);
};

/// One direction of one layer, in the caller's memory. The same for their gradients.
struct Weights {
  ConstTensorView input, recurrent;
  std::optional<ConstTensorView> input_bias, recurrent_bias, projection;
};

/// [L][D], from a list or a flat view.
std::vector<Weights> check_weights(const Check& check, const char* name, const Problem& problem,
                                   std::span<const ConstTensorView> views);

/// A state or its gradient, if there is one.
void check_state(const Check& check, const char* name, const Problem& problem,
                 const std::optional<ConstTensorView>& state, int width);

/// Returns the problem with such a reserve, whose width tells whether it has the gates.
Problem check_reserve(const Check& check, Problem problem, const LstmInputs& inputs,
                      const ConstTensorView& reserve);

inline void* advance(const void* data, int64_t elements, DType dtype) {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
  return bytes == nullptr ? nullptr : bytes + elements * size_of(dtype);
}

}  // namespace hotlayers::lstm_detail
