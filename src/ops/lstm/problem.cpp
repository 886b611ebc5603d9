#include "ops/lstm/problem.h"

#include <numeric>
#include <string>

#include "core/gemm.h"

namespace hotlayers {
namespace lstm_detail {
namespace {

constexpr int64_t kMaxSize = 1 << 22;
constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxRows = kInt32Max - 1024;

int check_size(const Check& check, const char* name, int64_t size, int64_t least, int64_t most) {
  check.that(size >= least && size <= most, name, " is ", size, ", expected ", least, " to ", most);
  return static_cast<int>(size);
}

void check_floats(const Check& check, const char* name, const Problem& problem,
                  const ConstTensorView& view, const Dims& shape) {
  if (const DType wide = accumulator_type(problem.dtype); wide != problem.dtype) {
    return check.tensor(name, view, shape, {problem.dtype, wide});
  }
  check.tensor(name, view, shape, {problem.dtype});
}

void check_lengths(const Check& check, const Problem& problem, const ConstTensorView& lengths,
                   bool skip_padding) {
  if (lengths.device.is_cuda()) {
    check.that(!skip_padding, "lengths is on ", lengths.device,
               ", expected them on the host to skip padding");
    return check.integers("lengths", lengths, {problem.batch});
  }
  check.on(Device::cpu()).integers("lengths", lengths, {problem.batch});
  if (!check.runs() && !skip_padding) return;
  check.that(problem.batch == 0 || lengths.data != nullptr,
             "lengths is null, expected those of the batch whose padding is skipped");
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    const int64_t length = Integers(lengths)[sequence];
    check.that(length >= 0 && length <= problem.steps, "lengths[", sequence, "] is ", length,
               ", expected 0 to the input's ", problem.steps, " steps");
  }
}

int check_batch(const Check& check, const Problem& problem, int64_t batch) {
  return check_size(check, "the batch size", batch, 0,
                    kMaxRows / (int64_t{problem.layers} * problem.directions));
}

void describe_padded(const Check& check, const LstmInputs& inputs, Problem& problem) {
  const ConstTensorView& input = inputs.input;
  check.floats("input", input, {Check::kAny, Check::kAny, problem.inputs});
  problem.batch = check_batch(check, problem, input.shape[1]);
  problem.steps = check_size(check, "the number of steps", input.shape[0], 0,
                             kMaxRows / std::max(problem.batch, 1));
  if (!inputs.lengths) return;
  check_lengths(check, problem, *inputs.lengths, inputs.skip_padding);
  problem.has_device_lengths = inputs.lengths->device.is_cuda();
}

/// The rows of a checked call, without the padding that it asks to skip.
int64_t count_rows(const Problem& problem, const LstmInputs& inputs) {
  if (!inputs.skip_padding || !inputs.lengths) return problem.rows();
  int64_t rows = 0;
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    rows += Integers(*inputs.lengths)[sequence];
  }
  return rows;
}

void describe_packed(const Check& check, const LstmInputs& inputs, Problem& problem) {
  check.floats("input", inputs.input, {Check::kAny, problem.inputs});
  if (!inputs.lengths) {
    check.refuse("input has shape ", inputs.input.shape,
                 " and no lengths, expected three axes, or the lengths of a packed batch");
  }
  const ConstTensorView& lengths = *inputs.lengths;
  check.on(Device::cpu()).integers("lengths", lengths, {Check::kAny});
  problem.is_packed = true;
  problem.packed_rows = check_size(check, "the number of rows", inputs.input.shape[0], 0, kMaxRows);
  problem.packed_lengths = Integers(lengths);
  problem.batch = check_batch(check, problem, lengths.shape[0]);
  check.that(problem.batch == 0 || lengths.data != nullptr,
             "lengths is null, expected those of the packed batch");

  int64_t sum = 0;
  for (int64_t sequence = 0, most = problem.packed_rows; sequence < problem.batch; ++sequence) {
    const int64_t length = problem.packed_lengths[sequence];
    check.that(length >= 0 && length <= most, "lengths[", sequence, "] is ", length,
               ", expected 0 to ", most, ", as a packed batch has its longest sequences first");
    sum += most = length;
  }
  check.that(sum == problem.packed_rows, "the lengths add up to ", sum, ", expected the input's ",
             problem.packed_rows, " rows");
  problem.steps = problem.batch == 0 ? 0 : problem.rows_of_sequence(0);
}

/// Calls `take(name, index, shape)` for each weight in PyTorch's order, and keeps the views it
/// gives.
template <class Take>
std::vector<Weights> list_weights(const Problem& problem, const Take& take) {
  const int gates = gates_of(problem.cell()) * problem.units;
  std::vector<Weights> all(problem.layers * problem.directions);
  for (int index = 0; Weights & weights : all) {
    const int inputs =
        index < problem.directions ? problem.inputs : problem.directions * problem.outputs;
    weights.input = take("weight_ih", index, Dims{gates, inputs});
    weights.recurrent = take("weight_hh", index, Dims{gates, problem.outputs});
    if (problem.has_bias) {
      weights.input_bias = take("bias_ih", index, Dims{gates});
      weights.recurrent_bias = take("bias_hh", index, Dims{gates});
    }
    if (problem.projects) {
      weights.projection = take("weight_hr", index, Dims{problem.outputs, problem.units});
    }
    ++index;
  }
  return all;
}

int64_t elements_of(const Dims& shape) { return shape[0] * contiguous_strides(shape)[0]; }

std::vector<Weights> split_weights(const Problem& problem, const ConstTensorView& flat) {
  int64_t first = 0;
  return list_weights(problem, [&](const char*, int, const Dims& shape) {
    ConstTensorView part(advance(flat.data, first * flat.strides[0], flat.dtype), flat.dtype,
                         flat.device, shape);
    for (int axis = 0; axis < shape.size(); ++axis) part.strides[axis] *= flat.strides[0];
    first += elements_of(shape);
    return part;
  });
}

}  // namespace

