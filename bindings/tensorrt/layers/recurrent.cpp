#include <hotlayers/gru.h>
#include <hotlayers/lstm.h>

#include "layers/layer.h"
#include "layers/require.h"
#include "layers/runtime.h"

namespace hotlayers::plugins {
namespace {

using Direction = LstmConfig::Direction;
using Role = Port::Role;

/// A GRU has all but the last.
constexpr std::array<FieldSpec, 9> kFields{{
    {"input_size"},
    {"hidden_size"},
    {"num_layers"},
    {"direction", FieldSpec::Kind::kText},
    {"has_bias"},
    {"has_state"},
    {"has_lengths"},
    {"allow_tf32"},
    {"proj_size"},
}};

LstmConfig read_config(const Fields& fields) {
  const LstmConfig config{
      .input_size = fields.positive("input_size"),
      .hidden_size = fields.positive("hidden_size"),
      .layers = fields.positive("num_layers"),
      .direction = static_cast<Direction>(
          fields.choice("direction", {"forward", "reverse", "bidirectional"})),
      .bias = fields.flag("has_bias"),
      .projection_size = fields.has("proj_size") ? fields.integer("proj_size") : 0};
  require(config.projection_size >= 0, "field proj_size is ", config.projection_size,
          ", expected at least 0");
  lstm_weights_size(config);  // Refuses what is too large.
  return config;
}

template <bool kIsLstm>
class Recurrent : public Layer {
 public:
  explicit Recurrent(const Fields& fields)
      : config_(read_config(fields)),
        directions_(config_.direction == Direction::kBoth ? 2 : 1),
        has_state_(fields.flag("has_state")),
        has_lengths_(fields.flag("has_lengths")),
        allow_tf32_(fields.flag("allow_tf32")) {}

  std::vector<Port> inputs(int) const override {
    std::vector<Port> ports{{"input", Role::kActivation, 3}};
    if (has_state_) ports.push_back({"initial_hidden", Role::kActivation, 3});
    if (has_state_ && kIsLstm) ports.push_back({"initial_cell", Role::kActivation, 3});
    if (has_lengths_) ports.push_back({"lengths", Role::kIndex, 1});
    for (int i = 0; i < config_.layers * directions_; ++i) {
      ports.push_back({"weight_ih", Role::kParameter, 2});
      ports.push_back({"weight_hh", Role::kParameter, 2});
      if (config_.bias) {
        ports.push_back({"bias_ih", Role::kParameter, 1});
        ports.push_back({"bias_hh", Role::kParameter, 1});
      }
      if (config_.projection_size > 0) ports.push_back({"weight_hr", Role::kParameter, 2});
    }
    return ports;
  }

  std::vector<DType> output_types(DType input) const override {
    return std::vector(kOutputs, input);
  }

  std::vector<Shape> output_shapes(std::span<const int>) const override {
    const InputAxis steps{0, 0};
    const InputAxis batch{0, 1};
    const int64_t states = config_.layers * directions_;
    const int64_t width =
        config_.projection_size > 0 ? config_.projection_size : config_.hidden_size;
    std::vector<Shape> shapes{{steps, batch, directions_ * width}, {states, batch, width}};
    if (kIsLstm) shapes.push_back({states, batch, config_.hidden_size});
    return shapes;
  }

  size_t workspace(const Context& context, const Tensors& tensors) const override {
    return kIsLstm ? lstm_workspace(context, lstm_arguments(tensors))
                   : gru_workspace(context, gru_arguments(tensors));
  }

  /// The library loads cuBLAS and makes its handle for the first product, so this runs a tiny
  /// layer. It takes two steps, as a single one would need no cuBLAS.
  void prepare(Device device) const override {
    constexpr size_t kOperandBytes = 256;
    const LstmConfig config{.input_size = 1, .hidden_size = 1};
    ConstTensorView weights(nullptr, DType::kFloat32, device, {lstm_weights_size(config)});
    const TensorView steps(nullptr, DType::kFloat32, device, {2, 1, 1});
    LstmArgs args{{config, steps, {&weights, 1}}, steps};
    const size_t bytes = lstm_workspace({.device = device}, args);
    run_once(device, 2 * kOperandBytes + bytes, [&](Context context) {
      weights.data = args.inputs.input.data = context.workspace.data();
      args.output.data = context.workspace.data() + kOperandBytes;
      context.workspace = context.workspace.last(bytes);
      lstm(context, args);
    });
  }

  void enqueue(Context context, const Tensors& tensors) const override {
    context.allow_tf32 = allow_tf32_;
    kIsLstm ? lstm(context, lstm_arguments(tensors)) : gru(context, gru_arguments(tensors));
  }

 private:
  static constexpr size_t kOutputs = kIsLstm ? 3 : 2;

  /// Then the layer skips its padding as it does under torch, and so gives the same bits.
  static bool are_on_host(const std::optional<ConstTensorView>& lengths) {
    return lengths && !lengths->device.is_cuda() && lengths->data != nullptr;
  }

  LstmArgs lstm_arguments(const Tensors& tensors) const {
    auto next = tensors.inputs.begin();
    LstmInputs inputs{.config = config_, .input = *next++};
    if (has_state_) {
      inputs.initial_hidden = *next++;
      inputs.initial_cell = *next++;
    }
    if (has_lengths_) inputs.lengths = *next++;
    inputs.skip_padding = are_on_host(inputs.lengths);
    inputs.weights = {next, tensors.inputs.end()};
    return {inputs, tensors.outputs[0], tensors.outputs[1], tensors.outputs[2]};
  }

  GruArgs gru_arguments(const Tensors& tensors) const {
    auto next = tensors.inputs.begin();
    GruInputs inputs{.config = {config_.input_size, config_.hidden_size, config_.layers,
                                config_.direction, config_.bias},
                     .input = *next++};
    if (has_state_) inputs.initial_hidden = *next++;
    if (has_lengths_) inputs.lengths = *next++;
    inputs.skip_padding = are_on_host(inputs.lengths);
    inputs.weights = {next, tensors.inputs.end()};
    return {inputs, tensors.outputs[0], tensors.outputs[1]};
  }

  LstmConfig config_;
  int64_t directions_;
  bool has_state_, has_lengths_, allow_tf32_;
};

}  // namespace

const Schema kLstm{"HotlayersLstm", kFields, create<Recurrent<true>>};
const Schema kGru{"HotlayersGru", std::span(kFields).first(kFields.size() - 1),
                  create<Recurrent<false>>};

}  // namespace hotlayers::plugins
