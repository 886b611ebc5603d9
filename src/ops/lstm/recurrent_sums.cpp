#include "ops/lstm/recurrent_sums.h"

#include <algorithm>

#include "core/gemm.h"
#include "ops/lstm/for_each.h"
#include "ops/lstm/previous_outputs.h"

namespace hotlayers::lstm_detail {
namespace {

int64_t bytes_of_sums(const Problem& problem) {
  return int64_t{problem.directions} * problem.recurrent_gates() *
         size_of(accumulator_type(problem.dtype));
}

/// A chunk takes a small share of a pass's memory, and there are few of them.
int64_t chunk_rows(const Problem& problem) {
  constexpr int64_t kLeastBytes = 2 << 20;
  constexpr int64_t kMostChunks = 16;
  return std::max(ceil_div(kLeastBytes, bytes_of_sums(problem)),
                  ceil_div(problem.rows(), kMostChunks));
}

}  // namespace

RecurrentSums::RecurrentSums(Arena& arena, const Problem& problem, int64_t most_rows)
    : chunk_rows_(std::min(chunk_rows(problem), most_rows)),
      sums_(arena.take(chunk_rows_ * bytes_of_sums(problem))) {}

void RecurrentSums::add(const Context& context, const Recurrence& window, void* previous,
                        std::span<std::byte> gemm_workspace) const {
  const int64_t width = PreviousOutputs::width(window);
  const int64_t gates = window.recurrent_gates();
  const int64_t outputs = window.padded_outputs();
  for (int64_t first = 0; first < window.rows(); first += chunk_rows_) {
    const int64_t rows = std::min(chunk_rows_, window.rows() - first);
    void* operand = advance(previous, first * window.directions * width, window.dtype);
    plan_gemm(context, {.dtype = window.dtype,
                        .a = {operand, rows, outputs, window.directions * width, width},
                        .b = {window.weights, outputs, gates},
                        .c = {sums_, rows, gates, window.directions * gates, gates},
                        .batch = window.directions,
                        .wide_result = true,
                        .workspace = gemm_workspace})();
    for_each(context, window.dtype, AddRecurrentSums{window, sums_, first, rows});
  }
}

}  // namespace hotlayers::lstm_detail
