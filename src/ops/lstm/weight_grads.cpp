#include "ops/lstm/weight_grads.h"

#include <algorithm>

#include "ops/lstm/for_each.h"
#include "ops/lstm/fused_weight_grads.h"

namespace hotlayers::lstm_detail {
namespace {

/// The gradient of one direction's matrix. Those of the biases are a further column of weight_hh's.
struct Shape {
  int rows, columns;

  Shape(const Problem& problem, WeightMatrix matrix, int layer)
      : rows(problem.padded_gates()), columns(PreviousOutputs::width(problem)) {
    if (matrix == WeightMatrix::kInput) columns = problem.padded_inputs(layer);
    if (matrix != WeightMatrix::kProjection) return;
    rows = problem.projects ? problem.padded_outputs() : 0;
    columns = problem.padded_units();
  }

  int64_t size() const { return int64_t{rows} * columns; }
};

int64_t most_elements(const Problem& problem, WeightMatrix matrix) {
  return problem.directions * std::max(Shape(problem, matrix, 0).size(),
                                       Shape(problem, matrix, problem.layers - 1).size());
}

}  // namespace

WeightGrads::WeightGrads(Arena& arena, const Context& context, const Problem& problem,
                         const TimeLoop& loop, std::span<const Window> windows, int64_t piece_bytes)
    : problem_(problem),
      piece_bytes_(piece_bytes),
      may_fuse_(context.device.is_cuda() && piece_bytes == 0 && !loop.products().gathers()) {
  const DType wide = accumulator_type(problem.dtype);
  int64_t largest_piece = 0;
  for (const WeightMatrix matrix : kWeightMatrices) {
    for (int slot = 0; piece_bytes == 0 && slot < loop.config().overlap; ++slot) {
      results_.at(slot).at(static_cast<size_t>(matrix)) =
          take(arena, most_elements(problem, matrix), wide);
    }
    for (const int layer : {0, problem.layers - 1}) {
      for (const WeightRows& piece : pieces_of(matrix, layer)) {
        largest_piece =
            std::max(largest_piece, int64_t{piece.count} * Shape(problem, matrix, layer).columns);
      }
    }
  }
  if (piece_bytes > 0) results_[0][0] = take(arena, largest_piece, wide);

  size_t partials = 0;
  for (const Window& window : windows) {
    partials = std::max(partials, most_partial_bytes(context, loop.products(), window.rows));
  }
  partials_ = arena.take_span(partials);
}

int64_t WeightGrads::whole_bytes(const Problem& problem) {
  int64_t elements = 0;
  for (const WeightMatrix matrix : kWeightMatrices) elements += most_elements(problem, matrix);
  return elements * size_of(accumulator_type(problem.dtype));
}

void WeightGrads::find(const Context& context, const RowProducts& products, WeightMatrix matrix,
                       int layer, const Recurrence& window, bool accumulates, void* right,
                       std::span<const Weights> all) const {
  Correlation product = product_of(matrix, layer, window.rows());
  product.accumulates = accumulates;
  void* left = matrix == WeightMatrix::kProjection ? window.projected_grads : window.gate_grads;
  if (piece_bytes_ == 0) {
    return products.correlate(context, product, left, right,
                              results_.at(window.slot).at(static_cast<size_t>(matrix)), partials_);
  }
  const Shape shape(problem_, matrix, layer);
  for (const WeightRows& piece : pieces_of(matrix, layer)) {
    // Both directions multiply the same input.
    const int group = product.groups > 1 ? piece.direction : 0;
    products.correlate(
        context, product.piece(piece.count),
        advance(left, int64_t{piece.direction} * shape.rows + piece.first, problem_.dtype),
        advance(right, int64_t{group} * shape.columns, problem_.dtype), results_[0][0], partials_);
    Transfers out(Transfers::Way::kOut);
    unpack_weight_grads(out, problem_, layer, piece, results_[0][0], all);
    for_each(context, problem_.dtype, out);
  }
}

bool WeightGrads::can_find_together(int layer, const PreviousOutputs& previous) const {
  return may_fuse_ && FusedGradsPlan::pays(problem_, layer) && are_evenly_spaced(previous);
}

void WeightGrads::find_together([[maybe_unused]] const Context& context, int layer,
                                const Recurrence& window, bool accumulates,
                                const PreviousOutputs& previous, void* input) const {
  const auto& results = results_.at(window.slot);
  const FusedGradsTask task{previous,
                            window.gate_grads,
                            input,
                            results[static_cast<size_t>(WeightMatrix::kRecurrent)],
                            results[static_cast<size_t>(WeightMatrix::kInput)],
                            accumulates,
                            partials_.data()};
  if constexpr (kHasCuda) fused_weight_grads(context, {problem_, layer, window.rows()}, task);
}

void WeightGrads::unpack(Transfers& transfers, int layer, int slot,
                         std::span<const Weights> all) const {
  if (piece_bytes_ > 0) return;
  for (const WeightMatrix matrix : kWeightMatrices) {
    const Shape shape(problem_, matrix, layer);
    for (int direction = 0; shape.rows > 0 && direction < problem_.directions; ++direction) {
      void* result = advance(results_.at(slot).at(static_cast<size_t>(matrix)),
                             direction * shape.size(), accumulator_type(problem_.dtype));
      unpack_weight_grads(transfers, problem_, layer, {matrix, direction, 0, shape.rows}, result,
                          all);
    }
  }
}

Correlation WeightGrads::product_of(WeightMatrix matrix, int layer, int64_t rows) const {
  const Shape shape(problem_, matrix, layer);
  const int groups = matrix == WeightMatrix::kInput ? 1 : problem_.directions;
  return {problem_.dtype, rows, groups, problem_.directions / groups * shape.rows, shape.columns};
}

std::vector<WeightRows> WeightGrads::pieces_of(WeightMatrix matrix, int layer) const {
  const Shape shape(problem_, matrix, layer);
  std::vector<WeightRows> pieces;
  if (piece_bytes_ == 0 || shape.rows == 0) return pieces;
  // A piece has whole tiles of cuBLAS's. A projection's matrix is small enough as it is.
  constexpr int kTileRows = 256;
  const int64_t bytes = shape.size() * size_of(accumulator_type(problem_.dtype));
  const auto count =
      static_cast<int>(matrix == WeightMatrix::kProjection ? 1 : ceil_div(bytes, piece_bytes_));
  const int rows = round_up(ceil_div(shape.rows, count), kTileRows);
  for (int direction = 0; direction < problem_.directions; ++direction) {
    for (int first = 0; first < shape.rows; first += rows) {
      pieces.push_back({matrix, direction, first, std::min(rows, shape.rows - first)});
    }
  }
  return pieces;
}

size_t WeightGrads::most_partial_bytes(const Context& context, const RowProducts& products,
                                       int64_t rows) const {
  size_t bytes = 0;
  for (const int layer : {0, problem_.layers - 1}) {
    if (!may_fuse_ || !FusedGradsPlan::pays(problem_, layer)) continue;
    bytes = std::max<size_t>(bytes, FusedGradsPlan(problem_, layer, rows).partial_bytes());
  }
  for (const WeightMatrix matrix : kWeightMatrices) {
    for (const int layer : {0, problem_.layers - 1}) {
      const Correlation product = product_of(matrix, layer, rows);
      if (product.left_width == 0) continue;
      if (piece_bytes_ == 0) bytes = std::max(bytes, products.partial_bytes(context, product));
      for (const WeightRows& piece : pieces_of(matrix, layer)) {
        bytes = std::max(bytes, products.partial_bytes(context, product.piece(piece.count)));
      }
    }
  }
  return bytes;
}

}  // namespace hotlayers::lstm_detail
