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

/// Rows `first` to before `end`, as a T holds them.
template <class T, class Real = cpu::Accumulator<T>>
cpu::DenseMatrix<Real> rounded_rows(const Matrix& matrix, int64_t first, int64_t end) {
  const auto round = [&]<class Stored>(const Stored* data) -> cpu::DenseMatrix<Real> {
    cpu::DenseMatrix<Real> rows(end - first, matrix.columns);
    for (int64_t row = first; row < end; ++row) {
      const Stored* stored = data + row * matrix.stride;
      for (int column = 0; column < matrix.columns; ++column) {
        rows(row - first, column) =
            static_cast<Real>(static_cast<T>(stored[column * matrix.column_stride]));
      }
    }
    return rows;
  };
  void* data = matrix.buffer.data;
  return matrix.buffer.wide ? round(static_cast<Real*>(data)) : round(static_cast<T*>(data));
}

/// For weights that are wide or do not suit a GEMM. It rounds a few rows of weights at a time,
/// which stay in the cache.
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

struct Scratch {
  int32_t* lengths;
  /// The layers write their outputs to each in turn.
  std::array<void*, 2> outputs{};
  /// A copy of each factor's rows, which may be wide.
  std::array<void*, 3> rows{};
  void* unprojected;
  int64_t product_stride;
  std::array<void*, 2> products{};
  std::span<std::byte> gemm_workspace;

