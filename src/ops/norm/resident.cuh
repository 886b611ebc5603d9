#pragma once

#include "ops/norm/backends.h"
#include "ops/norm/columns.cuh"
#include "ops/norm/direct.cuh"
#include "ops/norm/row_sums.cuh"
#include "ops/norm/standardize.cuh"

// A thread keeps the same columns for all its rows, so the parameters and their gradients stay in
// its registers. It copies later rows into shared memory meanwhile, and reads back only what its
// own warp copied, so the copies need no barrier across the block.

namespace hotlayers::norms {

/// Takes a block through its rows. Both callbacks get (row, whether it exists, stage).
class RowLoop {
 public:
  __device__ RowLoop(const Task& task, const Config& config) : config_(config), rows_(task.rows) {}

  __device__ static int64_t first_row() { return blockIdx.y * blockDim.y + threadIdx.y; }
  __device__ static int step() { return gridDim.y * blockDim.y; }

  template <class Request>
  __device__ void fill(const Request& request) const {
#pragma unroll 1
    for (int stage = 0; stage < config_.stages; ++stage) {
      refill(blockIdx.y * blockDim.y + stage * step(), stage, request);
    }
  }

  template <class Request, class Work>
  __device__ void run(const Request& request, const Work& work) const {
    int stage = 0;
#pragma unroll 1
    for (int64_t first = blockIdx.y * blockDim.y; first < rows_; first += step()) {
      config_.stages > 2 ? gpu::wait_for_copies<2>() : gpu::wait_for_copies<1>();
      __syncwarp();
      work(first + threadIdx.y, first + threadIdx.y < rows_, at(stage));
      __syncwarp();  // The reads of the stage come before its next copies.
      refill(first + config_.stages * step(), stage, request);
      if (++stage == config_.stages) stage = 0;
    }
  }

  __device__ static std::byte* memory() {
    extern __shared__ __align__(16) std::byte shared[];
    return shared;
  }

 private:
  __device__ std::byte* at(int stage) const { return memory() + stage * config_.stage_bytes; }

  template <class Request>
  __device__ void refill(int64_t first, int stage, const Request& request) const {
    if (first < rows_) request(first + threadIdx.y, first + threadIdx.y < rows_, at(stage));
    __pipeline_commit();
  }