int64_t weights_size(const Problem& problem) {
  int64_t size = 0;
  list_weights(problem, [&](const char*, int, const Dims& shape) {
    size += elements_of(shape);
    return ConstTensorView{};
  });
  return size;
}

Problem Problem::of(const Check& check, const LstmConfig& config, CellKind cell) {
  const int units = check_size(check, "hidden_size", config.hidden_size, 1, kMaxSize);
  const int projected = check_size(check, "projection_size", config.projection_size, 0, kMaxSize);
  return {.layers = check_size(check, "layers", config.layers, 1, kMaxLayers),
          .directions = config.direction == LstmConfig::Direction::kBoth ? 2 : 1,
          .inputs = check_size(check, "input_size", config.input_size, 1, kMaxSize),
          .units = units,
          .outputs = projected > 0 ? projected : units,
          .reverse_only = config.direction == LstmConfig::Direction::kReverse,
          .has_bias = config.bias,
          .projects = projected > 0,
          .is_gru = cell == CellKind::kGru};
}

Problem Problem::of(const Check& check, const LstmInputs& inputs, CellKind cell) {
  Problem problem = of(check, inputs.config, cell);
  (inputs.input.shape.size() == 2 ? describe_packed : describe_padded)(check, inputs, problem);
  problem.dtype = inputs.input.dtype;
  problem.has_initial_states = inputs.initial_hidden || inputs.initial_cell;
  check_state(check, "initial_hidden", problem, inputs.initial_hidden, problem.outputs);
  check_state(check, "initial_cell", problem, inputs.initial_cell, problem.units);
  check.that(inputs.dropout >= 0 && inputs.dropout <= 1, "dropout is ", inputs.dropout,
             ", expected 0 to 1");
  check.that(inputs.dropout == 0 || inputs.dropout_seed, "dropout is ", inputs.dropout,
             ", expected a dropout_seed with it");
  if (inputs.dropout_seed) check.tensor("dropout_seed", *inputs.dropout_seed, {2}, {DType::kInt64});
  return problem;
}

SortedBatch::SortedBatch(const Problem& checked, const LstmInputs& inputs,
                         const std::optional<ConstTensorView>& reserve)
    : problem_(checked) {
  const int64_t rows = count_rows(checked, inputs);
  problem_.may_skip_padding = inputs.skip_padding && inputs.lengths && !checked.is_packed;
  problem_.padding_rows = static_cast<int>(checked.rows() - rows);
  if (!inputs.lengths || rows == checked.rows()) return;
  // hotlayers._ops.packed_batch has the same rule and order, for the same dropout mask.
  const bool repays_copies = checked.steps > 1 && 4 * rows <= 3 * checked.rows();
  const bool lacks_room = reserve && reserve->shape.size() == 2;
  if (!repays_copies && !lacks_room) {
    // Batches with about as much padding share their cached config.
    const int granule = static_cast<int>(ceil_div(checked.rows(), int64_t{32}));
    problem_.padding_rows = round_up(problem_.padding_rows, granule);
    return;
  }
  const Integers given(*inputs.lengths);
  std::vector<int32_t> order(checked.batch);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int sequence) { return std::pair(-given[sequence], sequence); });
  ranks_.resize(checked.batch);
  for (const int sequence : order) {
    ranks_[sequence] = static_cast<int32_t>(lengths_.size());
    lengths_.push_back(static_cast<int32_t>(given[sequence]));
  }
  problem_.is_packed = problem_.skips_padding = true;
  problem_.steps = lengths_[0];
  problem_.packed_rows = static_cast<int>(rows);
  problem_.packed_lengths = Integers(lengths_);
  problem_.ranks = Integers(ranks_);
}

