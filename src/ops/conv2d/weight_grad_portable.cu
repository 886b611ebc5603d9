// The weight gradient on any card, with sparse convolution's product.

#include "gpu/async_copy.cuh"
#include "gpu/prologue.cuh"
#include "gpu/weight_grad/mma_product.cuh"
#include "gpu/weight_grad/shape.cuh"
#include "ops/conv2d/launches.h"

namespace hotlayers::conv {
namespace {

template <class T>
__device__ void copy_unit(uint32_t to, const gpu::AlignedRows& from, int pixel, int channel) {
  const T* first = reinterpret_cast<const T*>(from.data) + int64_t{pixel} * from.stride;
  gpu::copy_or_zero_async(to, first + channel, pixel == Walk::kNone || channel >= from.columns);
}

struct Parameters {
  Walk walk;
  GradSplit split;
  gpu::AlignedRows input, output_grad;
  gpu::Prologue prologue;
  void* partials;
};

/// A block has one tile, of one tap. A stage holds the output's gradient, and then the input.
template <class Math, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    portable_weight_grad(const __grid_constant__ Parameters p) {
  using T = typename Math::Element;
  using Product = gpu::MmaProduct<Math, Shape>;
  constexpr int kRowUnits = Shape::kTile * sizeof(T) / 16;
  constexpr int kRowsAtOnce = Shape::kThreads / kRowUnits;
  constexpr int kAhead = Shape::kStages - 1;
  static_assert(Shape::kThreads % kRowUnits == 0 && Shape::kPairs % kRowsAtOnce == 0);
  extern __shared__ __align__(128) std::byte stages[];

  // Blocks that read the same pixels are neighbours, so they run together and share L2.
  const int tile = blockIdx.x % p.split.tiles();
  const int first_step = blockIdx.x / p.split.tiles() * p.split.block_steps;
  const int steps = min(static_cast<int>(p.split.block_steps), p.split.steps - first_step);
  const int unit = threadIdx.x % kRowUnits;
  const int column = tile % p.split.input_tiles * Shape::kTile + unit * 16 / sizeof(T);
  const int input = column % p.split.tap_inputs;
  const int output = tile / p.split.input_tiles * Shape::kTile + unit * 16 / sizeof(T);
  const Walk::Pair offset = p.walk.offset({}, column / p.split.tap_inputs);

  const auto for_own_rows = [&](int step, const auto& body) {
    std::byte* stage = stages + step % Shape::kStages * Shape::kStageBytes;
#pragma unroll
    for (int i = 0; i < Shape::kPairs; i += kRowsAtOnce) {
      const int row = i + threadIdx.x / kRowUnits;
      const int slot = (first_step + step) * Shape::kPairs + row;
      std::byte* place = stage + Product::place(row, unit);
      body(place, slot < p.walk.slots() ? slot : Walk::kNone, place + Shape::kStageBytes / 2,
           p.walk.source(p.walk.position(slot), offset));
    }
  };

  Product product;
  for (int step = -kAhead; step < steps; ++step) {
    if (step >= 0) {
      gpu::wait_for_copies<kAhead - 1>();
      if (p.prologue.scale != nullptr) {
        const gpu::UnitPrologue<T> transform(p.prologue, input);
        for_own_rows(step, [&](std::byte*, int, std::byte* place, int source) {
          uint4& values = *reinterpret_cast<uint4*>(place);
          if (source != Walk::kNone) values = transform(values);
        });
      }
      __syncthreads();  // This step has landed, and every warp is done with the stage to be filled.
    }
    if (step + kAhead < steps) {
      for_own_rows(step + kAhead, [&](std::byte* first, int slot, std::byte* second, int source) {
        copy_unit<T>(gpu::shared_address(first), p.output_grad, slot, output);
        copy_unit<T>(gpu::shared_address(second), p.input, source, input);
      });
    }
    __pipeline_commit();
    if (step >= 0) product.multiply(stages + step % Shape::kStages * Shape::kStageBytes);
  }
  const int64_t at = p.split.partial_offset(p.split.block_at(tile, first_step), tile);
  product.store(static_cast<gpu::Accumulator<T>*>(p.partials) + at, stages);
}

}  // namespace

void launch_portable(const Context& context, const WeightGradPlan& plan,
                     const WeightGradBuffers& buffers) {
  const Parameters parameters{
      Walk(plan.problem),       plan.split,      buffers.input, buffers.output_grad,
      buffers.input.prologue(), buffers.partials};
  const auto& config = std::get<gpu::WeightGradConfig>(plan.config);
  gpu::dispatch_math(plan.problem.dtype, context.allow_tf32, [&]<class Math>(Math) {
    using T = typename Math::Element;
    gpu::dispatch_config<gpu::kWeightGradConfigs>(config, [&]<size_t kIndex>() {
      using Shape = gpu::WeightGradShape<T, kIndex>;
      if constexpr (serves_dense(Shape::kConfig) && sizeof(T) <= Shape::kConfig.max_element_bytes) {
        gpu::launch(portable_weight_grad<Math, Shape>,
                    {dim3(plan.split.blocks()), Shape::kThreads, config.shared_bytes(sizeof(T)),
                     context.stream},
                    parameters);
      }
    });
  });
}

}  // namespace hotlayers::conv
