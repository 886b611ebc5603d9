#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

// Below, T is the number of steps, B the batch size, L the layers, D the directions, H the hidden
// size, and P the projection size, or H without a projection.
//
// A batch may also be *packed*, as in PyTorch's PackedSequence. Each [T, B, ...] is then
// [rows, ...], with the rows past the lengths left out, and they take neither time nor memory.

namespace hotlayers {

struct LstmConfig {
  enum class Direction { kForward, kReverse, kBoth };

  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t layers = 1;
  Direction direction = Direction::kForward;
  bool bias = true;
  /// 0 for none.
  int64_t projection_size = 0;
};

/// The elements of all the weights, as one flat buffer holds them.
HOTLAYERS_API int64_t lstm_weights_size(const LstmConfig& config);

/// The last extent of the reserve.
HOTLAYERS_API int64_t lstm_reserve_width(const LstmConfig& config);

/// What a forward pass reads. Its backward pass must be given the same.
///
/// Views may have any strides. Weights and states, and their gradients, are of the input's type.
/// Beside a 16-bit input, each may also be float32.
struct LstmInputs {
  LstmConfig config;
  /// [T, B, input_size], in float16, bfloat16, float32 or float64. With two axes it is packed.
  ConstTensorView input;
  /// In PyTorch's order: for each layer, for each direction, weight_ih [4H, inputs], weight_hh
  /// [4H, P], bias_ih and bias_hh [4H] if there is a bias, and weight_hr [P, H] if there is a
  /// projection. The gates come as input, forget, candidate, output. Or one flat view, which holds
  /// them row by row in that order.
  std::span<const ConstTensorView> weights;

  /// [L D, B, P] and [L D, B, H]. Zero if absent.
  std::optional<ConstTensorView> initial_hidden;
  std::optional<ConstTensorView> initial_cell;
  /// int32 or int64 [B], in any order. On the host they are read before the call returns, and one
  /// outside 0 to T is refused. On the GPU it is clamped. A packed batch needs them on the host,
  /// and the longest first.
  std::optional<ConstTensorView> lengths;

  /// The share of each layer's outputs, but the last one's, that is dropped. 0 for inference.
  double dropout = 0;
  /// int64 [2] on the context's device: Philox's seed and offset. Each pair gives its own mask.
  std::optional<ConstTensorView> dropout_seed;

  /// Packs a padded batch inside, so that its padding takes neither time nor memory. It does so if
  /// a quarter or more of several steps is padding, or if the reserve has no room for it. The
  /// lengths must be on the host, and a workspace is then sized for those lengths alone.
  bool skip_padding = false;
};

/// A width of the reserve for this call alone. It is lstm_reserve_width, unless training on a GPU
/// would then peak higher than on cuDNN. Such a reserve is narrower, as it lacks the gates, and the
/// backward pass computes them again. This reads what lstm_workspace reads.
HOTLAYERS_API int64_t lstm_reserve_width_for(const Context& context, const LstmInputs& inputs);

struct LstmArgs {
  LstmInputs inputs;
  /// [T, B, D P], of the input's type. It is zero past a sequence's length.
  TensorView output;
  /// The state at each sequence's own end. They may be the memory of the initial state.
  std::optional<TensorView> final_hidden;
  std::optional<TensorView> final_cell;
  /// For training: [T, B, either width above], of the input's type, contiguous and aligned to 16
  /// bytes. With `skip_padding`, [the sum of the lengths, that width] serves too. Its contents are
  /// private to this version of the library.
  std::optional<TensorView> reserve;
};

HOTLAYERS_API void lstm(const Context& context, const LstmArgs& args);

/// Reads no data but the lengths of a batch that is packed or skips its padding, so the other
/// pointers may be null. A null pointer counts as aligned. The size also serves fewer steps, and
/// fewer sequences, unless the reserve lacks the gates. A call with lengths on the GPU spends time
/// on its padding, unless the query had such lengths too.
HOTLAYERS_API size_t lstm_workspace(const Context& context, const LstmArgs& args);

struct LstmBackwardArgs {
  /// As the forward pass left them. They stay as they are, so it may be run again.
  LstmInputs inputs;
  ConstTensorView output;
  ConstTensorView reserve;

  /// Zero if absent.
  std::optional<ConstTensorView> output_grad;
  std::optional<ConstTensorView> final_hidden_grad;
  std::optional<ConstTensorView> final_cell_grad;

  /// Each is computed only if given, and is overwritten.
  std::optional<TensorView> input_grad;
  std::optional<TensorView> initial_hidden_grad;
  std::optional<TensorView> initial_cell_grad;
  /// A list or one flat view, like the weights.
  std::span<const TensorView> weight_grads;
};

HOTLAYERS_API void lstm_backward(const Context& context, const LstmBackwardArgs& args);
/// Unlike the forward pass's, this size may not serve a smaller call.
HOTLAYERS_API size_t lstm_backward_workspace(const Context& context, const LstmBackwardArgs& args);

}  // namespace hotlayers
