// The LSTM and the GRU, with one schema. A GRU is given no cell state, and returns an empty one.

#include <hotlayers/gru.h>
#include <hotlayers/lstm.h>
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <vector>

#include "boxed.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

struct Lstm {
  using Config = LstmConfig;
  using Inputs = LstmInputs;
  using Args = LstmArgs;
  using BackwardArgs = LstmBackwardArgs;
  static constexpr bool kHasCell = true;
  static constexpr const char* kInput = "lstm: input";
  static constexpr const char* kWeights = "lstm: weights";
  static constexpr const char* kHidden = "lstm: initial_hidden";
  static constexpr const char* kLengths = "lstm: lengths";
  static constexpr const char* kSeed = "lstm: dropout_seed";
  static constexpr const char* kBackward = "lstm_backward: a tensor";
  static constexpr auto reserve_width = lstm_reserve_width;
  static constexpr auto reserve_width_for = lstm_reserve_width_for;
  static constexpr auto workspace = lstm_workspace;

  static void run(Call& call, const Args& args) {
    lstm(call.with_workspace(lstm_workspace(call.context(), args)), args);
  }
  static void run(Call& call, const BackwardArgs& args) {
    lstm_backward(call.with_workspace(lstm_backward_workspace(call.context(), args)), args);
  }
};

struct Gru {
  using Config = GruConfig;
  using Inputs = GruInputs;
  using Args = GruArgs;
  using BackwardArgs = GruBackwardArgs;
  static constexpr bool kHasCell = false;
  static constexpr const char* kInput = "gru: input";
  static constexpr const char* kWeights = "gru: weights";
  static constexpr const char* kHidden = "gru: initial_hidden";
  static constexpr const char* kLengths = "gru: lengths";
  static constexpr const char* kSeed = "gru: dropout_seed";
  static constexpr const char* kBackward = "gru_backward: a tensor";
  static constexpr auto reserve_width = gru_reserve_width;
  static constexpr auto reserve_width_for = gru_reserve_width_for;
  static constexpr auto workspace = gru_workspace;

  static void run(Call& call, const Args& args) {
    gru(call.with_workspace(gru_workspace(call.context(), args)), args);
  }
  static void run(Call& call, const BackwardArgs& args) {
    gru_backward(call.with_workspace(gru_backward_workspace(call.context(), args)), args);
  }
};

/// `sizes` is [input, hidden, projection, layers, directions, bias]. Two flags may follow: for a
/// reserve that has no rows for padding, and for one whose width is this call's own.
template <class Layer>
typename Layer::Config config_of(const std::vector<int64_t>& sizes) {
  using enum LstmConfig::Direction;
  typename Layer::Config config{.input_size = sizes.at(0),
                                .hidden_size = sizes.at(1),
                                .layers = sizes.at(3),
                                .direction = sizes.at(4) == 2 ? kBoth : kForward,
                                .bias = sizes.at(5) != 0};
  if constexpr (Layer::kHasCell) config.projection_size = sizes.at(2);
  return config;
}

constexpr size_t kTight = 6;
constexpr size_t kMayRecompute = 7;

bool has_flag(const std::vector<int64_t>& sizes, size_t index) {
  return sizes.size() > index && sizes[index] != 0;
}

std::vector<ConstTensorView> views_of(const char* name, const Tensors& tensors) {
  std::vector<ConstTensorView> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) views.emplace_back(view_of(name, tensor));
  return views;
}

template <class Layer>
typename Layer::Inputs inputs_of(const Tensor& input, std::span<const ConstTensorView> weights,
                                 const Optional& hidden, const Optional& cell,
                                 const Optional& lengths, const Optional& seed,
                                 const std::vector<int64_t>& sizes, double dropout) {
  typename Layer::Inputs inputs{.config = config_of<Layer>(sizes),
                                .input = view_of(Layer::kInput, input),
                                .weights = weights,
                                .initial_hidden = view_of(Layer::kHidden, hidden),
                                .lengths = view_of(Layer::kLengths, lengths),
                                .dropout = dropout,
                                .dropout_seed = view_of(Layer::kSeed, seed)};
  inputs.skip_padding = inputs.lengths && !inputs.lengths->device.is_cuda();
  if constexpr (Layer::kHasCell) inputs.initial_cell = view_of("lstm: initial_cell", cell);
  if (input.dim() != 3 && (input.dim() != 2 || !lengths || lengths->dim() != 1)) {
    throw InvalidArgument(std::string(Layer::kInput) + " has " + std::to_string(input.dim()) +
                          " axes, expected 3, or 2 with the lengths of a packed batch");
  }
  return inputs;
}

template <class Layer>
int64_t reserve_width_op(const std::vector<int64_t>& sizes) {
  return Layer::reserve_width(config_of<Layer>(sizes));
}

/// The lengths have been checked, and lie on the host.
int64_t sum_of(const ConstTensorView& lengths) {
  int64_t sum = 0;
  for (int64_t i = 0, at = 0; i < lengths.shape[0]; ++i, at += lengths.strides[0]) {
    sum += lengths.dtype == DType::kInt64 ? static_cast<const int64_t*>(lengths.data)[at]
                                          : static_cast<const int32_t*>(lengths.data)[at];
  }
  return sum;
}

