#include <numeric>
#include <vector>

#include "core/cpu_types.h"
#include "ops/sparse_global_pool/backends.h"
#include "ops/sparse_global_pool/parts.h"

namespace hotlayers::sparse {
namespace {

template <class T>
void pool_parts(const GlobalPool& pool, const SampleParts& parts, const Matrix<const T>& features,
                const Matrix<T>& output) {
  using Value = cpu::Accumulator<T>;
  const int64_t channels = features.columns;
  const int64_t limit = SampleParts::limit(parts.samples, pool.sites.capacity());
  std::vector<PartialPool<Value>> partials(limit * channels);
#pragma omp parallel for
  for (int64_t i = 0; i < limit * channels; ++i) {
    partials[i] = parts.reduce<Value>(pool.is_max, features, i / channels, i % channels);
  }
#pragma omp parallel for
  for (int64_t i = 0; i < parts.samples * channels; ++i) {
    const int64_t sample = i / channels;
    const int64_t channel = i % channels;
    PartialPool<double> total;
    for (int part = 0; part < parts.parts_in(sample); ++part) {
      const auto [value, row] = partials[(parts.first_part(sample) + part) * channels + channel];
      total.merge(pool.is_max, {value, row});
    }
    output(sample, channel) = static_cast<T>(
        static_cast<Value>(pool.finish(sample, channel, total, parts.rows_in(sample))));
  }
}

}  // namespace

void global_pool_cpu(const GlobalPool& pool, const ConstTensorView& features,
                     const TensorView& output, SparseStatus* status) {
  const int count = pool.sites.count();
  *status = {count, count, first_invalid_row(pool.grid, pool.sites), -1};
  if (pool.grid.batch_size == 0) return;

  // A counting sort, from the back so that each sample's end becomes its start.
  std::vector<int32_t> starts(pool.grid.batch_size + 1);
  std::vector<int32_t> rows(count);
  for (int row = 0; row < count; ++row) ++starts[pool.sample_of(row)];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int row = count - 1; row >= 0; --row) rows[--starts[pool.sample_of(row)]] = row;

  cpu::dispatch_float(features.dtype, [&]<class T>(T) {
    pool_parts(pool, {rows.data(), starts.data(), pool.grid.batch_size}, Matrix<const T>(features),
               Matrix<T>(output));
  });
}

void global_pool_backward_cpu(const GlobalPool& pool, const ConstTensorView& output_grad,
                              const TensorView& features_grad) {
  cpu::dispatch_float(output_grad.dtype, [&]<class T>(T) {
    const Matrix<const T> pooled(output_grad);
    const Matrix<T> rows(features_grad);
#pragma omp parallel for
    for (int row = 0; row < pool.sites.capacity(); ++row) {
      pool.spread<cpu::Accumulator<T>>(pooled, rows, row);
    }
  });
}

}  // namespace hotlayers::sparse
