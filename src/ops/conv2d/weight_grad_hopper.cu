// The weight gradient on sm_90a.

#include "gpu/registers.cuh"
#include "gpu/weight_grad/panel_product.cuh"
#include "ops/conv2d/pipeline.cuh"

namespace hotlayers::conv {
namespace {

constexpr int kBlockThreads = (HopperGradConfig::kMaxConsumers + 1) * kWarpgroupThreads;

struct Parameters {
  Source input;
  gpu::MatrixMap output_grad;
  GradSplit split;
  float* partials;
  int consumers, stages, stage_bytes;
  /// The panels of one tap.
  Divisor tap_panels;
};

/// A stage has the panels of the output's gradient, and then each consumer's panels of the input.
template <class T, size_t kConfigIndex>
class WeightGradient {
  static constexpr HopperGradConfig kConfig = kHopperGradConfigs[kConfigIndex];
  static constexpr int kPanels = kConfig.panels;
  static constexpr int kOutputs = kConfig.outputs;
  static constexpr int kPixels = kConfig.step_pixels;
  static constexpr int kOutputPanels = kOutputs / kPanelColumns;
  static constexpr int kPanelBytes = kPixels * kPanelRowBytes;

 public:
  __device__ explicit WeightGradient(const Parameters& parameters)
      : p_(parameters),
        stages_(aligned_shared_memory()),
        ring_(*reinterpret_cast<Ring*>(stages_ + p_.stages * p_.stage_bytes)) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kMaxStages)
      ring_.init(threadIdx.x, kPrologueWarps, p_.consumers * gpu::kWarpgroupWarps);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
    gpu::await_earlier_kernels();

    const int warpgroup = gpu::warp_index() / gpu::kWarpgroupWarps;
    const int warp = gpu::warp_index() % gpu::kWarpgroupWarps;
    if (warpgroup < HopperGradConfig::kMaxConsumers) {
      gpu::set_registers<224, kBlockThreads>();
      if (warpgroup < p_.consumers) consume(warpgroup);
    } else {
      gpu::set_registers<56, kBlockThreads>();
      if (warp == 0) produce();
      if (warp > 0 && has_prologue()) transform();
    }
  }

 private:
  __device__ bool has_prologue() const { return p_.input.prologue.scale != nullptr; }

  __device__ std::byte* panel(const Turn& turn, int index) const {
    return stages_ + turn.stage * p_.stage_bytes + index * kPanelBytes;
  }

  /// The input panels of a tile. The last tile may have fewer, and nobody reads the sums of those.
  struct Inputs {
    int first, count;
  };

  __device__ Inputs inputs_of(int tile) const {
    const int most = p_.consumers * kPanels;
    const int first = tile % p_.split.input_tiles * most;
    return {first, min(most, p_.input.walk.taps() * p_.tap_panels.value() - first)};
  }

  /// Each lane loads one panel.
  __device__ void produce() {
    const int lane = gpu::lane_index();
    Turn turn;
    p_.split.for_each_part(blockIdx.x, [&](int tile, int first_step, int end_step) {
      const Inputs inputs = inputs_of(tile);
      const int output = tile / p_.split.input_tiles * kOutputs + lane * kPanelColumns;
      const int own = min(max(lane - kOutputPanels, 0), inputs.count - 1);
      const auto [tap_index, tap_panel] = p_.tap_panels.divide(inputs.first + own);
      const TapTable::Tap tap = p_.input.table.taps[tap_index];
      for (int step = first_step; step < end_step; ++step, turn.advance(p_.stages)) {
        const Walk::Position window = p_.input.window(step * kPixels);
        gpu::Barrier& loaded = ring_.loaded[turn.stage];
        ring_.drained[turn.stage].wait(turn.round - 1);
        if (lane == 0) loaded.arrive_after_bytes((kOutputPanels + inputs.count) * kPanelBytes);
        if (lane < kOutputPanels) {
          p_.output_grad.load(panel(turn, lane), loaded, step * kPixels, 0, output);
        } else if (lane < kOutputPanels + inputs.count) {
          p_.input.load(panel(turn, lane), loaded, window, tap, tap_panel * kPanelColumns);
        }
        __syncwarp();
      }
    });
  }

  __device__ void transform() {
    Turn turn;
    p_.split.for_each_part(blockIdx.x, [&](int tile, int first_step, int end_step) {
      const Inputs inputs = inputs_of(tile);
      for (int step = first_step; step < end_step; ++step, turn.advance(p_.stages)) {
#pragma unroll 1
        for (int i = 0; i < inputs.count; ++i) {
          const auto [tap, tap_panel] = p_.tap_panels.divide(inputs.first + i);
          const auto prologue = p_.input.own_prologue<T>(tap_panel * kPanelColumns);
          if (i == 0) ring_.loaded[turn.stage].wait(turn.round);
          p_.input.transform<T, kPixels>(panel(turn, kOutputPanels + i), step * kPixels,
                                         p_.input.table.taps[tap], prologue);
        }
        publish(ring_.transformed[turn.stage]);
      }
    });
  }

  __device__ __forceinline__ void consume(int consumer) {
    gpu::Barrier* ready = has_prologue() ? ring_.transformed : ring_.loaded;
    Turn turn;
    p_.split.for_each_part(blockIdx.x, [&](int tile, int first_step, int end_step) {
      float sums[kPanels][kOutputs / 8][4] = {};
      for (int step = first_step; step < end_step; ++step, turn.advance(p_.stages)) {
        const uint32_t stage = gpu::shared_address(panel(turn, 0));
        ready[turn.stage].wait(turn.round);
        gpu::add_pairs<T, kPixels>(sums, stage + (kOutputPanels + consumer * kPanels) * kPanelBytes,
                                   stage);
        arrive_as_warp(ring_.drained[turn.stage]);
      }
      float* partials = p_.partials + p_.split.partial_offset(blockIdx.x, tile);
      gpu::store_partial_sums(sums, partials + consumer * kPanels * kPanelColumns,
                              p_.split.tile_inputs);
    });
  }

  const Parameters& p_;
  std::byte* stages_;
  Ring& ring_;
};

template <class T, size_t kConfigIndex>
__global__ void __launch_bounds__(kBlockThreads, 1)
    hopper_weight_grad(const __grid_constant__ Parameters parameters) {
  WeightGradient<T, kConfigIndex>(parameters).run();
}

}  // namespace

void launch_hopper(const Context& context, const WeightGradPlan& plan,
                   const WeightGradBuffers& buffers) {
  const Problem& problem = plan.problem;
  const auto& config = std::get<HopperGradConfig>(plan.config);
  const Parameters parameters{{buffers.input, Walk(problem), plan.table, config.step_pixels},
                              {buffers.output_grad.as_matrix(), config.step_pixels},
                              plan.split,
                              static_cast<float*>(buffers.partials),
                              plan.consumers,
                              plan.stages,
                              config.stage_bytes(plan.consumers),
                              Divisor(plan.split.tap_inputs / kPanelColumns)};
  const gpu::LaunchShape shape{dim3(plan.split.blocks()), kBlockThreads,
                               plan.stages * parameters.stage_bytes + kHopperSpareBytes,
                               context.stream};
  dispatch_half(problem.dtype, [&]<class T>(T) {
    gpu::dispatch_config<kHopperGradConfigs>(config, [&]<size_t kIndex>() {
      gpu::launch(hopper_weight_grad<T, kIndex>, shape.with_dependent_launch(), parameters);
    });
  });
}

}  // namespace hotlayers::conv