/// Returns the output, the final states, and the reserve, which is empty unless `training`.
template <class Layer>
std::tuple<Tensor, Tensor, Tensor, Tensor> forward_op(const Tensor& input, const Tensors& weights,
                                                      const Optional& hidden, const Optional& cell,
                                                      const Optional& lengths, const Optional& seed,
                                                      const std::vector<int64_t>& sizes,
                                                      double dropout, int64_t flags,
                                                      bool training) {
  const char* name = Layer::kInput;
  Call call(name, input, flags);
  const auto weight_views = views_of(Layer::kWeights, weights);
  typename Layer::Args args{
      inputs_of<Layer>(input, weight_views, hidden, cell, lengths, seed, sizes, dropout)};

  const auto& config = args.inputs.config;
  // This also refuses bad sizes, before any tensor is made with them.
  const int64_t training_width = has_flag(sizes, kMayRecompute)
                                     ? Layer::reserve_width_for(call.context(), args.inputs)
                                     : Layer::reserve_width(config);
  const int64_t reserve_width = training ? training_width : 0;
  const bool is_packed = lengths && input.dim() == 2;
  const int64_t batch = is_packed ? lengths->size(0) : input.size(1);
  const auto new_rows = [&](int64_t width) {
    return is_packed ? new_tensor(input, {input.size(0), width})
                     : new_tensor(input, {input.size(0), batch, width});
  };
  const int64_t directions = config.direction == LstmConfig::Direction::kBoth ? 2 : 1;
  const int64_t outputs = sizes[2] > 0 ? sizes[2] : config.hidden_size;
  const Tensor output = new_rows(directions * outputs);
  const Tensor final_hidden = new_tensor(input, {config.layers * directions, batch, outputs});
  const Tensor final_cell = new_tensor(
      input, {config.layers * directions, batch, Layer::kHasCell ? config.hidden_size : 0});
  args.output = view_of(name, output);
  args.final_hidden = view_of(name, final_hidden);
  if constexpr (Layer::kHasCell) args.final_cell = view_of(name, final_cell);
  const bool is_tight = has_flag(sizes, kTight) && args.inputs.skip_padding;
  // The query refuses bad lengths before they size anything.
  if (is_tight) Layer::workspace(call.context(), args);
  const Tensor reserve =
      lengths && is_tight
          ? new_tensor(input, {sum_of(view_of(Layer::kLengths, *lengths)), reserve_width})
          : new_rows(reserve_width);
  if (training) args.reserve = view_of(name, reserve);

  Layer::run(call, args);
  return {output, final_hidden, final_cell, reserve};
}

/// Returns the gradients of the input if it is wanted, of the states that were given, and of the
/// weights if they are wanted.
template <class Layer>
Tensors backward_op(const Tensor& input, const Tensors& weights, const Optional& hidden,
                    const Optional& cell, const Optional& lengths, const Optional& seed,
                    const std::vector<int64_t>& sizes, double dropout, int64_t flags,
                    const Tensor& output, const Tensor& reserve, const Optional& output_grad,
                    const Optional& hidden_grad, const Optional& cell_grad, bool wants_input,
                    bool wants_weights) {
  const char* name = Layer::kBackward;
  Call call(name, input, flags);
  const auto weight_views = views_of(Layer::kWeights, weights);
  typename Layer::BackwardArgs args{
      inputs_of<Layer>(input, weight_views, hidden, cell, lengths, seed, sizes, dropout),
      view_of(name, output), view_of(name, reserve), view_of(name, output_grad),
      view_of(name, hidden_grad)};

  Tensors gradients;
  const auto gradient_of = [&](const Tensor& tensor) {
    return view_of(name, gradients.emplace_back(new_like(tensor)));
  };
  if (wants_input) args.input_grad = gradient_of(input);
  if (hidden) args.initial_hidden_grad = gradient_of(*hidden);
  if constexpr (Layer::kHasCell) {
    args.final_cell_grad = view_of(name, cell_grad);
    if (cell) args.initial_cell_grad = gradient_of(*cell);
  }
  std::vector<TensorView> weight_grads(wants_weights ? weights.size() : 0);
  for (size_t i = 0; i < weight_grads.size(); ++i) weight_grads[i] = gradient_of(weights[i]);
  args.weight_grads = weight_grads;

  Layer::run(call, args);
  return gradients;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  for (const std::string name : {"lstm", "gru"}) {
    m.def((name + "_reserve_width(int[] sizes) -> int").c_str());
    m.def((name + "(Tensor input, Tensor[] weights, Tensor? hidden, Tensor? cell, Tensor? lengths,"
                  " Tensor? seed, int[] sizes, float dropout, int flags, bool training)"
                  " -> (Tensor, Tensor, Tensor, Tensor)")
              .c_str());
    m.def(
        (name +
         "_backward(Tensor input, Tensor[] weights, Tensor? hidden, Tensor? cell, Tensor? lengths,"
         " Tensor? seed, int[] sizes, float dropout, int flags, Tensor output, Tensor reserve,"
         " Tensor? output_grad, Tensor? hidden_grad, Tensor? cell_grad, bool wants_input,"
         " bool wants_weights) -> Tensor[]")
            .c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("lstm_reserve_width", boxed<&reserve_width_op<Lstm>>);
  m.impl("lstm", boxed<&forward_op<Lstm>>);
  m.impl("lstm_backward", boxed<&backward_op<Lstm>>);
  m.impl("gru_reserve_width", boxed<&reserve_width_op<Gru>>);
  m.impl("gru", boxed<&forward_op<Gru>>);
  m.impl("gru_backward", boxed<&backward_op<Gru>>);
}

}  // namespace hotlayers::bindings