  Scratch(Arena& arena, const Context& context, const Problem& problem)
      : lengths(take_lengths(arena, problem)),
        unprojected(take(arena,
                         problem.projects ? int64_t{problem.batch} * problem.padded_units() : 0,
                         problem.dtype)),
        product_stride(std::max(problem.padded_gates(), problem.padded_outputs())),
        gemm_workspace(take_gemm_workspace(arena, context, 0, 0)) {
    const int64_t states = std::max(problem.padded_outputs(), problem.padded_units());
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t width = std::max<int64_t>(states, i == 1 ? problem.padded_inputs(0) : 0);
      rows.at(i) = take(arena, problem.batch * width, accumulator_type(problem.dtype));
    }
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
    const SingleCells cells{
        {problem_.batch, problem_.units, factors_of(index, weights, input, outputs), outputs},
        problem_.is_gru,
        problem_.is_gru ? outputs.hidden : matrices_.of(args_.inputs.initial_cell, index),
        matrices_.of(args_.final_cell, index),
        {matrices_.of(weights.recurrent_bias), matrices_.of(weights.input_bias)},
        matrices_.part(matrices_.of_directions(kept.gates, kGates * units), direction),
        matrices_.part(matrices_.of_directions(kept.cells, units), direction),
        problem_.projects ? matrices_.of({scratch_.unprojected}, units, units) : Matrix{}};
    config_.is_staged ? run_staged(cells) : run_work(cells, config_.groups);
    if (!problem_.projects) return;
    const Factors projection{matrices_.unpadded(cells.unprojected, problem_.units),
                             matrices_.of(weights.projection)};
    run_work(SingleProjection{{problem_.batch, problem_.outputs, {projection}, outputs}},
             std::min(config_.groups, 1));
  }

  std::array<Factors, 3> factors_of(int index, const Weights& weights, const Matrix& input,
                                    const SingleOutputs& outputs) const {
    const int gap = input_gap(problem_.cell());
    std::array<Factors, 3> factors{
        {{hidden_rows(outputs), matrices_.of(weights.recurrent), recurrent_gap(problem_.cell())},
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
    return is_in_place && (config_.groups > 0 || config_.is_staged) ? copy_of(hidden, 0, false)
                                                                    : hidden;
  }

  /// The copy is aligned, and padded with zeros.
  Matrix copy_of(const Matrix& rows, size_t factor, bool is_wide) const {
    const Buffer copy{scratch_.rows.at(factor), is_wide};
    Transfers in(Transfers::Way::kIn);
    in.add({copy, rows.buffer, Axis::plain(problem_.batch, rows.stride),
            Axis::padded(rows.columns, rows.column_stride)});
    for_each(context_, problem_.dtype, in);
    return matrices_.of(copy, rows.columns, round_up(rows.columns, kVectorWidth));
  }

  void run_staged(SingleCells cells) const {
    for (size_t i = 0; i < cells.factors.size(); ++i) {
      Matrix& rows = cells.factors.at(i).rows;
      const bool is_copy = rows.buffer.data == scratch_.rows.at(i);
      if (!is_copy && (!rows.is_aligned || rows.buffer.wide)) rows = copy_of(rows, i, false);
    }
    if constexpr (kHasCuda) staged_step(context_, problem_.dtype, cells);
  }

  template <class Work>
  void run_work(const Work& work, [[maybe_unused]] int groups) const {
    if constexpr (kHasCuda) {
      if (groups > 0) return step_in_tiles(context_, problem_.dtype, work, groups);
    }
    std::array<Matrix, 2> products;
    for (size_t i = 0; i < work.factors.size(); ++i) {
      const Factors& factors = work.factors.at(i);
      if (factors.rows.columns == 0) continue;
      const size_t which = std::min<size_t>(i, 1);
      const int gates = Work::kRows - (factors.gap < Work::kRows ? 1 : 0);
      products.at(which) = {
          {scratch_.products.at(which)}, gates * work.width, scratch_.product_stride};
      multiply(factors, i, products.at(which), i > which);
    }
    // A GPU finishes few cells sooner with a thread for each.
    if (context_.device.is_cuda() && int64_t{work.batch} * work.width < 1 << 18) {
      return for_each(context_, problem_.dtype, FinishProducts<Work, 1>{work, products});
    }
    for_each(context_, problem_.dtype, FinishProducts<Work, kStepWidth>{work, products});
  }

  void multiply(const Factors& factors, size_t factor, const Matrix& products,
                bool accumulate) const {
    const int batch = problem_.batch;
    const Matrix& weights = factors.weights;
    if (!context_.device.is_cuda() && (weights.buffer.wide || !weights.suits_gemm())) {
      return cpu::dispatch_float(problem_.dtype, [&]<class T>(T) {
        multiply_on_cpu<T>(factors, batch, products, accumulate);
      });
    }
    const auto operand = [](const Matrix& matrix, int rows) {
      return GemmOperand{matrix.buffer.data, rows, matrix.columns, matrix.stride};
    };
    // The rows go to the weights' type. TF32 has at least the precision of either 16-bit one.
    const bool serves =
        factors.rows.suits_gemm() && factors.rows.buffer.wide == weights.buffer.wide;
    // With room to split an unaligned product, cuBLAS may choose a kernel that takes five times as
    // long.
    const auto workspace = weights.is_aligned ? scratch_.gemm_workspace : std::span<std::byte>();
    Context context = context_;
    context.allow_tf32 |= weights.buffer.wide;
    plan_gemm(context, {.dtype = matrices_.type_of(weights.buffer),
                        .a = operand(serves ? factors.rows
                                            : copy_of(factors.rows, factor, weights.buffer.wide),
                                     batch),
                        .b = operand(weights, products.columns).transposed(),
                        .c = operand(products, batch),
                        .wide_result = true,
                        .accumulate = accumulate,
                        .workspace = workspace})();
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
  StepFactors all;
  double columns = 0;
  const auto add = [&](const ConstTensorView& view, bool has_aligned_rows) {
    const Matrix matrix = matrices.of(view);
    columns += matrix.columns;
    all.unaligned += matrix.is_aligned && has_aligned_rows ? 0 : matrix.columns;
    all.has_wide_weights |= matrix.buffer.wide;
    all.suit_gemm &= matrix.suits_gemm();
  };
  for (int index = 0; const Weights& each : weights) {
    add(each.input, index < problem.directions ? matrices.of(inputs.input).is_aligned : is_whole);
    add(each.recurrent, matrices.of(inputs.initial_hidden, index++).is_aligned);
    if (each.projection) add(*each.projection, true);
  }
  all.unaligned /= columns;
  return all;
}

}  // namespace

std::optional<StepConfig> plan_single_step([[maybe_unused]] const Context& context,
                                           const Problem& problem, const LstmArgs& args,
                                           std::span<const Weights> weights) {
  if (problem.steps != 1 || problem.batch == 0) return std::nullopt;
  // A packed batch may have no row for a sequence, and a padded one more steps than its longest.
  if (problem.rows() != problem.batch || problem.skips_padding) return std::nullopt;
  if (!are_apart(args)) return std::nullopt;
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return choose_step(problem, describe_factors(problem, args.inputs, weights),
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
