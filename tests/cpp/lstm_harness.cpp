#include "lstm_harness.h"

#include <Eigen/Core>
#include <cmath>

namespace hotlayers::testing {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Vector = Eigen::VectorXd;

constexpr std::array kInputs{"input", "initial_hidden", "initial_cell", "weights"};
constexpr std::array kOutputs{"output", "final_hidden", "final_cell"};

std::string grad_of(const char* name) { return std::string(name) + "_grad"; }

int directions_of(const LstmConfig& config) {
  return config.direction == LstmConfig::Direction::kBoth ? 2 : 1;
}

int64_t outputs_of(const LstmConfig& config) {
  return config.projection_size > 0 ? config.projection_size : config.hidden_size;
}

/// One direction of one layer.
class PlainCell {
 public:
  /// Moves `weights` past its own.
  PlainCell(const LstmConfig& config, int64_t inputs, const double*& weights)
      : units_(config.hidden_size) {
    const auto take = [&](int64_t rows, int64_t columns) -> Matrix {
      return Matrix::Map(std::exchange(weights, weights + rows * columns), rows, columns);
    };
    input_ = take(4 * units_, inputs);
    recurrent_ = take(4 * units_, outputs_of(config));
    bias_ = Vector::Zero(4 * units_);
    if (config.bias) bias_ = take(2, 4 * units_).colwise().sum().transpose();
    projection_ = config.projection_size > 0 ? take(config.projection_size, units_)
                                             : Matrix::Identity(units_, units_);
  }

  void step(const Vector& input, double* hidden_state, double* cell_state) const {
    auto hidden = Vector::Map(hidden_state, projection_.rows());
    const Vector sums = input_.lazyProduct(input) + recurrent_.lazyProduct(hidden) + bias_;
    Vector gated(units_);
    for (int64_t unit = 0; unit < units_; ++unit) {
      const auto gate = [&](int which) { return 1 / (1 + std::exp(-sums[which * units_ + unit])); };
      cell_state[unit] = gate(1) * cell_state[unit] + gate(0) * std::tanh(sums[2 * units_ + unit]);
      gated[unit] = gate(3) * std::tanh(cell_state[unit]);
    }
    hidden = projection_.lazyProduct(gated);
  }

 private:
  int64_t units_;
  Matrix input_, recurrent_, projection_;
  Vector bias_;
};

}  // namespace

LstmCase::LstmCase(const LstmConfig& config, int steps, int batch, std::mt19937& random)
    : config(config), steps(steps), batch(batch), lengths(batch, steps) {
  for (int sequence = 1; sequence < batch; ++sequence) {
    lengths[sequence] = std::uniform_int_distribution(0, steps)(random);
  }
  const int64_t states = config.layers * directions_of(config);
  shapes["input"] = {steps, batch, config.input_size};
  shapes["output"] = {steps, batch, directions_of(config) * outputs_of(config)};
  shapes["initial_hidden"] = shapes["final_hidden"] = {states, batch, outputs_of(config)};
  shapes["initial_cell"] = shapes["final_cell"] = {states, batch, config.hidden_size};
  shapes["weights"] = {lstm_weights_size(config)};

  const auto fill = [&](const std::string& name, const Dims& shape, double unit) {
    values[name] = random_values(random, shape[0] * contiguous_strides(shape)[0]);
    for (double& value : values[name]) value = std::round(value * 16) * unit;
  };
  for (const std::string name : kInputs)
    fill(name, shapes[name], name == "weights" ? 0x1p-7 : 0x1p-4);
  for (const char* name : kOutputs) fill(grad_of(name), shapes[name], 0x1p-4);
}

LstmResults plain_lstm(const LstmCase& each) {
  const LstmConfig& config = each.config;
  const int directions = directions_of(config);
  const int64_t outputs = outputs_of(config);
  const int64_t rows = int64_t{each.steps} * each.batch;
  Values hidden = each.values.at("initial_hidden");
  Values cell = each.values.at("initial_cell");
  const double* weights = each.values.at("weights").data();
  Matrix input = Matrix::Map(each.values.at("input").data(), rows, config.input_size);

  for (int64_t layer = 0, state = 0; layer < config.layers; ++layer) {
    Matrix output = Matrix::Zero(rows, directions * outputs);
    for (int direction = 0; direction < directions; ++direction) {
      const PlainCell plain(config, input.cols(), weights);
      const bool reverse = direction == 1 || config.direction == LstmConfig::Direction::kReverse;
      for (int sequence = 0; sequence < each.batch; ++sequence, ++state) {
        const auto length = static_cast<int64_t>(each.lengths[sequence]);
        for (int64_t step = 0; step < length; ++step) {
          const int64_t row = (reverse ? length - 1 - step : step) * each.batch + sequence;
          plain.step(input.row(row), &hidden[state * outputs], &cell[state * config.hidden_size]);
          std::copy_n(&hidden[state * outputs], outputs, &output(row, direction * outputs));
        }
      }
    }
    input = output;
  }
  return {{"output", {input.data(), input.data() + input.size()}},
          {"final_hidden", hidden},
          {"final_cell", cell}};
}

LstmCall::LstmCall(const LstmCase& each, Device device, DType dtype) {
  for (const auto& [shaped, shape] : each.shapes) {
    for (const std::string& name : {shaped, shaped + "_grad"}) {
      const Tensor& tensor = tensors_.try_emplace(name, device, dtype, shape).first->second;
      if (each.values.contains(name)) tensor.write(each.values.at(name));
    }
  }
  tensors_.try_emplace("lengths", device, DType::kInt32, Dims{each.batch}, each.lengths);
  tensors_.try_emplace("seed", device, DType::kInt64, Dims{2}, Values{7, 9});
  tensors_.try_emplace("reserve", device, dtype,
                       Dims{each.steps, each.batch, lstm_reserve_width(each.config)});
  weights_ = view("weights");

  forward = {{each.config,
              view("input"),
              {&weights_, 1},
              view("initial_hidden"),
              view("initial_cell"),
              view("lengths"),
              each.dropout,
              view("seed")},
             view("output"),
             view("final_hidden"),
             view("final_cell"),
             view("reserve")};
  backward = {forward.inputs,
              view("output"),
              view("reserve"),
              view("output_grad"),
              view("final_hidden_grad"),
              view("final_cell_grad"),
              view("input_grad"),
              view("initial_hidden_grad"),
              view("initial_cell_grad"),
              {&view("weights_grad"), 1}};
}

LstmResults LstmCall::run(const std::function<Context(size_t)>& context_with,
                          const LstmChoices& choices) const {
  const auto run_pass = [&](const auto& args, const std::optional<recurrent::Config>& forced) {
    Context context{.device = weights_.device, .allow_tf32 = choices.allow_tf32};
    context.workspace = context_with(recurrent::workspace(context, args, forced)).workspace;
    recurrent::run(context, args, forced);
  };
  run_pass(forward, choices.forward);
  run_pass(backward, choices.backward);

  LstmResults results;
  for (const char* name : kOutputs) results[name] = read(name);
  for (const char* name : kInputs) results[grad_of(name)] = read(grad_of(name));
  return results;
}

}  // namespace hotlayers::testing
