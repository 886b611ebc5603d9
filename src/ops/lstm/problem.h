#pragma once

#include <hotlayers/lstm.h>

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "core/check.h"

namespace hotlayers::recurrent {

inline constexpr int kGates = 4;

/// Every buffer of ours pads its units with zeros to a multiple of this, so rows are 16-byte
/// aligned whatever the sizes.
inline constexpr int kRun = 8;

/// The sizes of a checked call.
struct Problem {
  DType dtype = DType::kFloat32;
  int steps = 0, batch = 0;
  int layers = 1, directions = 1;
  /// Of the first layer, of the cells, and of what one direction of a layer gives.
  int inputs = 0, units = 0, outputs = 0;
  bool reverse_only = false, has_bias = false, projects = false;

  static Problem of(const Check& check, const LstmConfig& config);
  static Problem of(const Check& check, const LstmInputs& inputs);

  /// A buffer has one row for each step of each sequence, in the order [T, B].
  HOTLAYERS_HOST_DEVICE int64_t rows() const { return int64_t{steps} * batch; }
  HOTLAYERS_HOST_DEVICE int padded_units() const { return round_up(units, kRun); }
  HOTLAYERS_HOST_DEVICE int padded_outputs() const { return round_up(outputs, kRun); }
  HOTLAYERS_HOST_DEVICE int padded_gates() const { return kGates * padded_units(); }
  int padded_inputs(int layer) const {
    return layer == 0 ? round_up(inputs, kRun) : directions * padded_outputs();
  }
  int widest_inputs() const { return std::max(padded_inputs(0), padded_inputs(layers - 1)); }

  Dims input_shape() const { return {steps, batch, inputs}; }
  Dims output_shape() const { return {steps, batch, directions * outputs}; }
  Dims state_shape(int width) const { return {layers * directions, batch, width}; }

  /// A row's share of the reserve, for the layers before `layer`.
  int64_t reserve_width(int layer) const;
};

/// A checked int32 or int64 vector.
class Integers {
 public:
  explicit Integers(const ConstTensorView& view)
      : data_(view.data), stride_(view.strides[0]), wide_(view.dtype == DType::kInt64) {}

  HOTLAYERS_HOST_DEVICE int64_t operator[](int64_t index) const {
    return wide_ ? static_cast<const int64_t*>(data_)[index * stride_]
                 : static_cast<const int32_t*>(data_)[index * stride_];
  }

 private:
  const void* data_;
  int64_t stride_;
  bool wide_;
};

/// One layer's part of the reserve.
struct Reserved {
  /// [rows][D][units][4], before their activation.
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

void check_reserve(const Check& check, const Problem& problem, const ConstTensorView& reserve);

inline void* advance(const void* data, int64_t elements, DType dtype) {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
  return bytes == nullptr ? nullptr : bytes + elements * size_of(dtype);
}

}  // namespace hotlayers::recurrent
