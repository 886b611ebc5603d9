#include "ops/lstm/packing.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/gemm.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/lengths.h"
#include "ops/lstm/previous_outputs.h"

namespace hotlayers::lstm_detail {
namespace {

/// Matrix `index` of a stack of equal ones.
Transfer stacked(const Problem& problem, Buffer stack, int index, Transfer transfer) {
  const DType dtype = stack.wide ? accumulator_type(problem.dtype) : problem.dtype;
  transfer.ours = {advance(stack.data, index * transfer.row_stride * transfer.rows.size, dtype),
                   stack.wide};
  return transfer;
}

/// The rows of weight_ih and bias_ih.
Axis input_gates(const Problem& problem, int64_t stride) {
  return Axis::gates(problem.units, stride, kGates, input_gap(problem.cell()));
}

/// Those of bias_hh, and of the gradient of weight_hh.
Axis recurrent_sums(const Problem& problem, int64_t stride) {
  return Axis::gates(problem.units, stride, kGates, recurrent_gap(problem.cell()));
}

/// Those of weight_hh, as the loop reads it.
Axis recurrent_gates(const Problem& problem, int64_t stride) {
  const int gates = gates_of(problem.cell());
  return Axis::gates(problem.units, stride, gates, gates);
}

using GateAxis = Axis (*)(const Problem&, int64_t);

Transfer input_weights(const Problem& problem, int layer, const ConstTensorView& view) {
  return {.theirs = Buffer::of(problem, view),
          .rows = input_gates(problem, view.strides[0]),
          .columns = layer == 0
                         ? Axis::padded(static_cast<int>(view.shape[1]), view.strides[1])
                         : Axis::padded(problem.outputs, view.strides[1], problem.directions)};
}

Transfer recurrent_weights(const Problem& problem, const ConstTensorView& view, GateAxis gates) {
  return {.theirs = Buffer::of(problem, view),
          .rows = gates(problem, view.strides[0]),
          .columns = Axis::padded(problem.outputs, view.strides[1])};
}

Transfer projection_weights(const Problem& problem, const ConstTensorView& view) {
  return {.theirs = Buffer::of(problem, view),
          .rows = Axis::padded(problem.outputs, view.strides[0]),
          .columns = Axis::padded(problem.units, view.strides[1])};
}

Transfer bias_row(const Problem& problem, const std::optional<ConstTensorView>& view,
                  GateAxis gates) {
  return {.theirs = view ? Buffer::of(problem, *view) : Buffer{},
          .rows = Axis::plain(1, 0),
          .columns = gates(problem, view ? view->strides[0] : 0)};
}

/// The backward pass takes a step's weights transposed, so that its products read along their rows.
Transfer oriented(Pass pass, const Transfer& transfer) {
  if (pass == Pass::kForward) return transfer;
  return {.theirs = transfer.theirs, .rows = transfer.columns, .columns = transfer.rows};
}

int64_t all_gates(const Problem& problem) { return problem.directions * problem.padded_gates(); }

bool needs_biases(const Problem& problem, Pass pass) {
  return pass == Pass::kForward || problem.recomputes_gates;
}

int columns_within(const Problem& problem, int64_t most_bytes) {
  // A piece has whole tiles of cuBLAS's.
  constexpr int kTileColumns = 256;
  const int widest = problem.widest_inputs();
  const int64_t fitting = most_bytes / (all_gates(problem) * size_of(problem.dtype));
  if (fitting >= widest) return widest;
  const int whole_tiles = static_cast<int>(fitting) / kTileColumns * kTileColumns;
  return std::min(std::max({whole_tiles, kTileColumns, problem.padded_inputs(1)}), widest);
}

int64_t recurrent_size(const Problem& problem) {
  return int64_t{problem.directions} * problem.recurrent_gates() * problem.padded_outputs();
}

int64_t projection_size(const Problem& problem) {
  if (!problem.projects) return 0;
  return int64_t{problem.directions} * problem.padded_outputs() * problem.padded_units();
}

void send_integers(const Context& context, std::span<const int32_t> values, int32_t* to) {
  for (int64_t first = 0; first < std::ssize(values); first += WriteIntegers::kMost) {
    const int64_t size = std::min<int64_t>(WriteIntegers::kMost, std::ssize(values) - first);
    WriteIntegers write{to + first, static_cast<int>(size)};
    std::ranges::copy(values.subspan(first, size), write.values.begin());
    for_each(context, DType::kFloat32, write);
  }
}

Lengths send_lengths(const Context& context, const Problem& problem, Integers given,
                     int32_t* buffer) {
  std::vector<int32_t> values;
  const auto append = [&](int count, auto value_at) {
    const int32_t* first = buffer + values.size();
    for (int i = 0; i < count; ++i) values.push_back(static_cast<int32_t>(value_at(i)));
    return first;
  };
  Lengths sent{append(problem.batch, [&](int sequence) { return given[sequence]; })};
  if (problem.is_packed) {
    sent.first_rows = append(problem.steps, [&, row = 0](int time) mutable {
      return std::exchange(row, row + problem.rows_of_step(time));
    });
  }
  if (problem.skips_padding) {
    sent.ranks = append(problem.batch, [&](int sequence) { return problem.ranks[sequence]; });
  }
  send_integers(context, values, buffer);
  return sent;
}

}  // namespace

void* take(Arena& arena, int64_t elements, DType dtype) {
  return arena.take(elements * size_of(dtype));
}

int32_t* take_lengths(Arena& arena, const Problem& problem) {
  // The lengths, then a packed batch's first rows, then the ranks or the order.
  return arena.take<int32_t>(int64_t{2} * problem.batch + (problem.is_packed ? problem.steps : 0));
}

Lengths pack_lengths(const Context& context, const Problem& problem,
                     const std::optional<ConstTensorView>& lengths, int32_t* buffer, bool sorts) {
  if (!lengths) return {};
  const Integers given = problem.is_packed ? problem.packed_lengths : Integers(*lengths);
  Lengths packed{buffer};
  if (lengths->device.is_cuda()) {
    for_each(context, problem.dtype, ClampLengths{buffer, problem.batch, given, problem.steps});
  } else {
    packed = send_lengths(context, problem, given, buffer);
  }
  if (!sorts) return packed;
  packed.order = buffer + problem.batch;
  for_each(context, problem.dtype, SortSequences{buffer + problem.batch, problem.batch, buffer});
  return packed;
}

PackedStates::PackedStates(Arena& arena, const Problem& problem, int width,
                           std::optional<DType> dtype)
    : problem_(problem),
      width_(width),
      dtype_(dtype.value_or(accumulator_type(problem.dtype))),
      data_(take(arena,
                 int64_t{problem.layers} * problem.directions * problem.batch *
                     round_up(width, kVectorWidth),
                 dtype_)) {}

void* PackedStates::of_layer(int layer) const {
  return advance(
      data_, int64_t{layer} * problem_.directions * problem_.batch * round_up(width_, kVectorWidth),
      dtype_);
}

Transfer PackedStates::transfer(const std::optional<ConstTensorView>& state,
                                const Lengths& lengths) const {
  const ConstTensorView view =
      state.value_or(ConstTensorView(nullptr, problem_.dtype, {}, problem_.state_shape(width_)));
  return {.ours = {data_, dtype_ != problem_.dtype},
          .theirs = Buffer::of(problem_, view),
          .rows = Axis::leading(view),
          .columns = Axis::padded(width_, view.strides[2]),
          .lengths = {.ranks = lengths.ranks}};
}

void fill_states(const Context& context, const Problem& problem, int width, Buffer to,
                 Buffer from) {
  const int rows = problem.directions * problem.batch;
  Transfers copy(Transfers::Way::kIn);
  copy.add({to, from, Axis::plain(rows, width), Axis::padded(width, 1)});
  for_each(context, problem.dtype, copy);
}

bool suits_gemm(const Problem& problem, const ConstTensorView& input) {
  return !problem.skips_padding && is_contiguous(input) && problem.inputs % kVectorWidth == 0 &&
         is_aligned(input.data);
}

Transfer rows_transfer(const ConstTensorView& view, void* buffer, const Lengths& lengths,
                       int parts) {
  const int last = view.shape.size() - 1;
  return {.ours = {buffer},
          .theirs = {const_cast<void*>(view.data)},
          .rows = Axis::leading(view),
          .columns =
              Axis::padded(static_cast<int>(view.shape[last]) / parts, view.strides[last], parts),
          .lengths = last == 1 ? Lengths{} : lengths};
}

LoopWeights::LoopWeights(Arena& arena, const Problem& problem, Pass pass)
    : recurrent(take(arena, recurrent_size(problem), problem.dtype)),
      projection(take(arena, projection_size(problem), problem.dtype)),
      biases(take(arena, needs_biases(problem, pass) ? 2 * all_gates(problem) : 0,
                  accumulator_type(problem.dtype))) {}

void LoopWeights::pack(Transfers& transfers, const Problem& problem, Pass pass, int layer,
                       std::span<const Weights> all) const {
  for (int direction = 0; direction < problem.directions; ++direction) {
    const Weights& weights = all[layer * problem.directions + direction];
    const auto add = [&](Buffer stack, const Transfer& transfer, int skip = 0) {
      transfers.add(stacked(problem, stack, skip + direction, transfer));
    };
    add({recurrent},
        oriented(pass, recurrent_weights(problem, weights.recurrent, recurrent_gates)));
    if (weights.projection) {
      add({projection}, oriented(pass, projection_weights(problem, *weights.projection)));
    }
    if (!needs_biases(problem, pass)) continue;
    add({biases, true}, bias_row(problem, weights.input_bias, input_gates));
    add({biases, true}, bias_row(problem, weights.recurrent_bias, recurrent_sums),
        problem.directions);
  }
}

InputWeights::InputWeights(Arena& arena, const Problem& problem, int64_t most_bytes)
    : columns(columns_within(problem, most_bytes)),
      data(take(arena, all_gates(problem) * columns, problem.dtype)) {}

void InputWeights::pack(Transfers& transfers, const Problem& problem, int layer,
                        std::span<const Weights> all, int first_column) const {
  for (int direction = 0; direction < problem.directions; ++direction) {
    ConstTensorView view = all[layer * problem.directions + direction].input;
    view.data = advance(view.data, first_column * view.strides[1], view.dtype);
    view.shape[1] = std::min<int64_t>(view.shape[1] - first_column, columns);
    transfers.add(stacked(problem, {data}, direction, input_weights(problem, layer, view)));
  }
}

void unpack_weight_grads(Transfers& transfers, const Problem& problem, int layer,
                         const WeightRows& rows, void* from, std::span<const Weights> all) {
  const Weights& grads = all[layer * problem.directions + rows.direction];
  const DType wide = accumulator_type(problem.dtype);
  const auto add = [&](void* ours, Transfer transfer) {
    const int first_unit = rows.first / kGates;
    transfer.ours = {ours, true};
    transfer.theirs.data = advance(transfer.theirs.data, first_unit * transfer.rows.major_stride,
                                   transfer.theirs.wide ? wide : problem.dtype);
    transfer.rows.majors -= first_unit;
    transfer.rows.size = rows.count;
    transfers.add(transfer);
  };
  if (rows.matrix == WeightMatrix::kInput)
    return add(from, input_weights(problem, layer, grads.input));
  if (rows.matrix == WeightMatrix::kProjection) {
    if (grads.projection) add(from, projection_weights(problem, *grads.projection));
    return;
  }
  Transfer with_bias = recurrent_weights(problem, grads.recurrent, recurrent_sums);
  with_bias.row_stride = PreviousOutputs::width(problem);
  add(from, with_bias);
  for (const auto& [view, gates] :
       {std::pair(grads.input_bias, &input_gates), {grads.recurrent_bias, &recurrent_sums}}) {
    if (!view) continue;
    add(advance(from, problem.padded_outputs(), wide), {.theirs = Buffer::of(problem, *view),
                                                        .rows = gates(problem, view->strides[0]),
                                                        .columns = Axis::padded(1, 0),
                                                        .row_stride = with_bias.row_stride});
  }
}

}  // namespace hotlayers::lstm_detail
