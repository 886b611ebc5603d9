#pragma once

#include <bit>

#include "gpu/aligned_rows.h"
#include "gpu/async_copy.cuh"
#include "gpu/runtime.cuh"
#include "gpu/weight_grad/shape.cuh"
#include "ops/sparse_conv/pair_queue.cuh"
#include "ops/sparse_conv/weight_grad_tuning.h"

namespace hotlayers::sparse {

struct WeightGradLaunch {
  WeightGradPlan plan;
  DType dtype;
  GatherTable table;
  gpu::AlignedRows inputs, outputs;
  int input_tiles, output_tiles;
  /// Accumulators [output tile][input tile][block][output][input].
  void* partials;
};

/// The same 16 bytes of any row of a matrix, which are zeros if they lie past its end.
template <class T>
class GatheredUnit {
 public:
  __device__ GatheredUnit(const gpu::AlignedRows& rows, int byte)
      : first_(gpu::held_in_register(reinterpret_cast<uint64_t>(rows.data + byte))),
        pitch_(rows.stride * sizeof(T)),
        exists_(byte < rows.columns * int{sizeof(T)}) {}

  __device__ void copy(uint32_t to, uint32_t row, bool is_wanted) const {
    gpu::copy_or_zero_async(to, reinterpret_cast<const void*>(first_ + uint64_t{row} * pitch_),
                            !(is_wanted && exists_));
  }

 private:
  uint64_t first_;
  uint32_t pitch_;
  bool exists_;
};

/// gradient[tap][output][input] = sum over the tap's pairs of output_grad[output] x
/// features[input].
///
/// Both rows of each pair are gathered into a ring of stages, the output's gradient first.
/// `Product` decides how they lie there, and multiplies them.
template <class Product, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    weight_grad_kernel(const __grid_constant__ WeightGradLaunch launch) {
  using T = typename Product::Element;
  using Queue = PairQueue<Shape::kThreads>;
  constexpr int kRowUnits = Shape::kTile * sizeof(T) / 16;
  constexpr int kAhead = Shape::kStages - 1 - Product::kStepsInFlight;
  static_assert(sizeof(typename Queue::Storage) <= kQueueBytes);
  constexpr int kRowsAtOnce = std::bit_floor<unsigned>(Shape::kThreads / kRowUnits);
  // So that a thread's rows are all swizzled alike.
  static_assert(Shape::kPairs % kRowsAtOnce == 0 && (sizeof(T) > 2 || kRowsAtOnce % 8 == 0));
  __shared__ typename Queue::Storage storage;
  extern __shared__ __align__(128) std::byte pair_stages[];
  std::byte* stages =
      gpu::held_in_register(pair_stages + -gpu::shared_address(pair_stages) % Product::kAlignment);

  const int block = blockIdx.x % launch.plan.blocks;
  const int tile = blockIdx.x / launch.plan.blocks;
  const int input_byte = tile % launch.input_tiles * kRowUnits * 16;
  const int output_byte = tile / launch.input_tiles * kRowUnits * 16;
  const TapBlocks blocks = find_tap_blocks(launch.table, launch.plan.blocks, [&](TapBlocks each) {
    return block < each.first + each.count;
  });
  Queue queue(launch.table, blocks, block, *gpu::held_in_register(&storage));

  // A thread copies one unit of every few rows.
  const int row = gpu::held_in_register<int>(threadIdx.x / kRowUnits);
  const int unit = threadIdx.x % kRowUnits;
  const uint32_t own_place =
      gpu::held_in_register(gpu::shared_address(stages) + Product::place(row, unit));
  const GatheredUnit<T> outputs(launch.outputs, output_byte + 16 * unit);
  const GatheredUnit<T> inputs(launch.inputs, input_byte + 16 * unit);
  const auto load_step = [&](int stage_at) {
    const int count = queue.take(Shape::kPairs);
    if (count > 0 && (kRowsAtOnce * kRowUnits == Shape::kThreads || row < kRowsAtOnce)) {
      // All pairs are read first, since a read of shared memory would wait for the copy before it.
      typename Queue::Pair pairs[Shape::kPairs / kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < Shape::kPairs; i += kRowsAtOnce) {
        pairs[i / kRowsAtOnce] = queue.taken()[row + i];
      }
#pragma unroll
      for (int i = 0; i < Shape::kPairs; i += kRowsAtOnce) {
        const uint32_t to = own_place + stage_at + Product::place(i, 0);
        outputs.copy(to, pairs[i / kRowsAtOnce].output, row + i < count);
        inputs.copy(to + Shape::kStageBytes / 2, pairs[i / kRowsAtOnce].input, row + i < count);
      }
    }
    __pipeline_commit();
    return count > 0 ? 1 : 0;
  };
  const auto next = [](int stage_at) {
    return stage_at == (Shape::kStages - 1) * Shape::kStageBytes ? 0
                                                                 : stage_at + Shape::kStageBytes;
  };

  // The first turns only load. One call of load_step keeps one copy of the queue's code.
  Product product;
  for (int turn = -kAhead, loaded = 0, read_at = 0, fill_at = 0; turn < loaded; ++turn) {
    if (turn >= 0) {
      __pipeline_wait_prior(kAhead - 1);
      __syncthreads();  // This step has landed, and every warp is done with the stage to be filled.
      product.multiply(stages + read_at);
      read_at = next(read_at);
    }
    loaded += load_step(fill_at);
    fill_at = next(fill_at);
  }
  __pipeline_wait_prior(0);
  using Sum = gpu::Accumulator<T>;
  product.store(
      static_cast<Sum*>(launch.partials) + int64_t{blockIdx.x} * Shape::kTile * Shape::kTile,
      stages);
}

/// Launches the plan's config, among those of one path, with `Product<Math, Shape>`.
template <template <class, class> class Product, class Math, bool kHopper>
void launch_weight_grad(const WeightGradLaunch& launch, cudaStream_t stream) {
  using T = typename Math::Element;
  const WeightGradConfig& config = launch.plan.config;
  gpu::dispatch_config<kWeightGradConfigs>(config, [&]<size_t kIndex>() {
    using Shape = gpu::WeightGradShape<T, kIndex>;
    if constexpr (Shape::kConfig.hopper == kHopper && Shape::kConfig.tap_warps == 0 &&
                  sizeof(T) <= Shape::kConfig.max_element_bytes) {
      const dim3 grid(launch.input_tiles * launch.output_tiles * launch.plan.blocks);
      gpu::launch(weight_grad_kernel<Product<Math, Shape>, Shape>,
                  {grid, Shape::kThreads, config.shared_bytes(sizeof(T)), stream}, launch);
    } else {
      throw std::logic_error(concat("hotlayers: no kernel was compiled for ", config));
    }
  });
}

void launch_weight_grad_narrow(const Context& context, const WeightGradLaunch& launch);
void launch_weight_grad_portable(const Context& context, const WeightGradLaunch& launch);
HOTLAYERS_HOPPER_ONLY void launch_weight_grad_hopper(const Context& context,
                                                     const WeightGradLaunch& launch);

}  // namespace hotlayers::sparse