  const Config& config_;
  int64_t rows_;
};

template <int kVectorWidth, int kCount, class Exchange>
__global__ void __launch_bounds__(kMaxThreads)
    forward_resident(const __grid_constant__ Forward task, const __grid_constant__ Config config,
                     Scratch scratch) {
  const Columns<kVectorWidth, kCount> columns(task);
  const RowLoop loop(task, config);
  const auto request = [&](int64_t row, bool exists, std::byte* stage) {
    columns.request(task.input, row, exists, stage);
    if (task.residual) columns.request(task.residual, row, exists, stage);
  };
  if constexpr (Exchange::kDependentLaunch) gpu::await_earlier_kernels();
  loop.fill(request);
  const auto weight = columns.parameter(task.weight, 1);
  const auto bias = columns.parameter(task.bias, 0);
  RowSums sum(Exchange{scratch});

  loop.run(request, [&](int64_t row, bool exists, std::byte* stage) {
    auto x = standardize(task, columns, sum, row, exists,
                         [&](const Rows& rows) { return columns.read(rows, row, exists, stage); });
    if (!exists) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = x[i] * weight[i] + bias[i];
    columns.store(task.output, row, x);
  });
}

/// Adds up what the threads that had the same columns of different rows have found.
template <int kVectorWidth, int kCount>
__device__ void write_partials(const Columns<kVectorWidth, kCount>& columns,
                               const gpu::Vector<float, kCount>& values, int width, float* to) {
  if (blockDim.y == 1) return columns.store_floats(to, values);
  auto* shared = reinterpret_cast<float*>(RowLoop::memory());
  __syncthreads();
  columns.store_floats(shared + threadIdx.y * width, values);
  __syncthreads();
  for (int column = block_thread(); column < width; column += block_threads()) {
    float total = 0;
#pragma unroll 4
    for (int y = 0; y < blockDim.y; ++y) total += shared[y * width + column];
    to[column] = total;
  }
}

template <int kVectorWidth, int kCount, class Exchange>
__global__ void __launch_bounds__(kMaxThreads)
    backward_resident(const __grid_constant__ Backward task, const __grid_constant__ Config config,
                      Scratch scratch) {
  const Columns<kVectorWidth, kCount> columns(task);
  const RowLoop loop(task, config);
  const auto request = [&](int64_t row, bool exists, std::byte* stage) {
    columns.request(task.input, row, exists, stage);
    columns.request(task.output_grad, row, exists, stage);
    if (task.sum_grad) columns.request(task.sum_grad, row, exists, stage);
  };
  const auto statistic = [&](const void* values, int64_t row) {
    return values != nullptr && row < task.rows ? static_cast<const float*>(values)[row] : 0;
  };
  if constexpr (Exchange::kDependentLaunch) gpu::await_earlier_kernels();
  loop.fill(request);
  float next_mean = statistic(task.mean, loop.first_row());
  float next_scale = statistic(task.inverse_deviation, loop.first_row());
  const auto weight = columns.parameter(task.weight, 1);
  const float share = 1 / static_cast<float>(task.width);
  RowSums sum(Exchange{scratch});

  gpu::Vector<float, kCount> weight_grad{}, bias_grad{};
  loop.run(request, [&](int64_t row, bool exists, std::byte* stage) {
    const float mean = next_mean, scale = next_scale;
    next_mean = statistic(task.mean, row + loop.step());
    next_scale = statistic(task.inverse_deviation, row + loop.step());
    auto x = columns.read(task.input, row, exists, stage);
    auto gradient = columns.read(task.output_grad, row, exists, stage);

    float2 sums{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = (x[i] - mean) * scale;
      weight_grad[i] += gradient[i] * x[i];
      bias_grad[i] += gradient[i];
      gradient[i] *= weight[i];
      sums = sums + float2{gradient[i], gradient[i] * x[i]};
    }
    sums = sum(sums);
    const float level = task.centers() ? sums.x * share : 0, along = sums.y * share;

    if (!exists) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) gradient[i] = (gradient[i] - level - x[i] * along) * scale;
    if (task.sum_grad) {
      const auto sum_grad = columns.read(task.sum_grad, row, exists, stage);
#pragma unroll
      for (int i = 0; i < kCount; ++i) gradient[i] += sum_grad[i];
    }
    columns.store(task.input_grad, row, gradient);
    columns.store(task.residual_grad, row, gradient);
  });

  if (!task.trains()) return;
  const auto width = static_cast<int>(task.width);
  float* partials = static_cast<float*>(scratch.partials) + int64_t{blockIdx.y} * 2 * width;
  write_partials(columns, weight_grad, width, partials);
  write_partials(columns, bias_grad, width, partials + width);
}

/// `shape` may ask for clusters, or for a cooperative launch.
template <class Exchange, class Pass>
void launch_resident(const Context& context, const Pass& task, const Config& config,
                     const Scratch& scratch, gpu::LaunchShape shape) {
  shape.grid = dim3(config.blocks, config.teams);
  shape.block = dim3(config.row_threads, config.threads / config.row_threads);
  shape.shared_bytes = config.shared_bytes;
  shape.stream = context.stream;
  shape.dependent_launch = Exchange::kDependentLaunch;
  // The width comes as a type, since nvcc 12.6 misnames a lambda's own template parameter here.
  const auto launch = [&](auto width) {
    constexpr int kVectorWidth = decltype(width)::value;
    const auto run = [&](auto kernel) { gpu::launch(kernel, shape, task, config, scratch); };
    if constexpr (std::is_same_v<Pass, Forward>) {
      if constexpr (kVectorWidth > 1) {
        if (config.is_direct()) {
          return launch_direct<kVectorWidth, Exchange::kDependentLaunch>(task, config, shape);
        }
      } else if (config.columns == kMoreColumns) {
        return run(forward_resident<1, kMoreColumns, Exchange>);
      }
      run(forward_resident<kVectorWidth, kUsualColumns, Exchange>);
    } else {
      if constexpr (kVectorWidth > 1) {
        if (config.columns == kFewColumns) {
          return run(backward_resident<kVectorWidth, kFewColumns, Exchange>);
        }
      }
      run(backward_resident<kVectorWidth, kUsualColumns, Exchange>);
    }
  };
  if (config.vector_width == 1) return launch(std::integral_constant<int, 1>{});
  if (config.vector_width == 8) return launch(std::integral_constant<int, 8>{});
  launch(std::integral_constant<int, 4>{});
}

}  // namespace hotlayers::norms
