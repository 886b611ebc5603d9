#include "ops/lstm/correlation.h"

#include <algorithm>

#include "core/gemm.h"
#include "ops/lstm/for_each.h"

namespace hotlayers::lstm_detail {

namespace {

constexpr int64_t kTile = 128;
constexpr int64_t kTilesOfAFullCard = 132;

/// The partial sums may take a little memory, and an eighth of the left operand's.
int64_t most_parts(const Correlation& product) {
  constexpr int64_t kLittle = 3 << 20;
  const int64_t bytes = kLittle + product.rows * product.left_width * size_of(product.dtype) / 8;
  return bytes / (product.results() * size_of(accumulator_type(product.dtype)));
}

/// In float32, cuBLAS has one large shape of tile, so a few tiles past a full card double its time.
int splits_that_fill_waves(const Correlation& product) {
  const int64_t tiles = ceil_div(int64_t{product.left_width}, 2 * kTile) *
                        ceil_div(int64_t{product.right_width}, kTile);
  // Times count in the rows that a wave multiplies meanwhile.
  constexpr int64_t kPartialTile = 3;
  constexpr int64_t kLaunch = 150;
  int64_t least = ceil_div(tiles * product.groups, kTilesOfAFullCard) * product.rows;
  int best = 1;
  for (int splits = 2; splits <= 8; ++splits) {
    if (product.parts(splits) > most_parts(product)) continue;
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
  const int64_t wanted =
      std::min({kTilesOfAFullCard / tiles, rows / kLeastRows, most_parts(*this)});
  // Groups are split one after another, which must beat taking them side by side.
  if (wanted < int64_t{2} * groups)
    return dtype == DType::kFloat32 ? splits_that_fill_waves(*this) : 1;
  // A divisor leaves no rows over, which saves a product.
  for (int64_t splits = wanted; 4 * splits >= 3 * wanted; --splits) {
    if (rows % splits == 0) return static_cast<int>(splits);
  }
  return static_cast<int>(std::min(wanted, most_parts(*this) - 1));
}

void Correlation::run(const Context& context, void* left, void* right, void* result, void* partials,
                      std::span<std::byte> gemm_workspace) const {
  const auto multiply = [&](int64_t first, int64_t depth, int group, int batch, void* to) {
    // A batch is of the splits of one group, or else of all the groups.
    const auto operand = [&](void* data, int64_t width, int64_t stride) {
      return GemmOperand{advance(data, first * stride + group * width, dtype), depth, width, stride,
                         to == result ? width : depth * stride};
    };
    plan_gemm(context, {.dtype = dtype,
                        .a = operand(left, left_width, left_stride).transposed(),
                        .b = operand(right, right_width, right_stride),
                        .c = {to, left_width, right_width},
                        .batch = batch,
                        .wide_result = true,
                        .accumulate = accumulates && to == result,
                        .workspace = gemm_workspace})();
  };
  const int whole = splits();
  if (whole == 1) return multiply(0, rows, 0, groups, result);

  const DType wide = accumulator_type(dtype);
  const int64_t depth = rows / whole;
  const int64_t rest = rows % whole;
  for (int group = 0; group < groups; ++group) {
    multiply(0, depth, group, whole, partials);
    if (rest > 0) {
      multiply(rows - rest, rest, group, 1, advance(partials, whole * results(), wide));
    }
    for_each(context, dtype,
             AddParts{partials, parts(whole), results(), advance(result, group * results(), wide),
                      accumulates});
  }
}

}  // namespace hotlayers::lstm_detail
