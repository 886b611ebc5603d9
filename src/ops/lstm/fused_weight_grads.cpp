#include "ops/lstm/fused_weight_grads.h"

#include <algorithm>
#include <utility>

namespace hotlayers::lstm_detail {
namespace {

/// Large tiles read less, and have more partial sums.
int choose_tile(int64_t rows, int gates, int columns) {
  constexpr int kSmall = 64;
  constexpr double kManyProducts = 2e9;
  const bool is_large = std::min(gates, columns) > kSmall &&
                        static_cast<double>(rows) * gates * columns > kManyProducts;
  return is_large ? 2 * kSmall : kSmall;
}

}  // namespace

FusedGradsPlan::FusedGradsPlan(const Problem& problem, int layer, int64_t rows)
    : directions(problem.directions),
      gates(problem.padded_gates()),
      outputs(problem.padded_outputs()),
      inputs(problem.padded_inputs(layer)),
      tile(choose_tile(rows * directions, gates, outputs + inputs)),
      gate_tiles(ceil_div(gates, tile)),
      column_tiles(ceil_div(outputs + inputs, tile)) {
  // Two blocks for each multiprocessor of an H100 were fastest, unless they all have one tile.
  constexpr int64_t kMostSplits = 132;
  constexpr int64_t kLeastRows = 128;
  // The partial sums may take a little memory, and half of what the gates' gradients have.
  const int64_t most_bytes = (2 << 20) + rows * directions * gates * size_of(problem.dtype) / 2;
  const int64_t blocks = std::min(2 * kMostSplits, most_bytes / block_bytes());
  const int64_t wanted = std::clamp<int64_t>(blocks / tiles(), 1, kMostSplits);
  split_rows =
      static_cast<int>(std::max(round_up(ceil_div(rows, wanted), kLeastRows / 2), kLeastRows));
  splits = static_cast<int>(ceil_div(rows, int64_t{split_rows}));
}

bool FusedGradsPlan::pays(const Problem& problem, int layer) {
  // At these widths cuBLAS's products are about as fast.
  constexpr int kMostUnits = 128;
  constexpr int kMostInputs = 256;
  if (problem.dtype == DType::kFloat64 || problem.is_packed || problem.projects) return false;
  return problem.units <= kMostUnits && problem.padded_inputs(layer) <= kMostInputs;
}

bool are_evenly_spaced(const PreviousOutputs& previous) {
  const auto& [data, position_stride, batch_stride, unit_stride, units] = previous.outputs;
  const Recurrence& layer = previous.layer;
  const bool is_dense = position_stride == layer.batch * batch_stride && unit_stride == 1 &&
                        std::in_range<int>(batch_stride);
  return layer.lengths.of_sequences == nullptr && is_dense && units == layer.padded_outputs() &&
         is_aligned(data) && batch_stride * size_of(layer.dtype) % 16 == 0;
}

}  // namespace hotlayers::lstm_detail
