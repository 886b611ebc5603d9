#include "ops/lstm/single_step.h"

#include <algorithm>
#include <optional>

#include "core/gemm.h"
#include "core/workspace.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/tuning.h"

namespace hotlayers::lstm_detail {
namespace {

using OptionalView = std::optional<ConstTensorView>;

struct Scratch {
  void *of_input, *of_hidden;
  std::span<std::byte> gemm_workspace;

  Scratch(Arena& arena, const Context& context, const Problem& problem)
      : of_input(take_products(arena, problem)),
        of_hidden(take_products(arena, problem)),
        gemm_workspace(take_gemm_workspace(arena, context, 0, 0)) {}

  static void* take_products(Arena& arena, const Problem& problem) {
    return take(arena, int64_t{problem.batch} * kGates * problem.units,
                accumulator_type(problem.dtype));
  }
};

bool are_same(const OptionalView& a, const OptionalView& b) {
  return a && b && a->data == b->data && a->dtype == b->dtype;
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
cpu::DenseMatrix<Real> rounded_rows(Buffer matrix, int64_t first, int64_t end, int depth) {
  const auto round = [&]<class Stored>(const Stored* data) -> cpu::DenseMatrix<Real> {
    const auto rows = cpu::DenseMatrix<Stored>::Map(data + first * depth, end - first, depth);
    return rows.template cast<T>().template cast<Real>();
  };
  return matrix.wide ? round(static_cast<Real*>(matrix.data)) : round(static_cast<T*>(matrix.data));
}

/// For factors that do not suit a GEMM. It rounds a few rows of weights at a time, which stay in
/// the cache.
template <class T>
void multiply_on_cpu(const Factors& factors, int batch, int gates, void* products) {
  using Real = cpu::Accumulator<T>;
  constexpr int kRows = 64;
  const auto rows = rounded_rows<T>(factors.rows, 0, batch, factors.depth);
  auto result = cpu::DenseMatrix<Real>::Map(static_cast<Real*>(products), batch, gates);
#pragma omp parallel for if (int64_t{batch} * gates * factors.depth > 1 << 16)
  for (int first = 0; first < gates; first += kRows) {
    const auto weights =
        rounded_rows<T>(factors.weights, first, std::min(first + kRows, gates), factors.depth);
    result.middleCols(first, weights.rows()).noalias() = rows * weights.transpose();
  }
}

template <CellKind kKind>
void step_by_products(const Context& context, DType dtype, const SingleStep& step,
                      const Scratch& scratch) {
  const int gates = gates_of(kKind) * step.units;
  const auto multiply = [&](const Factors& factors, void* products) {
    if (!step.suits_gemm()) {
      return cpu::dispatch_float(
          dtype, [&]<class T>(T) { multiply_on_cpu<T>(factors, step.batch, gates, products); });
    }
    plan_gemm(context, {.dtype = dtype,
                        .a = {factors.rows.data, step.batch, factors.depth},
                        .b = GemmOperand{factors.weights.data, gates, factors.depth}.transposed(),
                        .c = {products, step.batch, gates},
                        .wide_result = true,
                        .workspace = scratch.gemm_workspace})();
  };
  multiply(step.input, scratch.of_input);
  multiply(step.hidden, scratch.of_hidden);
  for_each(context, dtype, FinishSingleStep<kKind>{step, scratch.of_input, scratch.of_hidden});
}

Factors factors_of(Buffer rows, Buffer weights, int depth) {
  return {rows, weights, depth,
          depth % kVectorWidth == 0 && is_aligned(rows.data) && is_aligned(weights.data)};
}

SingleStep step_of(const Problem& problem, const LstmArgs& args, int layer,
                   const Weights& weights) {
  // Of a state, it gives the layer `index`.
  const auto buffer = [&](const OptionalView& view, int index = 0) -> Buffer {
    if (!view) return {};
    return {advance(view->data, int64_t{index} * problem.batch * problem.units, view->dtype),
            view->dtype != problem.dtype};
  };
  const LstmInputs& inputs = args.inputs;
  const bool is_last = layer == problem.layers - 1;
  Reserved kept = args.reserve ? Reserved::of(problem, *args.reserve, layer) : Reserved{};
  if (is_last) kept.outputs = nullptr;
  return {
      .batch = problem.batch,
      .units = problem.units,
      .input = factors_of(layer == 0 ? buffer(inputs.input) : buffer(args.final_hidden, layer - 1),
                          buffer(weights.input), layer == 0 ? problem.inputs : problem.units),
      .hidden = factors_of(buffer(inputs.initial_hidden, layer), buffer(weights.recurrent),
                           problem.units),
      .state = buffer(problem.is_gru ? inputs.initial_hidden : inputs.initial_cell, layer),
      .input_bias = buffer(weights.input_bias),
      .recurrent_bias = buffer(weights.recurrent_bias),
      .next_hidden = buffer(args.final_hidden, layer),
      .next_cell = buffer(args.final_cell, layer),
      .output = is_last ? buffer(args.output) : Buffer{},
      .kept = kept};
}

bool runs_in_warps([[maybe_unused]] const Context& context, [[maybe_unused]] const Problem& problem,
                   [[maybe_unused]] const SingleStep& step) {
  if constexpr (kHasCuda) {
    return context.device.is_cuda() && step.next_hidden.data != step.hidden.rows.data &&
           takes_step_in_warps(problem, step.input.depth, step.suits_gemm(),
                               device_facts(context.device.index).multiprocessors);
  }
  return false;
}

bool are_contiguous(std::initializer_list<OptionalView> views) {
  return std::ranges::all_of(
      views, [](const OptionalView& view) { return !view || is_contiguous(*view); });
}

}  // namespace

bool is_single_step(const Context& context, const Problem& problem, const LstmArgs& args,
                    std::span<const Weights> weights) {
  const LstmInputs& inputs = args.inputs;
  const bool is_plain = problem.steps == 1 && problem.batch > 0 && problem.directions == 1 &&
                        !problem.projects && !inputs.lengths && inputs.dropout == 0;
  const bool carries_state =
      inputs.initial_hidden && args.final_hidden && (problem.is_gru || inputs.initial_cell);
  if (!is_plain || !carries_state) return false;
  for (int layer = 0; const Weights& each : weights) {
    if (!are_contiguous({each.input, each.recurrent, each.input_bias, each.recurrent_bias})) {
      return false;
    }
    const SingleStep step = step_of(problem, args, layer++, each);
    const bool has_products = !context.device.is_cuda() || step.suits_gemm();
    if (!has_products && !runs_in_warps(context, problem, step)) return false;
  }
  return are_contiguous({inputs.input, inputs.initial_hidden, inputs.initial_cell, args.output,
                         args.final_hidden, args.final_cell}) &&
         are_apart(args);
}

size_t single_step_workspace(const Context& context, const Problem& problem) {
  return measure<Scratch>(context, problem);
}

void run_single_step(const Context& context, const Problem& problem, const LstmArgs& args,
                     std::span<const Weights> weights) {
  Arena arena(context.workspace);
  const Scratch scratch(arena, context, problem);
  for (int layer = 0; layer < problem.layers; ++layer) {
    const SingleStep step = step_of(problem, args, layer, weights[layer]);
    if constexpr (kHasCuda) {
      if (runs_in_warps(context, problem, step)) {
        step_in_warps(context, problem, step);
        continue;
      }
    }
    problem.is_gru ? step_by_products<CellKind::kGru>(context, problem.dtype, step, scratch)
                   : step_by_products<CellKind::kLstm>(context, problem.dtype, step, scratch);
  }
}

}  // namespace hotlayers::lstm_detail
