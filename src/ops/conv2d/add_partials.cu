#include <bit>

#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/conv2d/launches.h"
#include "ops/conv2d/store_gradient.cuh"

namespace hotlayers::conv {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorWidth = WeightLayout::kVectorWidth;

struct Parameters {
  GradSplit split;
  const void* partials;
  WeightLayout layout;
  int inputs;
  Divisor taps, tile_inputs, tap_inputs, input_tiles;
  void* result;
};

/// threadIdx.x picks a vector of inputs in the tile blockIdx.x. threadIdx.y splits the tile's
/// blocks.
template <class Sum, class Result>
__global__ void __launch_bounds__(kThreads) add_tiles(const __grid_constant__ Parameters p) {
  using Vector = gpu::Vector<Sum, kVectorWidth>;
  __shared__ Vector totals[kThreads];
  const int tile = blockIdx.x;
  const int element = (blockIdx.y * blockDim.x + threadIdx.x) * kVectorWidth;
  const int tile_size = p.split.tile_inputs * p.split.tile_outputs;
  const int first_block = p.split.block_at(tile, 0);
  const Sum* partials =
      static_cast<const Sum*>(p.partials) + p.split.partial_offset(first_block, tile) + element;
  const auto [tile_row, tile_column] = p.input_tiles.divide(tile);
  const auto [row, column] = p.tile_inputs.divide(element);
  const int output = tile_row * p.split.tile_outputs + row;
  const auto [run, in_run] = p.tap_inputs.divide(tile_column * p.split.tile_inputs + column);
  const auto [round, tap] = p.taps.divide(run);
  const int input = round * p.split.tap_inputs + in_run;
  const bool exists = input < p.inputs;
  const int blocks = exists ? p.split.block_at(tile, p.split.steps - 1) - first_block + 1 : 0;

  Vector total{};
  const auto add = [&](const Vector& vector) {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) total[i] += vector[i];
  };
  gpu::await_earlier_kernels();
  constexpr int kBatch = 4;
  for (int first = threadIdx.y; first < blocks; first += kBatch * blockDim.y) {
    Vector vectors[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int block = first + i * blockDim.y;
      if (block < blocks) vectors[i] = Vector::load(partials + int64_t{block} * tile_size);
    }
#pragma unroll
    for (const Vector& vector : vectors) add(vector);
  }
  if (threadIdx.y != 0) totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || !exists) return;
  for (int other = 1; other < blockDim.y; ++other) add(totals[other * blockDim.x + threadIdx.x]);
  store_gradient(p.layout, static_cast<Result*>(p.result), output, tap, input, total);
}

}  // namespace

void add_partials(const Context& context, const TensorView& weight_grad, const Problem& problem,
                  const GradSplit& split, const void* partials) {
  const Parameters parameters{split,
                              partials,
                              WeightLayout(weight_grad, problem),
                              folded(problem).inputs,
                              Divisor(folded(problem).taps()),
                              Divisor(split.tile_inputs),
                              Divisor(split.tap_inputs),
                              Divisor(split.input_tiles),
                              weight_grad.data};
  // A thread adds about eight partial sums.
  const int depth = std::min(std::bit_ceil<unsigned>(split.blocks() / split.tiles() / 8), 16U);
  const int width = kThreads / depth;
  const dim3 grid(split.tiles(), split.tile_inputs * split.tile_outputs / kVectorWidth / width);
  const gpu::LaunchShape shape{grid, dim3(width, depth), 0, context.stream};
  gpu::dispatch_accumulator(problem.dtype, [&]<class Sum>(Sum) {
    gpu::dispatch_float(weight_grad.dtype, [&]<class Result>(Result) {
      gpu::launch(add_tiles<Sum, Result>,
                  shape.with_dependent_launch(gpu::supports_dependent_launch(context)), parameters);
    });
  });
}

}  // namespace hotlayers::conv
