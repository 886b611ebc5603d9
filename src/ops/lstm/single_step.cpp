#include "ops/lstm/single_step.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/gemm.h"
#include "core/workspace.h"
#include "ops/lstm/dropout.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"

namespace hotlayers::lstm_detail {
namespace {

using OptionalView = std::optional<ConstTensorView>;

bool are_same(const OptionalView& a, const OptionalView& b) {
  return a && b && a->data == b->data && a->dtype == b->dtype && a->strides == b->strides;
}

/// Results are written while the inputs are still read. Only a state may take its own place.
bool are_apart(const LstmArgs& args) {
  const LstmInputs& inputs = args.inputs;
  const std::array<OptionalView, 3> read{inputs.input, inputs.initial_hidden, inputs.initial_cell};
  const std::array<OptionalView, 3> written{args.output, args.final_hidden, args.final_cell};
  const auto clash = [](const OptionalView& a, const OptionalView& b) {
    return a && b && overlap(*a, *b);
  };
  for (size_t i = 0; i < written.size(); ++i) {
    for (size_t j = 0; j < read.size(); ++j) {
      const bool is_in_place = i == j && i > 0 && are_same(written[i], read[j]);
      if (clash(written[i], read[j]) && !is_in_place) return false;
      if (j < i && clash(written[i], written[j])) return false;
    }
  }
  return true;
}

bool have_contiguous_rows(std::initializer_list<OptionalView> views) {
  return std::ranges::all_of(views, [](const OptionalView& view) {
    const int last = view ? view->shape.size() - 1 : 0;
    return !view || view->strides[last] == 1 || view->shape[last] == 1;
  });
}

/// Rows `first` to before `end`, as a T holds them.
template <class T, class Real = cpu::Accumulator<T>>
cpu::DenseMatrix<Real> rounded_rows(const Matrix& matrix, int64_t first, int64_t end) {
  const auto round = [&]<class Stored>(const Stored* data) -> cpu::DenseMatrix<Real> {
    cpu::DenseMatrix<Real> rows(end - first, matrix.columns);
    for (int64_t row = first; row < end; ++row) {
      const auto stored =
          cpu::DenseMatrix<Stored>::Map(data + row * matrix.stride, 1, matrix.columns);
      rows.row(row - first) = stored.template cast<T>().template cast<Real>();
    }
    return rows;
  };
  void* data = matrix.buffer.data;
  return matrix.buffer.wide ? round(static_cast<Real*>(data)) : round(static_cast<T*>(data));
}

/// For factors that do not suit a GEMM. It rounds a few rows of weights at a time, which stay in
/// the cache.
template <class T>
void multiply_on_cpu(const Factors& factors, int batch, const Matrix& products, bool accumulate) {
  using Real = cpu::Accumulator<T>;
  constexpr int kRows = 64;
  const auto rows = rounded_rows<T>(factors.rows, 0, batch);
  auto result =
      cpu::DenseMatrix<Real>::Map(static_cast<Real*>(products.buffer.data), batch, products.stride);
  if (!accumulate) result.setZero();
#pragma omp parallel for if (rows.size() * products.columns > 1 << 16)
  for (int first = 0; first < products.columns; first += kRows) {
    const auto weights =
        rounded_rows<T>(factors.weights, first, std::min(first + kRows, products.columns));
    result.middleCols(first, weights.rows()).noalias() += rows * weights.transpose();
  }
}

/// Describes the caller's tensors and ours as matrices.
class Matrices {
 public:
  explicit Matrices(const Problem& problem) : problem_(problem) {}

  Matrix of(Buffer buffer, int columns, int64_t stride) const {
    if (buffer.data == nullptr) return {};
    const bool is_whole = columns * size_of(problem_.dtype) % 16 == 0;
    return {buffer, columns, stride,
            is_whole && is_aligned(buffer.data) && stride * size_of(type_of(buffer)) % 16 == 0};
  }

  /// The last two axes, at an `index` along the first if there are three.
  Matrix of(const OptionalView& view, int index = 0) const {
    if (!view) return {};
    const int last = view->shape.size() - 1;
    const auto columns = static_cast<int>(view->shape[last]);
    return of(
        {advance(view->data, index * view->strides[0], view->dtype), view->dtype != problem_.dtype},
        columns, view->shape[last - 1] == 1 ? columns : view->strides[last - 1]);
  }

  /// Ours, of [B][D][width].
  Matrix of_directions(void* buffer, int width) const {
    return of({buffer}, problem_.directions * width, int64_t{problem_.directions} * width);
  }

  /// The columns that belong to one direction.
  Matrix part(const Matrix& all, int direction) const {
    const int width = all.columns / problem_.directions;
    return of({advance(all.buffer.data, int64_t{direction} * width, type_of(all.buffer)),
               all.buffer.wide},
              width, all.stride);
  }

  /// Without the padding of a buffer of ours.
  Matrix unpadded(const Matrix& padded, int columns) const {
    return of(padded.buffer, columns, padded.stride);
  }

