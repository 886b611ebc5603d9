#include <hotlayers/sparse_global_pool.h>

#include "sparse_harness.h"

namespace hotlayers::testing {
namespace {

class SparseGlobalPoolTest : public SparseTest {
 protected:
  /// The second sample is empty, the fourth row is outside the batch, and the last is spare.
  void expect(Pooling kind, DType dtype, const Values& pooled, const Values& gradient) {
    const Tensor indices(device(), DType::kInt32, {5, 2}, {2, 0, 0, 1, 2, 1, 3, 0, 0, 0});
    const Tensor count(device(), DType::kInt32, {1}, {4});
    const Tensor features(device(), dtype, {5, 2}, {-1, 4, -2, -3, -5, 4, 9, 9, 9, 9});
    const Tensor sources(device(), DType::kInt32, {3, 2});
    const Tensor output(device(), dtype, {3, 2});
    const Tensor status = new_status();
    const SparseSites sites{indices.view(), count.data<int32_t>()};
    const SparseGlobalPoolArgs args{sites,         3, {2}, kind, features.view(), output.view(),
                                    sources.view()};

    sparse_global_pool(context(sparse_global_pool_workspace(context(), args)), args,
                       status.data<SparseStatus>());
    EXPECT_EQ(output.read(), pooled);
    EXPECT_EQ(status.read(), (Values{4, 4, 3, -1}));

    output.write({1, 2, 3, 4, 6, 8});
    sparse_global_pool_backward(
        context(), {sites, 3, {2}, kind, sources.view(), output.view(), features.view()});
    EXPECT_EQ(features.read(), gradient);
  }
};
HOTLAYERS_ON_BACKENDS(SparseGlobalPoolTest);

TEST_P(SparseGlobalPoolTest, ForwardAndBackward) {
  using enum Pooling;
  for (const DType dtype : kFloatTypes) {
    expect(kMax, dtype, {-2, -3, 0, 0, -1, 4}, {6, 8, 1, 2, 0, 0, 0, 0, 0, 0});
    expect(kAverage, dtype, {-2, -3, 0, 0, -3, 4}, {3, 4, 1, 2, 3, 4, 0, 0, 0, 0});
  }
}

}  // namespace
}  // namespace hotlayers::testing
