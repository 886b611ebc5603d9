// The weight gradient of a 3x3 layer on sm_90a, where each row of taps shares a panel of the input.

#include <cooperative_groups.h>

#include "ops/conv2d/pipeline.cuh"
#include "ops/conv2d/store_gradient.cuh"

namespace hotlayers::conv {
namespace {

constexpr int kBlockThreads = (kRowTaps + 1) * kWarpgroupThreads;
constexpr int kPixels = HaloGradConfig::kStepPixels;
constexpr int kStages = HaloGradConfig::kStages;

struct Parameters {
  Source input;
  /// It walks the same slots, and brings zeros for the gaps.
  gpu::WindowMap output_grad;
  GradSplit split;
  /// It is null if a cluster has the whole of a tile, and writes the gradient.
  float* partials;
  WeightLayout layout;
  void* gradient;
  DType gradient_type;
};

/// Each of three consumer warpgroups sums one row of taps, for 64 inputs and 64 outputs.
///
/// Pixels are the depth of the product, so a tap's operand is the shared panel from a later row on.
/// wgmma takes the three as one operand of 192 columns, whose panels overlap.
template <class T>
class WeightGradient {
  struct Stage {
    std::byte inputs[kRowTaps][(kPixels + kHaloPixels) * kPanelRowBytes];
    std::byte output_grad[kPixels * kPanelRowBytes];
  };
  static_assert(sizeof(Stage) == HaloGradConfig::kStageBytes);

  static constexpr int kColumns = kRowTaps * kRowTaps * kPanelColumns;
  static constexpr int kConsumerThreads = kRowTaps * kWarpgroupThreads;
  /// The padding keeps the rows of one store in different banks.
  static constexpr int kPitch = kColumns + 8;

  struct Shared {
    union {
      Stage stages[kStages];
      float sums[kPanelColumns][kPitch];
    };
    Ring ring;
  };

 public:
  __device__ explicit WeightGradient(const Parameters& parameters)
      : p_(parameters), shared_(*reinterpret_cast<Shared*>(aligned_shared_memory())) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages)
      shared_.ring.init(threadIdx.x, kPrologueWarps, kRowTaps * gpu::kWarpgroupWarps);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
    gpu::await_earlier_kernels();

    const int warpgroup = gpu::warp_index() / gpu::kWarpgroupWarps;
    if (warpgroup < kRowTaps) return consume(warpgroup);
    if (threadIdx.x % kWarpgroupThreads == 0) produce();
    if (gpu::warp_index() % gpu::kWarpgroupWarps > 0 && has_prologue()) transform();
  }

 private:
  __device__ bool has_prologue() const { return p_.input.prologue.scale != nullptr; }
  __device__ int first_input(int tile) const { return tile % p_.split.input_tiles * kPanelColumns; }
  __device__ TapTable::Tap first_tap(int row) const { return p_.input.table.taps[row * kRowTaps]; }

  __device__ void produce() {
    Turn turn;
    p_.split.for_each_part(blockIdx.x, [&](int tile, int first_step, int end_step) {
      const int input = first_input(tile);
      const int output = tile / p_.split.input_tiles * kPanelColumns;
      for (int step = first_step; step < end_step; ++step, turn.advance(kStages)) {
        const Walk::Position at = p_.input.walk.position(step * kPixels);
        const Walk::Position window = p_.input.window(step * kPixels);
        Stage& stage = shared_.stages[turn.stage];
        gpu::Barrier& loaded = shared_.ring.loaded[turn.stage];
        shared_.ring.drained[turn.stage].wait(turn.round - 1);
        loaded.arrive_after_bytes(sizeof(Stage));
        p_.output_grad.load(stage.output_grad, loaded, at.image, at.y, at.x, output, 0, 0);
#pragma unroll
        for (int row = 0; row < kRowTaps; ++row)
          p_.input.load(stage.inputs[row], loaded, window, first_tap(row), input);
      }
    });
  }

  __device__ void transform() {
    Turn turn;
    p_.split.for_each_part(blockIdx.x, [&](int tile, int first_step, int end_step) {
      const auto prologue = p_.input.own_prologue<T>(first_input(tile));
      for (int step = first_step; step < end_step; ++step, turn.advance(kStages)) {
        shared_.ring.loaded[turn.stage].wait(turn.round);
#pragma unroll 1
        for (int row = 0; row < kRowTaps; ++row) {
          p_.input.transform<T, kPixels + kHaloPixels>(shared_.stages[turn.stage].inputs[row],
                                                       step * kPixels, first_tap(row), prologue);
        }
        publish(shared_.ring.transformed[turn.stage]);
      }
    });
  }

