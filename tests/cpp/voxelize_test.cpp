#include <hotlayers/voxelize.h>

#include <cmath>

#include "sparse_harness.h"

namespace hotlayers::testing {
namespace {

using VoxelizeTest = SparseTest;
HOTLAYERS_ON_BACKENDS(VoxelizeTest);

TEST_P(VoxelizeTest, KeepsTheFirstVoxelsAndTheirFirstPoints) {
  const VoxelGrid grid{2, {2, 2}, {0, 0}, {8, 4}};
  EXPECT_EQ(voxel_grid_shape(grid), (Dims{2, 4}));
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    const Tensor points(device(), dtype, {7, 2}, {6, 2, 8, 0, 1, 1, 3, 3, 7, 3, NAN, 0, 7, 2});
    const Tensor voxels(device(), DType::kFloat32, {2, 2, 2});
    const Tensor indices(device(), DType::kInt32, {2, 2});
    const Tensor counts(device(), DType::kInt32, {2});
    const Tensor ids(device(), DType::kInt64, {7});
    const Tensor status = new_status();
    const VoxelizeArgs args{grid,           points.view(), voxels.view(),
                            indices.view(), counts.view(), ids.view()};
    voxelize(context(voxelize_workspace(context(), args)), args, status.data<SparseStatus>());
    EXPECT_EQ(voxels.read(), (Values{6, 2, 7, 3, 1, 1, 0, 0}));
    EXPECT_EQ(indices.read(), (Values{1, 3, 0, 0}));
    EXPECT_EQ(counts.read(), (Values{2, 1}));
    EXPECT_EQ(ids.read(), (Values{0, -1, 1, -1, 0, -1, 0}));
    EXPECT_EQ(status.read(), (Values{2, 3, -1, -1}));
  }
}

}  // namespace
}  // namespace hotlayers::testing
