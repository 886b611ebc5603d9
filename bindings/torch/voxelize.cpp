#include <hotlayers/error.h>
#include <hotlayers/voxelize.h>
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>
#include <vector>

#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

using Reals = std::vector<double>;

/// `range` is the lower corner, then the upper.
VoxelGrid grid_of(const Reals& voxel_size, const Reals& range) {
  const size_t axes = voxel_size.size();
  if (range.size() != 2 * axes) {
    throw InvalidArgument("voxelize: the range has " + std::to_string(range.size()) +
                          " values, expected two for each of " + std::to_string(axes) + " axes");
  }
  VoxelGrid grid{.axes = static_cast<int>(axes)};
  for (size_t axis = 0; axis < axes && axis < grid.lower.size(); ++axis) {
    grid.voxel_size[axis] = static_cast<float>(voxel_size[axis]);
    grid.lower[axis] = static_cast<float>(range[axis]);
    grid.upper[axis] = static_cast<float>(range[axes + axis]);
  }
  return grid;
}

std::vector<int64_t> grid_shape_op(const Reals& voxel_size, const Reals& range) {
  const Dims shape = voxel_grid_shape(grid_of(voxel_size, range));
  return {shape.begin(), shape.end()};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> voxelize_op(const Tensor& points,
                                                               const Reals& voxel_size,
                                                               const Reals& range, int64_t capacity,
                                                               int64_t slots, bool pad_with_mean) {
  const char* name = "voxelize: points";
  Call call(name, points);
  const VoxelGrid grid = grid_of(voxel_size, range);
  const Tensor voxels = new_tensor(points, {capacity, slots, points.size(1)}, ScalarType::Float);
  const Tensor indices = new_tensor(points, {capacity, grid.axes}, ScalarType::Int);
  const Tensor counts = new_tensor(points, {capacity}, ScalarType::Int);
  const Tensor ids = new_tensor(points, {points.size(0)}, ScalarType::Long);
  const Tensor status = new_status(points);
  const VoxelizeArgs args{grid,
                          view_of(name, points),
                          view_of(name, voxels),
                          view_of(name, indices),
                          view_of(name, counts),
                          view_of(name, ids),
                          pad_with_mean};
  voxelize(call.with_workspace(voxelize_workspace(call.context(), args)), args, status_of(status));
  return {voxels, indices, counts, ids, status};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def("voxel_grid_shape(float[] voxel_size, float[] range) -> int[]");
  m.def(
      "voxelize(Tensor points, float[] voxel_size, float[] range, int capacity, int slots,"
      " bool pad_with_mean) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("voxel_grid_shape", boxed<&grid_shape_op>);
  m.impl("voxelize", boxed<&voxelize_op>);
}

}  // namespace hotlayers::bindings
