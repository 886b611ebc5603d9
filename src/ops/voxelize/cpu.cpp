// On one thread: data loaders call this after a fork, which OpenMP's threads do not survive.

#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "ops/voxelize/backends.h"

namespace hotlayers::sparse {
namespace {

template <class T>
SparseStatus group_points(const Voxelizer& voxelizer, const Matrix<const T>& points) {
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<int64_t, int32_t> voxel_of_cell(points.rows, &memory);
  const int64_t slots = voxelizer.slots();
  std::vector<int32_t> members;
  for (int point = 0; point < points.rows; ++point) {
    voxelizer.voxel_id(point) = -1;
    const int64_t key = voxelizer.key(points, point);
    if (key == voxelizer.grid().cells) continue;
    const auto [entry, is_new] = voxel_of_cell.try_emplace(key, voxel_of_cell.size());
    const int32_t voxel = entry->second;
    if (voxel >= voxelizer.capacity()) continue;
    if (is_new) {
      voxelizer.store_cell(voxel, key);
      voxelizer.count(voxel) = 0;
      members.resize(members.size() + slots);
    }
    voxelizer.voxel_id(point) = voxel;
    if (voxelizer.count(voxel) < slots) members[voxel * slots + voxelizer.count(voxel)++] = point;
  }

  const SparseStatus status = voxelizer.status(static_cast<int>(voxel_of_cell.size()));
  for (int voxel = 0; voxel < status.rows; ++voxel) {
    for (int64_t feature = 0; feature < points.columns; ++feature) {
      voxelizer.fill(points, members.data() + voxel * slots, voxel, feature);
    }
  }
  return status;
}

}  // namespace

void voxelize_cpu(const Voxelizer& voxelizer, const ConstTensorView& points, SparseStatus* status) {
  dispatch_points(points, [&](const auto& matrix) { *status = group_points(voxelizer, matrix); });
}

}  // namespace hotlayers::sparse