  __device__ __forceinline__ void consume(int row) {
    const Stage& first = shared_.stages[0];
    const uint64_t outputs = gpu::swizzled_tile_descriptor(gpu::shared_address(first.output_grad));
    const uint64_t inputs = gpu::swizzled_tile_descriptor(
        gpu::shared_address(first.inputs[row]), p_.input.walk.x.tap_spacing * kPanelRowBytes);
    gpu::Barrier* ready = has_prologue() ? shared_.ring.transformed : shared_.ring.loaded;
    Turn turn;
    p_.split.for_each_part(blockIdx.x, [&](int tile, int first_step, int end_step) {
      float sums[kRowTaps * kPanelColumns / 8][4] = {};
      gpu::pin_registers(sums);
      for (int step = first_step; step < end_step; ++step, turn.advance(kStages)) {
        ready[turn.stage].wait(turn.round);
        cute::warpgroup_arrive();
#pragma unroll
        for (int pixel = 0; pixel < kPixels; pixel += 16) {
          const uint32_t at = turn.stage * sizeof(Stage) + pixel * kPanelRowBytes;
          gpu::wgmma<T, gpu::Major::MN>(sums, gpu::advance_descriptor(outputs, at),
                                        gpu::advance_descriptor(inputs, at));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        arrive_as_warp(shared_.ring.drained[turn.stage]);
      }
      gpu::pin_registers(sums);
      if (p_.partials != nullptr)
        return store<kColumns>(sums, p_.partials + p_.split.partial_offset(blockIdx.x, tile), row);
      // The other consumers may still be reading the stages.
      gpu::sync_threads<kConsumerThreads>();
      store<kPitch>(sums, shared_.sums[0], row);
      finish(tile);
    });
  }

  /// A lane holds two neighbouring columns of each 8, for two outputs that are eight apart.
  template <int kRow, int kTiles>
  __device__ static void store(const float (&sums)[kTiles][4], float* to, int tap_row) {
    const int lane = gpu::lane_index();
    to += tap_row * kTiles * 8;
    to += (gpu::warp_index() % gpu::kWarpgroupWarps * 16 + lane / 4) * kRow + lane % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile, to += 8) {
      *reinterpret_cast<float2*>(to) = {sums[tile][0], sums[tile][1]};
      *reinterpret_cast<float2*>(to + 8 * kRow) = {sums[tile][2], sums[tile][3]};
    }
  }

  /// The blocks of a cluster share out the tile's outputs, and read each other's sums.
  __device__ void finish(int tile) const {
    constexpr int kWidth = WeightLayout::kVectorWidth;
    constexpr int kStride = kConsumerThreads * kWidth, kSize = kPanelColumns * kColumns;
    static_assert(kSize % (2 * kStride) == 0);
    using Sums = gpu::Vector<float, kWidth>;
    const auto cluster = cooperative_groups::this_cluster();
    const int blocks = cluster.num_blocks(), rank = cluster.block_rank();
    const int first = rank * kSize / 2 + threadIdx.x * kWidth;
    const auto sums_at = [&](int at) { return &shared_.sums[at / kColumns][at % kColumns]; };
    gpu::sync_threads<kConsumerThreads>();
    if (blocks > 1) {
      cluster.sync();
      Sums others[kSize / 2 / kStride];
#pragma unroll
      for (int i = 0; i < std::size(others); ++i)
        others[i] = Sums::load(cluster.map_shared_rank(sums_at(first + i * kStride), rank ^ 1));
#pragma unroll
      for (int i = 0; i < std::size(others); ++i) {
        Sums total = Sums::load(sums_at(first + i * kStride));
#pragma unroll
        for (int j = 0; j < kWidth; ++j) total[j] += others[i][j];
        total.store(sums_at(first + i * kStride));
      }
    }
    // A block's memory must outlast the other's reads.
    auto token = cluster.barrier_arrive();
    const int output = tile / p_.split.input_tiles * kPanelColumns, input = first_input(tile);
    gpu::dispatch_float(p_.gradient_type, [&]<class Result>(Result) {
#pragma unroll 1
      for (int at = first; at < (rank + 1) * kSize / blocks; at += kStride) {
        store_gradient(p_.layout, static_cast<Result*>(p_.gradient), output + at / kColumns,
                       at % kColumns / kPanelColumns, input + at % kPanelColumns,
                       Sums::load(sums_at(at)));
      }
    });
    cluster.barrier_wait(std::move(token));
  }

  const Parameters& p_;
  Shared& shared_;
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    halo_weight_grad(const __grid_constant__ Parameters parameters) {
  WeightGradient<T>(parameters).run();
}

}  // namespace

void launch_halo(const Context& context, const WeightGradTask& task, const WeightGradPlan& plan,
                 const WeightGradBuffers& buffers) {
  const Walk walk(plan.problem, true);
  const Parameters parameters{
      {buffers.input, walk, plan.table, kPixels + kHaloPixels},
      {buffers.output_grad.view(),
       {0, 1, walk.y.positions.value()},
       {0, 1, walk.x.positions.value()},
       kPixels},
      plan.split,
      plan.leaves_partial_sums() ? static_cast<float*>(buffers.partials) : nullptr,
      WeightLayout(task.weight_grad, task.problem),
      task.weight_grad.data,
      task.weight_grad.dtype};
  const gpu::LaunchShape shape{dim3(plan.split.blocks()), kBlockThreads,
                               HaloGradConfig::kSharedBytes, context.stream,
                               std::get<HaloGradConfig>(plan.config).cluster};
  dispatch_half(plan.problem.dtype, [&]<class T>(T) {
    gpu::launch(halo_weight_grad<T>, shape.with_dependent_launch(), parameters);
  });
}

}  // namespace hotlayers::conv
