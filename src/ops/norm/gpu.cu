#include <algorithm>
#include <bit>

#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/norm/backend.h"

namespace hotlayers::norms {
namespace {

constexpr int kThreads = 512;

/// The second stage of the parameters' gradients, in a fixed order. Along y, threads share out the
/// teams, and blocks are for the weight and the bias.
template <class Real>
__global__ void add_partials(const __grid_constant__ Backward problem, const Real* partials,
                             int teams) {
  __shared__ Real sums[kThreads];
  const Rows& gradient = blockIdx.y == 0 ? problem.weight_grad : problem.bias_grad;
  if (!gradient) return;
  const int64_t column = gpu::thread_index();
  const bool exists = column < problem.width;

  Real sum = 0;
#pragma unroll 8
  for (int team = threadIdx.y; exists && team < teams; team += blockDim.y) {
    sum += partials[(2 * team + blockIdx.y) * problem.width + column];
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
  for (int at = threadIdx.x + blockDim.x; at < kThreads; at += blockDim.x) sum += sums[at];
  gpu::store_as(gradient.dtype, gradient.data, gradient.offset(0, column), sum);
}

template <class Pass>
Scratch run_rows(const Context& context, const Pass& problem, const Config& config) {
  Arena arena(context.workspace);
  const Scratch scratch(arena, problem, config);
  if (problem.rows == 0) return scratch;
  if (config.kernel == Config::Kernel::kGeneral) {
    run_general(context, problem, config, scratch);
  } else if (config.clustered) {
    run_in_clusters(context, problem, config, scratch);
  } else {
    run_resident(context, problem, config, scratch);
  }
  return scratch;
}

}  // namespace

void run_on_gpu(const Context& context, const Forward& problem, const Config& config) {
  run_rows(context, problem, config);
}

void run_on_gpu(const Context& context, const Backward& problem, const Config& config) {
  const Scratch scratch = run_rows(context, problem, config);
  if (!problem.trains() || problem.width == 0) return;
  // About eight loads a thread, which are in flight together.
  const unsigned sharers = std::min(std::bit_ceil<unsigned>(ceil_div(config.teams, 8)), 64U);
  const dim3 block(kThreads / sharers, sharers), grid(ceil_div(problem.width, block.x), 2);
  gpu::dispatch_accumulator(problem.input.dtype, [&]<class Real>(Real) {
    gpu::launch(add_partials<Real>, {grid, block, 0, context.stream}, problem,
                static_cast<const Real*>(scratch.partials), config.teams);
  });
}

}  // namespace hotlayers::norms
