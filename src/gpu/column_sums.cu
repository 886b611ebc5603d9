#include "core/matrix.h"
#include "gpu/add_shares.cuh"
#include "gpu/column_sums.h"

namespace hotlayers::gpu {
namespace {

template <class Sum>
__global__ void __launch_bounds__(AddShares::kThreads)
    add_moments(PartialMoments partials, WrittenShares written, Matrix<double> sums) {
  await_earlier_kernels();
  const int64_t shares = written.rows == nullptr
                             ? partials.shares
                             : ceil_div(*written.rows, written.tile_rows) * written.tile_shares;
  AddShares::run<double, 2>(
      shares, sums.columns,
      [&](int64_t share, int column) {
        const Sum* mine =
            static_cast<const Sum*>(partials.moments) + 2 * share * partials.columns + column;
        const double mean = mine[0], sum = partials.rows[share] * mean;
        return Vector<double, 2>{sum, sum * mean + mine[partials.columns]};
      },
      [&](int which, int column, double total) { sums(which, column) = total; });
}

}  // namespace

void finish_column_sums(const Context& context, const PartialMoments& partials,
                        const TensorView& sums, const WrittenShares& written) {
  dispatch_accumulator(partials.dtype, [&]<class Sum>(Sum) {
    launch(add_moments<Sum>, AddShares::shape(context, sums.shape[1]), partials, written,
           Matrix<double>(sums));
  });
}

}  // namespace hotlayers::gpu
