#include "backbone.h"

#include <hotlayers/sparse_dense.h>
#include <hotlayers/voxelize.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

using namespace hotlayers;

namespace {

constexpr VoxelGrid kGrid{
    .voxel_size = {0.05, 0.05, 0.1}, .lower = {0, -40, -3}, .upper = {70.4, 40, 1}};
constexpr int64_t kPointsPerVoxel = 5;

}  // namespace

Backbone::Backbone(Device device, std::span<const float> weights)
    : program_(device), unread_weights_(weights) {
  Sparse x = add_voxels();
  const SparseMap map = add_submanifold_map(x, 3);
  x.features = add_unit(map, x.features, 16);
  add_blocks(map, x);
  for (const int64_t channels : {32, 64, 128}) {
    x = add_stride(x, {3, 3, 3}, {2, 2, 2}, {channels == 128 ? 0 : 1, 1, 1}, channels);
    add_blocks(add_submanifold_map(x, 3), x);
  }
  add_dense(add_stride(x, {3, 1, 1}, {2, 1, 1}, {0, 0, 0}, 128));
  if (!unread_weights_.empty()) throw std::runtime_error("there are more weights than layers");
  program_.capture();
}

Backbone::Sparse Backbone::add_voxels() {
  points_ = program_.allocate(DType::kFloat32, {kMaxPoints, kPointSize});
  // Rows of (batch, z, y, x), whose batch stays 0.
  const TensorView indices = program_.allocate(DType::kInt32, {kMaxRows, 4});
  const VoxelizeArgs args{
      .grid = kGrid,
      .points = points_,
      .voxels = program_.allocate(DType::kFloat32, {kMaxRows, kPointsPerVoxel, kPointSize}),
      .indices = {static_cast<int32_t*>(indices.data) + 1,
                  DType::kInt32,
                  indices.device,
                  {kMaxRows, 3},
                  indices.strides},
      .counts = program_.allocate(DType::kInt32, {kMaxRows}),
      .voxel_ids = program_.allocate(DType::kInt64, {kMaxPoints}),
      .pad_with_mean = true};
  SparseStatus* status = new_status();
  stages_.push_back(status);
  program_.add(voxelize_workspace(program_.context(), args),
               [=](const Context& context) { voxelize(context, args, status); });

  Sparse x{program_.allocate(DType::kFloat32, {kMaxRows, kPointSize}),
           {indices, &status->rows},
           voxel_grid_shape(kGrid)};
  ++x.grid[0];  // As in CenterPoint, so that the strides leave two cells of z.

  // A voxel's features are the mean of its points, which is a convolution of one tap.
  constexpr int64_t kWidth = kPointsPerVoxel * kPointSize;
  std::vector<float> averaging(kWidth * kPointSize);
  for (int i = 0; i < kWidth; ++i)
    averaging[i * kPointSize + i % kPointSize] = 1.F / kPointsPerVoxel;
  const SparseConvArgs mean{
      .map = add_submanifold_map(x, 1),
      .features = {args.voxels.data, DType::kFloat32, indices.device, {kMaxRows, kWidth}},
      .weight = upload(averaging, {1, kWidth, kPointSize}),
      .output = x.features};
  add_convolution(mean);
  return x;
}

Backbone::Sparse Backbone::add_stride(const Sparse& x, const Dims& kernel, const Dims& stride,
                                      const Dims& padding, int64_t channels) {
  const SparseGeometry geometry{
      .spatial_shape = x.grid, .kernel_size = kernel, .stride = stride, .padding = padding};
  const int64_t input_rows = x.sites.indices.shape[0];
  const int64_t rows = std::min(kMaxRows, max_output_sites(geometry, input_rows));
  const TensorView indices = program_.allocate(DType::kInt32, {rows, 4});
  SparseStatus* status = new_status();
  stages_.push_back(status);
  program_.add(find_output_sites_workspace(program_.context(), geometry, input_rows),
               [=](const Context& context) {
                 find_output_sites(context, geometry, x.sites, indices, status);
               });
  const SparseSites sites{indices, &status->rows, true};
  return {add_unit(add_map(geometry, x.sites, sites), x.features, channels), sites,
          sparse_output_shape(geometry)};
}

