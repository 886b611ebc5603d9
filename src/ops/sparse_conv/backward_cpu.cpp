#include <vector>

#include "core/cpu_types.h"
#include "ops/sparse_conv/backends.h"

namespace hotlayers::sparse {
namespace {

using cpu::DenseMatrix;

/// One tap's gradient, as [Cin / groups][Cout], over batches of its pairs in the order of the
/// slots.
template <class T>
DenseMatrix<double> tap_gradient(const WeightGradTask& task, const GatherTable& table, int tap) {
  using Sum = cpu::Accumulator<T>;
  constexpr int kBatchPairs = 256;
  const Matrix<const T> features(task.features);
  const Matrix<const T> output_grad(task.output_grad);
  const int64_t inputs = task.weight_grad.shape[2];
  const int64_t outputs = task.weight_grad.shape[3];
  DenseMatrix<double> total = DenseMatrix<double>::Zero(inputs, output_grad.columns);
  DenseMatrix<Sum> x(kBatchPairs, features.columns);
  DenseMatrix<Sum> dy(kBatchPairs, output_grad.columns);
  DenseMatrix<Sum> product(inputs, outputs);

  for (int slot = 0; slot < *table.count;) {
    int pairs = 0;
    for (; slot < *table.count && pairs < kBatchPairs; ++slot) {
      const int source = table.source(slot, tap);
      if (source == GatherTable::kNone) continue;
      cpu::copy_row(features, source, x, pairs);
      cpu::copy_row(output_grad, table.destinations[slot], dy, pairs++);
    }
    for (int64_t group = 0; group < task.weight_grad.shape[1] && pairs > 0; ++group) {
      product.noalias() = x.block(0, group * inputs, pairs, inputs).transpose() *
                          dy.block(0, group * outputs, pairs, outputs);
      total.middleCols(group * outputs, outputs) += product.template cast<double>();
    }
  }
  return total;
}

}  // namespace

void weight_grad_cpu(const WeightGradTask& task) {
  const GatherTable table(task.map);
  const Dims& strides = task.weight_grad.strides;
  const int64_t outputs = task.weight_grad.shape[3];
#pragma omp parallel for schedule(dynamic)
  for (int tap = 0; tap < table.taps; ++tap) {
    const DenseMatrix<double> total = cpu::dispatch_float(
        task.features.dtype, [&]<class T>(T) { return tap_gradient<T>(task, table, tap); });
    for (int64_t input = 0; input < total.rows(); ++input) {
      for (int64_t column = 0; column < total.cols(); ++column) {
        const int64_t at = tap * strides[0] + column / outputs * strides[1] + input * strides[2] +
                           column % outputs * strides[3];
        cpu::store(task.weight_grad, at, total(input, column));
      }
    }
  }
}

void bias_grad_cpu(const GatherTable& table, const ConstTensorView& output_grad,
                   const TensorView& bias_grad) {
  const DenseMatrix<double> sums = cpu::column_sums(output_grad, *table.count);
  for (int64_t i = 0; i < sums.cols(); ++i) cpu::store_column(bias_grad, i, sums(0, i));
}

void merge_cells_cpu(const GatherTable& table, const ConstTensorView& output_grad,
                     const TensorView& merged) {
  cpu::dispatch_float(output_grad.dtype, [&]<class T>(T) {
    const Matrix<const T> from(output_grad);
    const Matrix<T> to(merged);
#pragma omp parallel for
    for (int row = 0; row < *table.count; ++row) {
      for (int64_t column = 0; column < from.columns; ++column) {
        merge_element<cpu::Accumulator<T>>(table, from, to, row, column);
      }
    }
  });
}

}  // namespace hotlayers::sparse