int Problem::rows_of_sequence(int sequence) const {
  return is_packed ? static_cast<int>(packed_lengths[sequence]) : steps;
}

int Problem::rows_of_step(int step) const {
  return count_while(batch, [&](int sequence) { return rows_of_sequence(sequence) > step; });
}

int64_t Problem::rows_before(int step) const {
  if (!is_packed) return int64_t{step} * batch;
  int64_t rows = 0;
  for (int sequence = 0; sequence < batch; ++sequence) {
    rows += std::min(rows_of_sequence(sequence), step);
  }
  return rows;
}

int64_t Problem::reserve_width(int layer) const {
  const int64_t with_outputs = std::min(layer, layers - 1);
  const int64_t kept = padded_units() + (recomputes_gates ? 0 : padded_gates());
  return directions * (layer * kept + with_outputs * padded_outputs());
}

Reserved Reserved::of(const Problem& problem, const ConstTensorView& reserve, int layer) {
  const int64_t cells = problem.rows() * problem.directions * problem.padded_units();
  void* first = advance(reserve.data, problem.rows() * problem.reserve_width(layer), problem.dtype);
  if (problem.recomputes_gates) return {nullptr, first, advance(first, cells, problem.dtype)};
  return {first, advance(first, kGates * cells, problem.dtype),
          advance(first, (kGates + 1) * cells, problem.dtype)};
}

std::vector<Weights> check_weights(const Check& check, const char* name, const Problem& problem,
                                   std::span<const ConstTensorView> views) {
  if (views.size() == 1) {
    check_floats(check, name, problem, views[0], {weights_size(problem)});
    return split_weights(problem, views[0]);
  }
  const int count = problem.layers * problem.directions *
                    (2 + (problem.has_bias ? 2 : 0) + (problem.projects ? 1 : 0));
  check.that(std::ssize(views) == count, name, " has ", views.size(), " tensors, expected ", count,
             ", or one flat one");
  auto view = views.begin();
  return list_weights(problem, [&](const char* kind, int index, const Dims& shape) {
    const std::string label = std::string(name) + ": " + kind + "_l" +
                              std::to_string(index / problem.directions) +
                              (index % problem.directions == 1 ? "_reverse" : "");
    check_floats(check, label.c_str(), problem, *view, shape);
    return *view++;
  });
}

void check_state(const Check& check, const char* name, const Problem& problem,
                 const std::optional<ConstTensorView>& state, int width) {
  if (state) check_floats(check, name, problem, *state, problem.state_shape(width));
}

Problem check_reserve(const Check& check, Problem problem, const LstmInputs& inputs,
                      const ConstTensorView& reserve) {
  const Problem smaller = problem.with_recomputed_gates();
  const int last = reserve.shape.size() - 1;
  if (last > 0 && reserve.shape[last] == smaller.reserve_width(problem.layers)) problem = smaller;
  const int64_t width = problem.reserve_width(problem.layers);
  const bool is_packed = inputs.skip_padding && reserve.shape.size() == 2;
  check.tensor("reserve", reserve,
               is_packed ? Dims{count_rows(problem, inputs), width} : problem.rows_shape(width),
               {problem.dtype});
  check.contiguous("reserve", reserve);
  check.aligned("reserve", reserve);
  return problem;
}

}  // namespace lstm_detail

int64_t lstm_weights_size(const LstmConfig& config) {
  using namespace lstm_detail;
  return weights_size(Problem::of(Check("lstm_weights_size"), config, CellKind::kLstm));
}

int64_t lstm_reserve_width(const LstmConfig& config) {
  using namespace lstm_detail;
  const Problem problem = Problem::of(Check("lstm_reserve_width"), config, CellKind::kLstm);
  return problem.reserve_width(problem.layers);
}

}  // namespace hotlayers
