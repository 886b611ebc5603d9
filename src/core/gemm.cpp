#include "core/gemm.h"

#include <algorithm>
#include <type_traits>

#include "core/cpu_types.h"

namespace hotlayers {
namespace {

template <class T, int kOrder>
using Strided =
    Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, kOrder>, 0, Eigen::OuterStride<>>;

struct Range {
  int64_t first, size;

  /// Part `index` of `parts`, cut at whole vectors.
  static Range part(int64_t extent, int64_t parts, int64_t index) {
    const int64_t size = round_up(ceil_div(extent, parts), int64_t{8});
    const int64_t first = std::min(index * size, extent);
    return {first, std::min(size, extent - first)};
  }
};

template <class T, int kOrder>
Strided<T, kOrder> block_of(const GemmOperand& operand, int index, Range rows, Range columns) {
  return {static_cast<T*>(operand.data) + index * operand.batch_stride +
              rows.first * operand.row_stride + columns.first * operand.column_stride,
          rows.size, columns.size,
          kOrder == Eigen::RowMajor ? operand.row_stride : operand.column_stride};
}

/// Calls `body` with a block in the type that it is summed in, and as Eigen's type for its layout.
template <class T, class Body>
void with_block(const GemmOperand& operand, int index, Range rows, Range columns,
                const Body& body) {
  const auto widen = [&]<class Block>(const Block& block) {
    constexpr int kOrder = Block::IsRowMajor ? Eigen::RowMajor : Eigen::ColMajor;
    using Sum = cpu::Accumulator<T>;
    if constexpr (std::is_same_v<T, Sum>) {
      body(block);
    } else {
      typename Strided<Sum, kOrder>::PlainObject wide = block.template cast<Sum>();
      body(Strided<Sum, kOrder>(wide.data(), rows.size, columns.size, wide.outerStride()));
    }
  };
  if (operand.column_stride == 1)
    return widen(block_of<T, Eigen::RowMajor>(operand, index, rows, columns));
  widen(block_of<T, Eigen::ColMajor>(operand, index, rows, columns));
}

/// Bounds the memory that a thread widens at a time.
constexpr int64_t kMaxExtent = 1024;

template <class T>
void add_product(const Gemm& gemm, int index, Range rows, Range columns,
                 Strided<cpu::Accumulator<T>, Eigen::RowMajor> sums) {
  for (int64_t first = 0; first < gemm.a.columns; first += kMaxExtent) {
    const Range depth{first, std::min(kMaxExtent, gemm.a.columns - first)};
    with_block<T>(gemm.a, index, rows, depth, [&](const auto& a) {
      with_block<T>(gemm.b, index, depth, columns, [&](const auto& b) { sums.noalias() += a * b; });
    });
  }
}

template <class T, class Result>
void multiply_tile(const Gemm& gemm, int index, Range rows, Range columns) {
  using Sum = cpu::Accumulator<T>;
  auto c = block_of<Result, Eigen::RowMajor>(gemm.c, index, rows, columns);
  if (!gemm.accumulate) c.setZero();
  if constexpr (std::is_same_v<Result, Sum>) {
    add_product<T>(gemm, index, rows, columns, c);
  } else {
    cpu::DenseMatrix<Sum> sums = c.template cast<Sum>();
    add_product<T>(gemm, index, rows, columns,
                   {sums.data(), rows.size, columns.size, columns.size});
    c = sums.template cast<Result>();
  }
}

/// Without omp.h, as clang-tidy cannot read GCC's.
int count_threads() {
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  ++threads;
  return threads;
}

template <class T, class Result>
void multiply(const Gemm& gemm, int threads) {
  const int64_t rows = gemm.c.rows;
  const int64_t columns = gemm.c.columns;
  // A smaller share would take less time than waking its thread.
  const int64_t shares =
      std::min<int64_t>(threads, gemm.batch * rows * columns * gemm.a.columns >> 15);
  int64_t row_parts = ceil_div(rows, kMaxExtent);
  int64_t column_parts = ceil_div(columns, kMaxExtent);
  while (gemm.batch * row_parts * column_parts < shares) {
    (rows / row_parts > columns / column_parts ? row_parts : column_parts) *= 2;
  }
#pragma omp parallel for collapse(3) if (shares > 1)
  for (int index = 0; index < gemm.batch; ++index) {
    for (int64_t row = 0; row < row_parts; ++row) {
      for (int64_t column = 0; column < column_parts; ++column) {
        multiply_tile<T, Result>(gemm, index, Range::part(rows, row_parts, row),
                                 Range::part(columns, column_parts, column));
      }
    }
  }
}

}  // namespace

std::span<std::byte> take_gemm_workspace(Arena& arena, const Context& context, int64_t results,
                                         int64_t depth) {
  if (!context.device.is_cuda()) return {};
  // A deep product with few results fills the card only if it is split along its depth.
  constexpr int64_t kMiB = 1 << 20;
  constexpr int64_t kResultsOfAFullCard = int64_t{144} * 128 * 128;
  const int64_t splits =
      std::min(depth / 1024, kResultsOfAFullCard / std::max<int64_t>(results, 1));
  const int64_t bytes = std::max(splits > 1 ? splits * results * 4 : 0, kMiB);
  return arena.take_span(bytes);
}

std::function<void()> plan_gemm(const Context& context, const Gemm& gemm) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) return plan_gemm_cuda(context, gemm);
  }
  return cpu::dispatch_float(gemm.dtype, [&]<class T>(T) -> std::function<void()> {
    const auto run = gemm.wide_result ? multiply<T, cpu::Accumulator<T>> : multiply<T, T>;
    return [run, gemm, threads = count_threads()] { run(gemm, threads); };
  });
}

}  // namespace hotlayers
