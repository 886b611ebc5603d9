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

bool has_steps(const std::string& name) {
  return name.starts_with("input") || name.starts_with("output");
}

Values pack(const Values& padded, const std::vector<bool>& is_real) {
  Values packed;
  for (size_t i = 0; i < padded.size(); ++i) {
    if (is_real[i * is_real.size() / padded.size()]) packed.push_back(padded[i]);
  }
  return packed;
}

/// One direction of one layer.
class PlainCell {
 public:
  /// Moves `weights` past its own.
  PlainCell(const LstmConfig& config, bool is_gru, int64_t inputs, const double*& weights)
      : is_gru_(is_gru), units_(config.hidden_size) {
    const auto take = [&](int64_t rows, int64_t columns) -> Matrix {
      return Matrix::Map(std::exchange(weights, weights + rows * columns), rows, columns);
    };
    const int64_t gates = (is_gru_ ? 3 : 4) * units_;
    input_ = take(gates, inputs);
    recurrent_ = take(gates, outputs_of(config));
    input_bias_ = config.bias ? Vector(take(gates, 1)) : Vector::Zero(gates);
    recurrent_bias_ = config.bias ? Vector(take(gates, 1)) : Vector::Zero(gates);
    projection_ = config.projection_size > 0 ? take(config.projection_size, units_)
                                             : Matrix::Identity(units_, units_);
  }

  void step(const Vector& input, double* hidden_state, double* cell_state) const {
    auto hidden = Vector::Map(hidden_state, projection_.rows());
    const Vector of_input = input_.lazyProduct(input) + input_bias_;
    const Vector of_hidden = recurrent_.lazyProduct(hidden) + recurrent_bias_;
    const Vector sums = of_input + of_hidden;
    Vector gated(units_);
    for (int64_t unit = 0; unit < units_; ++unit) {
      const auto gate = [&](int which) { return 1 / (1 + std::exp(-sums[which * units_ + unit])); };
      if (is_gru_) {
        const double candidate =
            std::tanh(of_input[2 * units_ + unit] + gate(0) * of_hidden[2 * units_ + unit]);
        gated[unit] = (1 - gate(1)) * candidate + gate(1) * hidden[unit];
        continue;
      }
      cell_state[unit] = gate(1) * cell_state[unit] + gate(0) * std::tanh(sums[2 * units_ + unit]);
      gated[unit] = gate(3) * std::tanh(cell_state[unit]);
    }
    hidden = projection_.lazyProduct(gated);
  }

 private:
  bool is_gru_;
  int64_t units_;
  Matrix input_, recurrent_, projection_;
  Vector input_bias_, recurrent_bias_;
};

}  // namespace

LstmCase::LstmCase(const LstmConfig& config, int steps, int batch, std::mt19937& random,
                   CellKind cell)
    : config(config), cell(cell), steps(steps), batch(batch), lengths(batch, steps) {
  for (int sequence = 1; sequence < batch; ++sequence) {
    lengths[sequence] = std::uniform_int_distribution(0, steps)(random);
  }
  const int64_t states = config.layers * directions_of(config);
  shapes["input"] = {steps, batch, config.input_size};
  shapes["output"] = {steps, batch, directions_of(config) * outputs_of(config)};
  shapes["initial_hidden"] = shapes["final_hidden"] = {states, batch, outputs_of(config)};
  shapes["initial_cell"] = shapes["final_cell"] = {states, batch, config.hidden_size};
  shapes["weights"] = {weights_size(lstm_detail::Problem::of(Check("test"), config, cell))};

  const auto fill = [&](const std::string& name, const Dims& shape, double unit) {
    values[name] = random_values(random, shape[0] * contiguous_strides(shape)[0]);
    for (double& value : values[name]) value = std::round(value * 16) * unit;
  };
  for (const std::string name : kInputs)
    fill(name, shapes[name], name == "weights" ? 0x1p-7 : 0x1p-4);
  for (const char* name : kOutputs) fill(grad_of(name), shapes[name], 0x1p-4);
}

LstmCase LstmCase::packed() const {
  LstmCase sorted = *this;
  std::ranges::sort(sorted.lengths, std::greater{});
  sorted.is_packed = true;
  return sorted;
}

