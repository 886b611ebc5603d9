#pragma once

#include <hotlayers/context.h>
#include <hotlayers/export.h>
#include <hotlayers/lstm.h>
#include <hotlayers/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

// PyTorch's GRU, whose reset gate applies after the recurrent product. Each member and function is
// as its namesake in lstm.h, with no cell state and no projection.

namespace hotlayers {

struct GruConfig {
  using Direction = LstmConfig::Direction;

  int64_t input_size = 0;
  int64_t hidden_size = 0;
  int64_t layers = 1;
  Direction direction = Direction::kForward;
  bool bias = true;
};

HOTLAYERS_API int64_t gru_weights_size(const GruConfig& config);
HOTLAYERS_API int64_t gru_reserve_width(const GruConfig& config);

struct GruInputs {
  GruConfig config;
  ConstTensorView input;
  /// Each weight and bias has 3H rows. The gates come as reset, update, candidate.
  std::span<const ConstTensorView> weights;

  std::optional<ConstTensorView> initial_hidden;
  std::optional<ConstTensorView> lengths;

  double dropout = 0;
  std::optional<ConstTensorView> dropout_seed;

  bool skip_padding = false;
};

HOTLAYERS_API int64_t gru_reserve_width_for(const Context& context, const GruInputs& inputs);

struct GruArgs {
  GruInputs inputs;
  TensorView output;
  std::optional<TensorView> final_hidden;
  std::optional<TensorView> reserve;
};

HOTLAYERS_API void gru(const Context& context, const GruArgs& args);
HOTLAYERS_API size_t gru_workspace(const Context& context, const GruArgs& args);

struct GruBackwardArgs {
  GruInputs inputs;
  ConstTensorView output;
  ConstTensorView reserve;

  std::optional<ConstTensorView> output_grad;
  std::optional<ConstTensorView> final_hidden_grad;

  std::optional<TensorView> input_grad;
  std::optional<TensorView> initial_hidden_grad;
  std::span<const TensorView> weight_grads;
};

HOTLAYERS_API void gru_backward(const Context& context, const GruBackwardArgs& args);
HOTLAYERS_API size_t gru_backward_workspace(const Context& context, const GruBackwardArgs& args);

}  // namespace hotlayers