 private:
  DType type_of(Buffer buffer) const {
    return buffer.wide ? accumulator_type(problem_.dtype) : problem_.dtype;
  }

  const Problem& problem_;
};

struct Scratch {
  int32_t* lengths;
  /// The layers write their outputs to each in turn.
  std::array<void*, 2> outputs{};
  /// A copy of a hidden state that is updated in place.
  void* hidden;
  void* unprojected;
  int64_t product_stride;
  std::array<void*, 2> products{};
  std::span<std::byte> gemm_workspace;

  Scratch(Arena& arena, const Context& context, const Problem& problem)
      : lengths(take_lengths(arena, problem)),
        hidden(take(arena, int64_t{problem.batch} * problem.padded_outputs(), problem.dtype)),
        unprojected(take(arena,
                         problem.projects ? int64_t{problem.batch} * problem.padded_units() : 0,
                         problem.dtype)),
        product_stride(std::max(problem.padded_gates(), problem.padded_outputs())),
        gemm_workspace(take_gemm_workspace(arena, context, 0, 0)) {
    for (int i = 0; i < 2; ++i) {
      outputs.at(i) = take(arena, int64_t{problem.batch} * problem.padded_inputs(1), problem.dtype);
      products.at(i) = take(arena, problem.batch * product_stride, accumulator_type(problem.dtype));
    }
  }
};

class SingleStep {
 public:
  SingleStep(Arena& arena, const Context& context, const Problem& problem, const LstmArgs& args,
             const StepConfig& config)
      : context_(context),
        problem_(problem),
        args_(args),
        config_(config),
        matrices_(problem),
        scratch_(arena, context, problem) {}

  void run(std::span<const Weights> weights) const {
    const LstmInputs& inputs = args_.inputs;
    const Lengths lengths = pack_lengths(context_, problem_, inputs.lengths, scratch_.lengths);
    Matrix input = matrices_.of(inputs.input);
    for (int layer = 0; layer < problem_.layers; ++layer) {
      void* const own = scratch_.outputs.at(layer % 2);
      const Reserved kept = args_.reserve ? Reserved::of(problem_, *args_.reserve, layer)
                                          : Reserved{nullptr, nullptr, own};
      const bool is_last = layer == problem_.layers - 1;
      const Matrix output = is_last
                                ? matrices_.of(args_.output)
                                : matrices_.of_directions(kept.outputs, problem_.padded_outputs());
      for (int direction = 0; direction < problem_.directions; ++direction) {
        const int index = layer * problem_.directions + direction;
        const SingleOutputs outputs{
            lengths.of_sequences, matrices_.of(inputs.initial_hidden, index),
            matrices_.of(args_.final_hidden, index), matrices_.part(output, direction)};
        run_direction(index, weights[index], input, kept, outputs);
      }
      input = output;
      if (is_last || inputs.dropout == 0) continue;
      for_each(context_, problem_.dtype, Dropout(problem_, inputs, layer, kept.outputs, own));
      input.buffer.data = own;
    }
  }

 private:
  void run_direction(int index, const Weights& weights, const Matrix& input, const Reserved& kept,
                     const SingleOutputs& outputs) const {
    const int direction = index % problem_.directions;
    const int units = problem_.padded_units();
    const auto bias = [&](const OptionalView& view) {
      return view ? Buffer::of(problem_, *view) : Buffer{};
    };
    const SingleCells cells{
        {problem_.batch, problem_.units, factors_of(index, weights, input, outputs), outputs},
        problem_.is_gru,
        problem_.is_gru ? outputs.hidden : matrices_.of(args_.inputs.initial_cell, index),
        matrices_.of(args_.final_cell, index),
        {bias(weights.recurrent_bias), bias(weights.input_bias)},
        matrices_.part(matrices_.of_directions(kept.gates, kGates * units), direction),
        matrices_.part(matrices_.of_directions(kept.cells, units), direction),
        problem_.projects ? matrices_.of({scratch_.unprojected}, units, units) : Matrix{}};
    run_work(cells, config_.groups);
    if (!problem_.projects) return;
    const Factors projection{matrices_.unpadded(cells.unprojected, problem_.units),
                             matrices_.of(weights.projection)};
    run_work(SingleProjection{{problem_.batch, problem_.outputs, {projection}, outputs}},
             std::min(config_.groups, 1));
  }

  std::array<Factors, 3> factors_of(int index, const Weights& weights, const Matrix& input,
                                    const SingleOutputs& outputs) const {
    const int gap = problem_.is_gru ? 3 : kGates;
    std::array<Factors, 3> factors{
        {{hidden_rows(outputs), matrices_.of(weights.recurrent), problem_.is_gru ? 2 : kGates},
         {input, matrices_.of(weights.input), gap}}};
    if (index < problem_.directions) return factors;
    for (int part = 0; part < problem_.directions; ++part) {
      factors.at(1 + part) = {matrices_.unpadded(matrices_.part(input, part), problem_.outputs),
                              matrices_.part(matrices_.of(weights.input), part), gap};
    }
    return factors;
  }

