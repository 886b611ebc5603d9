// The GRU's public functions, as the LSTM's passes with another cell.

#include <hotlayers/gru.h>

#include "ops/lstm/passes.h"

namespace hotlayers {
namespace {

using lstm_detail::Problem;

constexpr auto kCell = lstm_detail::CellKind::kGru;

LstmConfig as_lstm(const GruConfig& config) {
  return {config.input_size, config.hidden_size, config.layers, config.direction, config.bias};
}

LstmInputs as_lstm(const GruInputs& inputs) {
  return {.config = as_lstm(inputs.config),
          .input = inputs.input,
          .weights = inputs.weights,
          .initial_hidden = inputs.initial_hidden,
          .lengths = inputs.lengths,
          .dropout = inputs.dropout,
          .dropout_seed = inputs.dropout_seed,
          .skip_padding = inputs.skip_padding};
}

LstmArgs as_lstm(const GruArgs& args) {
  return {.inputs = as_lstm(args.inputs),
          .output = args.output,
          .final_hidden = args.final_hidden,
          .reserve = args.reserve};
}

LstmBackwardArgs as_lstm(const GruBackwardArgs& args) {
  return {.inputs = as_lstm(args.inputs),
          .output = args.output,
          .reserve = args.reserve,
          .output_grad = args.output_grad,
          .final_hidden_grad = args.final_hidden_grad,
          .input_grad = args.input_grad,
          .initial_hidden_grad = args.initial_hidden_grad,
          .weight_grads = args.weight_grads};
}

}  // namespace

int64_t gru_weights_size(const GruConfig& config) {
  return weights_size(Problem::of(Check("gru_weights_size"), as_lstm(config), kCell));
}

int64_t gru_reserve_width(const GruConfig& config) {
  const Problem problem = Problem::of(Check("gru_reserve_width"), as_lstm(config), kCell);
  return problem.reserve_width(problem.layers);
}

int64_t gru_reserve_width_for(const Context& context, const GruInputs& inputs) {
  return lstm_detail::reserve_width_for(context, as_lstm(inputs), kCell);
}

void gru(const Context& context, const GruArgs& args) {
  lstm_detail::run(context, as_lstm(args), kCell);
}

size_t gru_workspace(const Context& context, const GruArgs& args) {
  return lstm_detail::workspace(context, as_lstm(args), kCell);
}

void gru_backward(const Context& context, const GruBackwardArgs& args) {
  lstm_detail::run(context, as_lstm(args), kCell);
}

size_t gru_backward_workspace(const Context& context, const GruBackwardArgs& args) {
  return lstm_detail::workspace(context, as_lstm(args), kCell);
}

}  // namespace hotlayers
