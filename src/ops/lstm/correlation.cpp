#include "ops/lstm/correlation.h"

#include <algorithm>

#include "core/gemm.h"
#include "ops/lstm/for_each.h"

namespace hotlayers::lstm_detail {

namespace {

constexpr int64_t kTile = 128;
constexpr int64_t kTilesOfAFullCard = 132;

/// In float32, cuBLAS has one large shape of tile, so a few tiles past a full card double its time.
int splits_that_fill_waves(const Correlation& product) {
  const int64_t tiles = ceil_div(int64_t{product.left_width}, 2 * kTile) *
                        ceil_div(int64_t{product.right_width}, kTile);
  // Times count in the rows that a wave multiplies meanwhile.
  constexpr int64_t kPartialTile = 3;
  constexpr int64_t kLaunch = 150;
  int64_t least = ceil_div(tiles * product.groups, kTilesOfAFullCard) * product.rows;
  int best = 1;
  // The partial sums may take an eighth of the left operand's memory.
  for (int splits = 2; splits <= 8 && (splits + 1) * product.right_width <= product.rows / 8;
       ++splits) {
    const int64_t time = ceil_div(tiles * splits, kTilesOfAFullCard) * product.rows / splits +
                         kPartialTile * tiles * splits +
                         kLaunch * (product.rows % splits == 0 ? 1 : 2);
    // A small gain does not repay the memory.
    if (time * product.groups >= least - least / 16) continue;
    least = time * product.groups;
    best = splits;
  }
  return best;
}

}  // namespace

int Correlation::splits() const {
  constexpr int64_t kLeastRows = 256;
  const int64_t tiles =
      ceil_div(int64_t{left_width}, kTile) * ceil_div(int64_t{right_width}, kTile);
  const int64_t wanted = std::min(kTilesOfAFullCard / tiles, rows / kLeastRows);
  // Groups are split one after another, which must beat taking them side by side.
  if (wanted < int64_t{2} * groups)
    return dtype == DType::kFloat32 ? splits_that_fill_waves(*this) : 1;
  // A divisor leaves no rows over, which saves a product.
  for (int64_t splits = wanted; 4 * splits >= 3 * wanted; --splits) {
    if (rows % splits == 0) return static_cast<int>(splits);
  }
  return static_cast<int>(wanted);
}

void Correlation::run(const Context& context, void* left, void* right, void* result, void* partials,
                      std::span<std::byte> gemm_workspace) const {
  // Rows and groups count as one axis in `first`, and in the `stride` of the batch.
  const auto multiply = [&](int64_t first, int64_t depth, int batch, int64_t stride, void* to) {
    const auto operand = [&](void* data, int64_t width) {
      return GemmOperand{advance(data, first * width, dtype), depth, width, groups * width,
                         stride * width};
    };
    plan_gemm(context, {.dtype = dtype,
                        .a = operand(left, left_width).transposed(),
                        .b = operand(right, right_width),
                        .c = {to, left_width, right_width},
                        .batch = batch,
                        .wide_result = true,
                        .accumulate = accumulates && to == result,
                        .workspace = gemm_workspace})();
  };
  const int whole = splits();
  if (whole == 1) return multiply(0, rows, groups, 1, result);

  const DType wide = accumulator_type(dtype);
  const int64_t depth = rows / whole;
  const int64_t rest = rows % whole;
  for (int group = 0; group < groups; ++group) {
    multiply(group, depth, whole, depth * groups, partials);
    if (rest > 0) {
      multiply((rows - rest) * groups + group, rest, 1, 0,
               advance(partials, whole * results(), wide));
    }
    for_each(context, dtype,
             AddParts{partials, rest > 0 ? whole + 1 : whole, results(),
                      advance(result, group * results(), wide), accumulates});
  }
}

}  // namespace hotlayers::lstm_detail