  /// Some blocks of the kernel would still read a state that others have replaced.
  Matrix hidden_rows(const SingleOutputs& outputs) const {
    const Matrix& hidden = outputs.hidden;
    const bool is_in_place =
        hidden.columns > 0 && hidden.buffer.data == outputs.next_hidden.buffer.data;
    if (!is_in_place || config_.groups == 0) return hidden;
    Transfers copy(Transfers::Way::kIn);
    copy.add({{scratch_.hidden},
              hidden.buffer,
              Axis::plain(problem_.batch, hidden.stride),
              Axis::padded(hidden.columns, 1)});
    for_each(context_, problem_.dtype, copy);
    return matrices_.of({scratch_.hidden}, hidden.columns, problem_.padded_outputs());
  }

  template <class Work>
  void run_work(const Work& work, [[maybe_unused]] int groups) const {
    if constexpr (kHasCuda) {
      if (groups > 0) return step_in_tiles(context_, problem_.dtype, work, groups);
    }
    FinishProducts<Work> finish{work};
    for (size_t i = 0; i < work.factors.size(); ++i) {
      const Factors& factors = work.factors.at(i);
      if (factors.rows.columns == 0) continue;
      const size_t which = std::min<size_t>(i, 1);
      const int gates = Work::kRows - (factors.gap < Work::kRows ? 1 : 0);
      finish.products.at(which) = {
          {scratch_.products.at(which)}, gates * work.width, scratch_.product_stride};
      multiply(factors, finish.products.at(which), i > which);
    }
    for_each(context_, problem_.dtype, finish);
  }

  void multiply(const Factors& factors, const Matrix& products, bool accumulate) const {
    const int batch = problem_.batch;
    if (!factors.rows.suits_gemm() || !factors.weights.suits_gemm()) {
      return cpu::dispatch_float(problem_.dtype, [&]<class T>(T) {
        multiply_on_cpu<T>(factors, batch, products, accumulate);
      });
    }
    const auto operand = [](const Matrix& matrix, int rows) {
      return GemmOperand{matrix.buffer.data, rows, matrix.columns, matrix.stride};
    };
    plan_gemm(context_, {.dtype = problem_.dtype,
                         .a = operand(factors.rows, batch),
                         .b = operand(factors.weights, products.columns).transposed(),
                         .c = operand(products, batch),
                         .wide_result = true,
                         .accumulate = accumulate,
                         .workspace = scratch_.gemm_workspace})();
  }

  const Context& context_;
  const Problem& problem_;
  const LstmArgs& args_;
  StepConfig config_;
  Matrices matrices_;
  Scratch scratch_;
};

[[maybe_unused]] StepFactors describe_factors(const Problem& problem, const LstmInputs& inputs,
                                              std::span<const Weights> weights) {
  const Matrices matrices(problem);
  // The width of a direction's outputs also places the second part of a later layer's input.
  const bool is_whole = problem.outputs * size_of(problem.dtype) % 16 == 0;
  StepFactors all{is_whole, is_whole};
  const auto add = [&](const OptionalView& view, int index = 0) {
    const Matrix matrix = matrices.of(view, index);
    all.are_aligned &= matrix.is_aligned;
    all.suit_gemm &= matrix.suits_gemm();
  };
  add(inputs.input);
  for (int index = 0; const Weights& each : weights) {
    add(inputs.initial_hidden, index++);
    for (const OptionalView& view : {{each.input}, {each.recurrent}, each.projection}) add(view);
  }
  return all;
}

}  // namespace

std::optional<StepConfig> plan_single_step([[maybe_unused]] const Context& context,
                                           const Problem& problem, const LstmArgs& args,
                                           std::span<const Weights> weights) {
  if (problem.steps != 1 || problem.batch == 0) return std::nullopt;
  // A packed batch may have no row for a sequence, and a padded one more steps than its longest.
  if (problem.rows() != problem.batch || problem.skips_padding) return std::nullopt;
  const LstmInputs& inputs = args.inputs;
  const bool is_readable = std::ranges::all_of(weights, [](const Weights& each) {
    return have_contiguous_rows(
        {each.input, each.recurrent, each.input_bias, each.recurrent_bias, each.projection});
  });
  if (!is_readable || !are_apart(args) ||
      !have_contiguous_rows({inputs.input, inputs.initial_hidden, inputs.initial_cell, args.output,
                             args.final_hidden, args.final_cell})) {
    return std::nullopt;
  }
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return choose_step(problem, describe_factors(problem, inputs, weights),
                         {device_facts(context.device.index), context.allow_tf32});
    }
  }
  return StepConfig{};
}

size_t single_step_workspace(const Context& context, const Problem& problem) {
  return measure<Scratch>(context, problem);
}

void run_single_step(const Context& context, const Problem& problem, const LstmArgs& args,
                     std::span<const Weights> weights, const StepConfig& config) {
  Arena arena(context.workspace);
  SingleStep(arena, context, problem, args, config).run(weights);
}

}  // namespace hotlayers::lstm_detail