void LstmCase::spoil_padding() {
  for (Values* rows : {&values.at("input"), &values.at("output_grad")}) {
    for (size_t i = 0; i < rows->size(); ++i) {
      const auto row = static_cast<int>(i * steps * batch / rows->size());
      const int step = row / batch;
      if (step >= lengths[row % batch]) (*rows)[i] = NAN;
    }
  }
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
      const PlainCell plain(config, each.cell == CellKind::kGru, input.cols(), weights);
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
  LstmResults results{{"output", {input.data(), input.data() + input.size()}},
                      {"final_hidden", hidden}};
  if (each.cell == CellKind::kLstm) results["final_cell"] = cell;
  return results;
}

LstmCall::LstmCall(const LstmCase& each, Device device, DType dtype) : cell_(each.cell) {
  for (int row = 0; each.is_packed && row < each.steps * each.batch; ++row) {
    const int step = row / each.batch;
    is_real_.push_back(step < each.lengths[row % each.batch]);
  }
  const auto rows_of = [&](int64_t width) {
    return each.is_packed ? Dims{std::ranges::count(is_real_, true), width}
                          : Dims{each.steps, each.batch, width};
  };
  for (const auto& [shaped, padded] : each.shapes) {
    const Dims shape = has_steps(shaped) ? rows_of(padded[2]) : padded;
    for (const std::string& name : {shaped, shaped + "_grad"}) {
      const Tensor& tensor = tensors_.try_emplace(name, device, dtype, shape).first->second;
      if (!each.values.contains(name)) continue;
      const Values& values = each.values.at(name);
      tensor.write(each.is_packed && has_steps(name) ? pack(values, is_real_) : values);
    }
  }
  tensors_.try_emplace("lengths", each.is_packed || each.skips_padding ? Device::cpu() : device,
                       DType::kInt32, Dims{each.batch}, each.lengths);
  tensors_.try_emplace("seed", device, DType::kInt64, Dims{2}, Values{7, 9});
  auto problem = lstm_detail::Problem::of(Check("test"), each.config, each.cell);
  problem.recomputes_gates = each.recomputes_gates;
  tensors_.try_emplace("reserve", device, dtype, rows_of(problem.reserve_width(problem.layers)));
  weights_ = view("weights");

  forward = {{each.config,
              view("input"),
              {&weights_, 1},
              view("initial_hidden"),
              view("initial_cell"),
              view("lengths"),
              each.dropout,
              view("seed"),
              each.skips_padding},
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
  if (!each.gives_lengths) forward.inputs.lengths = backward.inputs.lengths = std::nullopt;
  if (cell_ == CellKind::kLstm) return;
  forward.inputs.initial_cell = backward.inputs.initial_cell = backward.final_cell_grad =
      std::nullopt;
  forward.final_cell = backward.initial_cell_grad = std::nullopt;
}

Values LstmCall::read(const std::string& name) const {
  Values values = tensors_.at(name).read();
  if (is_real_.empty() || !has_steps(name)) return values;
  const auto width = static_cast<size_t>(view(name).shape[1]);
  Values padded(is_real_.size() * width);
  for (size_t i = 0, next = 0; i < padded.size(); ++i) {
    if (is_real_[i / width]) padded[i] = values[next++];
  }
  return padded;
}

LstmResults LstmCall::run(const std::function<Context(size_t)>& context_with,
                          const LstmChoices& choices) const {
  const auto run_pass = [&](const auto& args, const std::optional<lstm_detail::Config>& forced) {
    Context context{.device = weights_.device, .allow_tf32 = choices.allow_tf32};
    context.workspace =
        context_with(lstm_detail::workspace(context, args, cell_, forced)).workspace;
    lstm_detail::run(context, args, cell_, forced);
  };
  run_pass(forward, choices.forward);
  run_pass(backward, choices.backward);

  LstmResults results;
  for (const char* name : kOutputs) results[name] = read(name);
  for (const char* name : kInputs) results[grad_of(name)] = read(grad_of(name));
  if (cell_ == CellKind::kGru)
    std::erase_if(results,
                  [](const auto& each) { return each.first.find("cell") != std::string::npos; });
  return results;
}

}  // namespace hotlayers::testing
