#include <hotlayers/lstm.h>
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>
#include <vector>

#include "boxed.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

/// `sizes` is [input, hidden, projection, layers, directions, bias].
LstmConfig config_of(const std::vector<int64_t>& sizes) {
  using enum LstmConfig::Direction;
  return {.input_size = sizes.at(0),
          .hidden_size = sizes.at(1),
          .layers = sizes.at(3),
          .direction = sizes.at(4) == 2 ? kBoth : kForward,
          .bias = sizes.at(5) != 0,
          .projection_size = sizes.at(2)};
}

template <class View>
std::vector<View> views_of(const Tensors& tensors) {
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) views.emplace_back(view_of("lstm: weights", tensor));
  return views;
}

LstmInputs inputs_of(const Tensor& input, std::span<const ConstTensorView> weights,
                     const Optional& hidden, const Optional& cell, const Optional& lengths,
                     const Optional& seed, const std::vector<int64_t>& sizes, double dropout) {
  LstmInputs inputs{config_of(sizes),
                    view_of("lstm: input", input),
                    weights,
                    view_of("lstm: initial_hidden", hidden),
                    view_of("lstm: initial_cell", cell),
                    view_of("lstm: lengths", lengths),
                    dropout,
                    view_of("lstm: dropout_seed", seed)};
  if (input.dim() != 3) {
    throw InvalidArgument("lstm: input has " + std::to_string(input.dim()) + " axes, expected 3");
  }
  return inputs;
}

int64_t reserve_width_op(const std::vector<int64_t>& sizes) {
  return lstm_reserve_width(config_of(sizes));
}

/// Returns the output, the final states, and the reserve, which is empty unless `training`.
std::tuple<Tensor, Tensor, Tensor, Tensor> forward_op(const Tensor& input, const Tensors& weights,
                                                      const Optional& hidden, const Optional& cell,
                                                      const Optional& lengths, const Optional& seed,
                                                      const std::vector<int64_t>& sizes,
                                                      double dropout, int64_t flags,
                                                      bool training) {
  const char* name = "lstm: input";
  Call call(name, input, flags);
  const auto weight_views = views_of<ConstTensorView>(weights);
  LstmArgs args{inputs_of(input, weight_views, hidden, cell, lengths, seed, sizes, dropout)};

  const LstmConfig& config = args.inputs.config;
  const int64_t reserve_width = lstm_reserve_width(config);
  const int64_t steps = input.size(0);
  const int64_t batch = input.size(1);
  const int64_t directions = config.direction == LstmConfig::Direction::kBoth ? 2 : 1;
  const int64_t outputs = config.projection_size > 0 ? config.projection_size : config.hidden_size;
  const Tensor output = new_tensor(input, {steps, batch, directions * outputs});
  const Tensor final_hidden = new_tensor(input, {config.layers * directions, batch, outputs});
  const Tensor final_cell =
      new_tensor(input, {config.layers * directions, batch, config.hidden_size});
  const Tensor reserve = new_tensor(input, {steps, batch, training ? reserve_width : 0});
  args.output = view_of(name, output);
  args.final_hidden = view_of(name, final_hidden);
  args.final_cell = view_of(name, final_cell);
  if (training) args.reserve = view_of(name, reserve);

  lstm(call.with_workspace(lstm_workspace(call.context(), args)), args);
  return {output, final_hidden, final_cell, reserve};
}

/// Returns the gradients of the input if it is wanted, of the states that were given, and of the
/// weights if they are wanted.
Tensors backward_op(const Tensor& input, const Tensors& weights, const Optional& hidden,
                    const Optional& cell, const Optional& lengths, const Optional& seed,
                    const std::vector<int64_t>& sizes, double dropout, int64_t flags,
                    const Tensor& output, const Tensor& reserve, const Optional& output_grad,
                    const Optional& hidden_grad, const Optional& cell_grad, bool wants_input,
                    bool wants_weights) {
  const char* name = "lstm_backward: a tensor";
  Call call(name, input, flags);
  const auto weight_views = views_of<ConstTensorView>(weights);
  LstmBackwardArgs args{inputs_of(input, weight_views, hidden, cell, lengths, seed, sizes, dropout),
                        view_of(name, output),
                        view_of(name, reserve),
                        view_of(name, output_grad),
                        view_of(name, hidden_grad),
                        view_of(name, cell_grad)};

  Tensors gradients;
  const auto gradient_of = [&](const Tensor& tensor) {
    return view_of(name, gradients.emplace_back(new_like(tensor)));
  };
  if (wants_input) args.input_grad = gradient_of(input);
  if (hidden) args.initial_hidden_grad = gradient_of(*hidden);
  if (cell) args.initial_cell_grad = gradient_of(*cell);
  std::vector<TensorView> weight_grads(wants_weights ? weights.size() : 0);
  for (size_t i = 0; i < weight_grads.size(); ++i) weight_grads[i] = gradient_of(weights[i]);
  args.weight_grads = weight_grads;

  lstm_backward(call.with_workspace(lstm_backward_workspace(call.context(), args)), args);
  return gradients;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def("lstm_reserve_width(int[] sizes) -> int");
  m.def(
      "lstm(Tensor input, Tensor[] weights, Tensor? hidden, Tensor? cell, Tensor? lengths,"
      " Tensor? seed, int[] sizes, float dropout, int flags, bool training)"
      " -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "lstm_backward(Tensor input, Tensor[] weights, Tensor? hidden, Tensor? cell, Tensor? lengths,"
      " Tensor? seed, int[] sizes, float dropout, int flags, Tensor output, Tensor reserve,"
      " Tensor? output_grad, Tensor? hidden_grad, Tensor? cell_grad, bool wants_input,"
      " bool wants_weights) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("lstm_reserve_width", boxed<&reserve_width_op>);
  m.impl("lstm", boxed<&forward_op>);
  m.impl("lstm_backward", boxed<&backward_op>);
}

}  // namespace hotlayers::bindings
