#include <algorithm>
#include <optional>
#include <vector>

#include "core/batch_norm_formulas.h"
#include "core/cpu_types.h"
#include "core/matrix.h"
#include "ops/sparse_conv/backends.h"

namespace hotlayers::sparse {
namespace {

using cpu::DenseMatrix;

/// A thread sums this many slots at a time, always in the order of the taps. So the result does not
/// depend on the number of threads.
constexpr int kTileSlots = 256;

template <class T>
class Convolution {
  using Sum = cpu::Accumulator<T>;

 public:
  explicit Convolution(const ConvTask& task)
      : task_(task),
        table_(task.map),
        features_(task.features),
        output_(task.output),
        group_inputs_(task.weight.shape[2]),
        group_outputs_(task.weight.shape[3]),
        weights_(table_.taps * group_inputs_, output_.columns),
        scale_(cpu::load_columns<Sum>(task.scale, output_.columns, 1)),
        shift_(cpu::load_columns<Sum>(task.shift, output_.columns, 0)) {
    if (task.batch_norm) fold(*task.batch_norm);
    const Dims& strides = task.weight.strides;
#pragma omp parallel for
    for (int64_t row = 0; row < weights_.rows(); ++row) {
      const int64_t first = row / group_inputs_ * strides[0] + row % group_inputs_ * strides[2];
      for (int64_t column = 0; column < weights_.cols(); ++column) {
        weights_(row, column) =
            cpu::rounded<T>(cpu::load(task.weight, first + column / group_outputs_ * strides[1] +
                                                       column % group_outputs_ * strides[3]));
      }
    }
  }

  void run() const {
    const int count = *table_.count;
#pragma omp parallel for schedule(dynamic)
    for (int first = 0; first < count; first += kTileSlots) {
      const int slots = std::min(kTileSlots, count - first);
      finish_tile(first, multiply_tile(first, slots));
    }
    if (task_.sums) cpu::fill(Matrix<double>(*task_.sums), cpu::column_sums(task_.output, count));
  }

 private:
  void fold(const FrozenBatchNorm& norm) {
    using cpu::load_column;
    for (int64_t i = 0; i < output_.columns; ++i) {
      batch_norm::fold(
          {load_column(norm.running_mean, i, 0), load_column(norm.running_variance, i, 1)},
          load_column(norm.weight, i, 1), load_column(norm.bias, i, 0), norm.epsilon, scale_[i],
          shift_[i]);
    }
  }

  DenseMatrix<Sum> multiply_tile(int first, int slots) const {
    DenseMatrix<Sum> sums = DenseMatrix<Sum>::Zero(slots, output_.columns);
    DenseMatrix<Sum> gathered(slots, features_.columns);
    DenseMatrix<Sum> products(slots, output_.columns);
    std::vector<int> targets(slots);
    for (int tap = 0; tap < table_.taps; ++tap) {
      int pairs = 0;
      for (int slot = 0; slot < slots; ++slot) {
        const int source = table_.source(first + slot, tap);
        if (source == GatherTable::kNone) continue;
        cpu::copy_row(features_, source, gathered, pairs);
        targets[pairs++] = slot;
      }
      for (int64_t group = 0; group < task_.weight.shape[1] && pairs > 0; ++group) {
        products.block(0, group * group_outputs_, pairs, group_outputs_).noalias() =
            gathered.block(0, group * group_inputs_, pairs, group_inputs_) *
            weights_.block(tap * group_inputs_, group * group_outputs_, group_inputs_,
                           group_outputs_);
      }
      for (int pair = 0; pair < pairs; ++pair) sums.row(targets[pair]) += products.row(pair);
    }
    return sums;
  }

  void finish_tile(int first, const DenseMatrix<Sum>& sums) const {
    const std::optional<Matrix<const T>> residual(task_.residual);
    for (int slot = 0; slot < sums.rows(); ++slot) {
      const int row = table_.destinations[first + slot];
      for (int64_t column = 0; column < output_.columns; ++column) {
        Sum value = sums(slot, column) * scale_[column] + shift_[column];
        if (residual) value += static_cast<Sum>((*residual)(row, column));
        output_(row, column) = static_cast<T>(task_.relu && value < 0 ? 0 : value);
      }
    }
  }

  const ConvTask& task_;
  GatherTable table_;
  Matrix<const T> features_;
  Matrix<T> output_;
  int64_t group_inputs_, group_outputs_;
  DenseMatrix<Sum> weights_;
  cpu::Row<Sum> scale_, shift_;
};

}  // namespace

void conv_cpu(const ConvTask& task) {
  cpu::dispatch_float(task.features.dtype, [&]<class T>(T) { Convolution<T>(task).run(); });
}

}  // namespace hotlayers::sparse
