#pragma once

#include <algorithm>

#include "ops/sparse_global_pool/backends.h"

namespace hotlayers::sparse {

/// Rows sorted by sample, with each sample cut into parts of equal length. Work is thus even
/// however the rows are spread, and a sample's result does not depend on the rest of the batch.
struct SampleParts {
  static constexpr int kRows = 128;

  const int32_t* rows;
  /// [samples + 1]: the position of each sample's first row.
  const int32_t* starts;
  int64_t samples;

  /// A bound on the parts' numbers.
  static int64_t limit(int64_t samples, int rows) { return samples + rows / kRows; }

  HOTLAYERS_HOST_DEVICE int rows_in(int64_t sample) const {
    return starts[sample + 1] - starts[sample];
  }
  HOTLAYERS_HOST_DEVICE int parts_in(int64_t sample) const {
    return static_cast<int>(ceil_div(int64_t{rows_in(sample)}, kRows));
  }
  /// Leaves room for a short part in each sample, so parts are numbered without a scan.
  HOTLAYERS_HOST_DEVICE int64_t first_part(int64_t sample) const {
    return sample + starts[sample] / kRows;
  }

  /// One channel of a part. A number that no sample uses has no rows.
  template <class Value, class T>
  HOTLAYERS_HOST_DEVICE PartialPool<Value> reduce(bool is_max, const Matrix<const T>& features,
                                                  int64_t part, int64_t channel) const {
    int64_t sample = 0;
    for (int64_t span = samples; span > 1; span -= span / 2) {
      if (first_part(sample + span / 2) <= part) sample += span / 2;
    }
    const int64_t first = starts[sample] + (part - first_part(sample)) * kRows;
    const int64_t last = std::min<int64_t>(first + kRows, starts[sample + 1]);
    PartialPool<Value> partial;
    for (int64_t position = first; position < last; ++position) {
      const int32_t row = rows[position];
      partial.merge(is_max, {static_cast<Value>(features(row, channel)), row});
    }
    return partial;
  }
};

}  // namespace hotlayers::sparse
