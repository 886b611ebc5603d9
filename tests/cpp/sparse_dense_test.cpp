#include <hotlayers/sparse_dense.h>

#include "sparse_harness.h"

namespace hotlayers::testing {
namespace {

using SparseDenseTest = SparseTest;
HOTLAYERS_ON_BACKENDS(SparseDenseTest);

TEST_P(SparseDenseTest, OnlyRowsThatOwnACellAreCopied) {
  // The third row repeats a cell, the fourth is outside the grid, and the last is past the count.
  const Tensor indices(device(), DType::kInt64, {5, 2}, {1, 2, 0, 0, 1, 2, 0, 3, 0, 1});
  const Tensor count(device(), DType::kInt32, {1}, {4});
  const SparseSites sites{indices.view(), count.data<int32_t>()};
  for (const DType dtype : kFloatTypes) {
    const Tensor features(device(), dtype, {5, 2}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
    const Tensor dense(device(), dtype, {2, 2, 3}, Values(12));
    const TensorView channels_first(dense.data<void>(), dtype, device(), {2, 3, 2}, {6, 1, 3});
    const Context scratch = context(sparse_dense_workspace(context(), channels_first.shape, 5));
    const Tensor status = new_status();

    scatter_to_dense(scratch, sites, features.view(), channels_first, status.data<SparseStatus>());
    EXPECT_EQ(dense.read(), (Values{3, 0, 0, 4, 0, 0, 0, 0, 1, 0, 0, 2}));
    EXPECT_EQ(status.read(), (Values{4, 4, 3, -1}));
    gather_from_dense(scratch, sites, channels_first, features.view(), status.data<SparseStatus>());
    EXPECT_EQ(features.read(), (Values{1, 2, 3, 4, 0, 0, 0, 0, 0, 0}));
  }
}

TEST_P(SparseDenseTest, FindingSitesReportsAnOverflow) {
  Values values(2 * 3 * 17);
  values[17 + 16] = values[3 * 17] = values[5 * 17 + 7] = -2;
  const Tensor dense(device(), DType::kFloat16, {2, 3, 17}, values);
  const Tensor indices(device(), DType::kInt32, {2, 2});
  const Tensor status = new_status();
  find_dense_sites(context(find_dense_sites_workspace(context(), dense.view().shape)), dense.view(),
                   indices.view(), status.data<SparseStatus>());
  EXPECT_EQ(indices.read(), (Values{0, 1, 1, 0}));
  EXPECT_EQ(status.read(), (Values{2, 3, -1, -1}));
}

}  // namespace
}  // namespace hotlayers::testing
