#pragma once

#include <algorithm>
#include <bit>

#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/norm/backend.h"

namespace hotlayers::norms {

/// The partial sums that a thread reads at once.
inline constexpr int kLoads = 16;

/// The second stage of the parameters' gradients, in a fixed order. Along y, threads share out the
/// teams, and blocks are for the weight and the bias.
template <class Real, bool kStartsEarly>
__global__ void add_partials(const __grid_constant__ Backward problem, const Real* partials,
                             int teams) {
  __shared__ Real sums[kMaxThreads];
  const Rows& gradient = blockIdx.y == 0 ? problem.weight_grad : problem.bias_grad;
  const int64_t column = gpu::thread_index();
  const bool exists = gradient && column < problem.width;
  if constexpr (kStartsEarly) gpu::await_earlier_kernels();

  Real sum = 0;
  for (int first = threadIdx.y; exists && first < teams; first += kLoads * blockDim.y) {
    Real values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int team = first + i * blockDim.y;
      values[i] = team < teams ? partials[(2 * team + blockIdx.y) * problem.width + column] : 0;
    }
#pragma unroll
    for (const Real value : values) sum += value;
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
#pragma unroll 8
  for (int at = threadIdx.x + blockDim.x; at < kMaxThreads; at += blockDim.x) sum += sums[at];
  gpu::store_as(gradient.dtype, gradient.data, gradient.offset(0, column), sum);
}

template <class Real, bool kStartsEarly>
void launch_add_partials(const Context& context, const Backward& problem, const Config& config,
                         const Scratch& scratch) {
  const unsigned sharers = std::min(std::bit_ceil<unsigned>(ceil_div(config.teams, kLoads)), 64U);
  const dim3 block(kMaxThreads / sharers, sharers), grid(ceil_div(problem.width, block.x), 2);
  gpu::launch(
      add_partials<Real, kStartsEarly>,
      {.grid = grid, .block = block, .stream = context.stream, .starts_early = kStartsEarly},
      problem, static_cast<const Real*>(scratch.partials), config.teams);
}

}  // namespace hotlayers::norms