SparseMap Backbone::add_map(const SparseGeometry& geometry, const SparseSites& input,
                            const SparseSites& output) {
  const Dims& kernel = geometry.kernel_size;
  const SparseMapShape shape{input.indices.shape[0], output.indices.shape[0],
                             kernel[0] * kernel[1] * kernel[2]};
  const SparseMap map{shape, program_.allocate(DType::kInt32, {sparse_map_size(shape)})};
  program_.add(build_sparse_map_workspace(program_.context(), geometry, shape),
               [=, status = new_status()](const Context& context) {
                 build_sparse_map(context, geometry, input, output, map, status);
               });
  return map;
}

SparseMap Backbone::add_submanifold_map(const Sparse& x, int64_t kernel) {
  const SparseGeometry geometry{.kind = SparseGeometry::Kind::kSubmanifold,
                                .spatial_shape = x.grid,
                                .kernel_size = {kernel, kernel, kernel}};
  return add_map(geometry, x.sites, x.sites);
}

void Backbone::add_convolution(const SparseConvArgs& args) {
  program_.add(sparse_conv_workspace(program_.context(), args),
               [=](const Context& context) { sparse_conv(context, args); });
}

TensorView Backbone::add_unit(const SparseMap& map, const TensorView& features, int64_t channels,
                              const std::optional<TensorView>& residual) {
  const TensorView output = program_.allocate(DType::kFloat32, {map.shape.output_rows, channels});
  add_convolution({.map = map,
                   .features = features,
                   .weight = next_weight({map.shape.taps, features.shape[1], channels}),
                   .output = output,
                   .scale = next_weight({channels}),
                   .shift = next_weight({channels}),
                   .residual = residual,
                   .relu = true});
  return output;
}

void Backbone::add_blocks(const SparseMap& map, Sparse& x) {
  const int64_t channels = x.features.shape[1];
  for (int block = 0; block < 2; ++block) {
    x.features = add_unit(map, add_unit(map, x.features, channels), channels, x.features);
  }
}

void Backbone::add_dense(const Sparse& x) {
  const int64_t channels = x.features.shape[1];
  output_ = program_.allocate(DType::kFloat32, {1, channels, x.grid[0], x.grid[1], x.grid[2]});
  const Dims& strides = output_.strides;
  const TensorView channels_last(output_.data, output_.dtype, output_.device,
                                 {1, x.grid[0], x.grid[1], x.grid[2], channels},
                                 {strides[0], strides[2], strides[3], strides[4], strides[1]});
  program_.add_zeroing(output_);
  program_.add(sparse_dense_workspace(program_.context(), channels_last.shape, x.features.shape[0]),
               [=, status = new_status()](const Context& context) {
                 scatter_to_dense(context, x.sites, x.features, channels_last, status);
               });
}

TensorView Backbone::upload(std::span<const float> values, const Dims& shape) {
  const TensorView tensor = program_.allocate(DType::kFloat32, shape);
  program_.copy(tensor.data, values.data(), bytes_of(tensor));
  return tensor;
}

TensorView Backbone::next_weight(const Dims& shape) {
  const size_t size = shape[0] * contiguous_strides(shape)[0];
  if (size > unread_weights_.size()) throw std::runtime_error("the weights end before the layers");
  const TensorView tensor = upload(unread_weights_, shape);
  unread_weights_ = unread_weights_.subspan(size);
  return tensor;
}

SparseStatus* Backbone::new_status() {
  return static_cast<SparseStatus*>(program_.allocate(DType::kUInt8, {sizeof(SparseStatus)}).data);
}

void Backbone::load(std::vector<float> points) const {
  if (std::ssize(points) > kMaxPoints * kPointSize) {
    throw std::runtime_error("there are " + std::to_string(points.size() / kPointSize) +
                             " points, expected at most " + std::to_string(kMaxPoints));
  }
  points.resize(kMaxPoints * kPointSize, NAN);  // Such points fall in no voxel.
  program_.copy(points_.data, points.data(), bytes_of(points_));
}

std::vector<int> Backbone::rows() const {
  std::vector<int> rows;
  for (const SparseStatus* on_device : stages_) {
    SparseStatus status{};
    program_.copy(&status, on_device, sizeof status);
    check_sparse_status(status);
    rows.push_back(status.rows);
  }
  return rows;
}

std::vector<float> Backbone::output() const {
  std::vector<float> values(bytes_of(output_) / sizeof(float));
  program_.copy(values.data(), output_.data, bytes_of(output_));
  return values;
}
