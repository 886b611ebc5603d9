// The forward pass and the input gradient on the CPU, in floats.

#include <optional>
#include <span>

#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/cpu_tiles.h"

namespace hotlayers::sparse {
namespace {

template <class T>
void convolve(const ConvTask& task) {
  using Sum = cpu::Accumulator<T>;
  using Tiles = TiledProduct<Sum>;
  const cpu::ScaleAndShift<Sum> columns(task, task.output.shape[1]);
  const std::optional<Matrix<const T>> residual(task.residual);
  const Matrix<T> output(task.output);

  const auto pack = [&](typename Tiles::Product& product, const typename Tiles::Slice& slice) {
    cpu::dispatch_float(task.weight.dtype, [&]<class Weight>(Weight) {
      product.template pack<T>(slice.template of<Weight>(task.weight));
    });
  };
  const auto finish = [&, relu = task.relu](int row, int64_t first, std::span<const Sum> sums) {
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      const int64_t column = first + i;
      Sum value = sums[i] * columns.scale[column] + columns.shift[column];
      if (residual) value += static_cast<Sum>((*residual)(row, column));
      output(row, column) = static_cast<T>(relu && value < 0 ? 0 : value);
    }
  };
  cpu::DenseMatrix<Sum> widened;
  Tiles(task.map, widen(Matrix<const T>(task.features), widened), task.weight.shape)
      .run(pack, finish);
}

}  // namespace

void conv_cpu(const ConvTask& task) {
  cpu::dispatch_float(task.features.dtype, [&]<class T>(T) { convolve<T>(task); });
  if (!task.sums) return;
  const int count = GatherTable(task.map).slots_in_use();
  cpu::fill(Matrix<double>(*task.sums), cpu::column_sums(task.output, count));
}

}  // namespace hotlayers::sparse
