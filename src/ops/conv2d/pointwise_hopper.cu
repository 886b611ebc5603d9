// The whole backward pass of a narrow 1x1 convolution and its batch norm, on sm_90a.
//
// Such a layer is bound by memory. Three kernels would move the output's size five times and this
// one moves it twice, because the convolution's output gradient never leaves the chip.

#include "core/batch_norm_formulas.h"
#include "gpu/registers.cuh"
#include "gpu/weight_grad/panel_product.cuh"
#include "ops/conv2d/pipeline.cuh"

namespace hotlayers::conv {
namespace {

struct Parameters {
  gpu::MatrixMap input, weight, output, output_grad, input_grad;
  gpu::Prologue prologue;
  /// Null without a norm. The sums may be null with one.
  const float *coefficients, *grad_sums;
  batch_norm::Rows rows;
  bool relu, accumulate;
  int pixels, outputs, input_tiles;
  float* partials;
};

/// A block owns a tile of the inputs. Its weights stay in shared memory, and their gradient in
/// registers. One warpgroup applies the norm's backward step and the prologue to each stage, one
/// finds the input's gradient, and one or two find the weight's.
template <class T, size_t kConfigIndex>
class PointwiseBackward {
  static constexpr PointwiseConfig kConfig = kPointwiseConfigs[kConfigIndex];
  static constexpr int kInputPanels = kConfig.inputs / kPanelColumns;
  static constexpr int kOutputPanels = kConfig.outputs / kPanelColumns;
  static constexpr int kPixels = kConfig.step_pixels;
  static constexpr int kStages = kConfig.stages;

  static constexpr int kWeightWarpgroups = kConfig.warpgroups() - 2;
  /// In a block of four warpgroups, the assembler refuses a wgmma of 256 columns.
  static constexpr int kParts = kWeightWarpgroups;
  static constexpr int kPartOutputs = kConfig.outputs / kWeightWarpgroups / kParts;

  using Panel = uint4[kPixels][8];

  struct Stage {
    Panel input[kInputPanels], output_grad[kOutputPanels], output[kOutputPanels];
  };

  struct Shared {
    Stage stages[kStages];
    std::byte weight[kInputPanels][kConfig.outputs * kPanelRowBytes];
    Panel input_grad[kInputPanels];
    Ring ring;
    gpu::Barrier weight_loaded;
  };
  static_assert(sizeof(Shared) + 1024 <= kConfig.shared_bytes());

 public:
  __device__ explicit PointwiseBackward(const Parameters& parameters)
      : p_(parameters),
        shared_(*reinterpret_cast<Shared*>(aligned_shared_memory())),
        first_input_(blockIdx.x % p_.input_tiles * kConfig.inputs),
        share_(blockIdx.x / p_.input_tiles),
        shares_(gridDim.x / p_.input_tiles),
        steps_(ceil_div(ceil_div(p_.pixels, kPixels) - share_, shares_)) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages) {
      shared_.ring.init(threadIdx.x, gpu::kWarpgroupWarps,
                        (1 + kWeightWarpgroups) * gpu::kWarpgroupWarps);
    }
    if (threadIdx.x == 0) shared_.weight_loaded.init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
    gpu::await_earlier_kernels();

    const int warpgroup = gpu::warp_index() / gpu::kWarpgroupWarps;
    if (warpgroup < kWeightWarpgroups) {
      trade_registers<160>();
      find_weight_grad(warpgroup);
    } else if (warpgroup == kWeightWarpgroups) {
      trade_registers<64>();
      find_input_grad();
    } else {
      transform();
    }
  }

 private:
  template <int kRegisters>
  __device__ static void trade_registers() {
    if constexpr (kWeightWarpgroups > 1) gpu::set_registers<kRegisters, 4 * kWarpgroupThreads>();
  }

  __device__ static bool leads() { return threadIdx.x % kWarpgroupThreads == 0; }

  /// From the last pixel to the first, since the norm's sums have left the last ones in L2.
  __device__ int first_pixel(int step) const {
    return (ceil_div(p_.pixels, kPixels) - 1 - share_ - step * shares_) * kPixels;
  }

  __device__ void load_step(int step) {
    if (step >= steps_) return;
    Stage& stage = shared_.stages[step % kStages];
    gpu::Barrier& loaded = shared_.ring.loaded[step % kStages];
    const bool has_norm = p_.coefficients != nullptr;
    const int pixel = first_pixel(step);
    loaded.arrive_after_bytes(sizeof(Stage) - (has_norm ? 0 : sizeof(stage.output)));
#pragma unroll
    for (int i = 0; i < kOutputPanels; ++i) {
      p_.output_grad.load(stage.output_grad[i], loaded, pixel, 0, i * kPanelColumns);
      if (has_norm) p_.output.load(stage.output[i], loaded, pixel, 0, i * kPanelColumns);
    }
#pragma unroll
    for (int i = 0; i < kInputPanels; ++i) {
      p_.input.load(stage.input[i], loaded, pixel, 0, first_input_ + i * kPanelColumns);
    }
  }

  /// A thread keeps to the same 8 channels, so their coefficients stay in its registers.
  template <int kPanels>
  __device__ static int own_channel() {
    return threadIdx.x % (8 * kPanels) * 8;
  }

  template <int kPanels, class Body>
  __device__ __forceinline__ static void for_own_units(const Body& body) {
    constexpr int kRowsAtOnce = kWarpgroupThreads / (8 * kPanels);
#pragma unroll
    for (int first = 0; first < kPixels; first += kRowsAtOnce) {
      const int row = first + threadIdx.x % kWarpgroupThreads / (8 * kPanels);
      body(own_channel<kPanels>() / kPanelColumns, row, threadIdx.x % 8 ^ row % 8);
    }
  }

  __device__ batch_norm::InputGradient<float> norm_of(int channel) const {
    if (p_.coefficients == nullptr || channel >= p_.outputs) return {{}, 0, 0, 0};
    const auto norm = batch_norm::Channel<float>::load(p_.coefficients + channel, p_.outputs);
    if (p_.grad_sums == nullptr) return {norm, 0, 0, 0};
    return {norm, p_.grad_sums[channel], p_.grad_sums[p_.outputs + channel],
            1 / static_cast<float>(p_.rows.get())};
  }

  __device__ __forceinline__ void transform() {
    const gpu::UnitPrologue<T> prologue(p_.prologue, first_input_ + own_channel<kInputPanels>());
    batch_norm::InputGradient<float> norms[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) norms[i] = norm_of(own_channel<kOutputPanels>() + i);

    Turn turn;
    for (int step = 0; step < steps_; ++step, turn.advance(kStages)) {
      Stage& stage = shared_.stages[turn.stage];
      const int rows = p_.pixels - first_pixel(step);
      shared_.ring.loaded[turn.stage].wait(turn.round);
      if (p_.coefficients != nullptr) {
        for_own_units<kOutputPanels>([&](int panel, int row, int unit) {
          uint4& place = stage.output_grad[panel][row][unit];
          const auto outputs = gpu::widen<T>(stage.output[panel][row][unit]);
          auto values = gpu::widen<T>(place);
#pragma unroll
          for (int i = 0; i < 8; ++i) values[i] = norms[i](values[i], outputs[i], p_.relu);
          const uint4 result = gpu::narrow<T>(values);
          if (row < rows) place = result;
        });
      }
      if (p_.prologue.scale != nullptr) {
        for_own_units<kInputPanels>([&](int panel, int row, int unit) {
          uint4& place = stage.input[panel][row][unit];
          place = prologue(place);
        });
      }
      publish(shared_.ring.transformed[turn.stage]);
    }
  }

  /// These warpgroups have time to spare, so their first thread also orders the loads.
  __device__ __forceinline__ void find_weight_grad(int warpgroup) {
    for (int step = 0; threadIdx.x == 0 && step < kStages; ++step) load_step(step);
    __syncwarp();
    const auto first_output = [&](int part) { return (warpgroup * kParts + part) * kPartOutputs; };
    float sums[kParts][kInputPanels][kPartOutputs / 8][4] = {};
    Turn turn;
    for (int step = 0; step < steps_; ++step, turn.advance(kStages)) {
      const Stage& stage = shared_.stages[turn.stage];
      shared_.ring.transformed[turn.stage].wait(turn.round);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        gpu::add_pairs<T, kPixels>(
            sums[part], gpu::shared_address(stage.input),
            gpu::shared_address(stage.output_grad[first_output(part) / kPanelColumns]));
      }
      arrive_as_warp(shared_.ring.drained[turn.stage]);
      if (threadIdx.x == 0) {
        shared_.ring.drained[turn.stage].wait(turn.round);
        load_step(step + kStages);
      }
      __syncwarp();
    }
    float* tile =
        p_.partials + (first_input_ * shares_ + share_ * kConfig.inputs) * kConfig.outputs;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      gpu::store_partial_sums(sums[part], tile + first_output(part) * kConfig.inputs,
                              kConfig.inputs);
    }
  }

  __device__ __forceinline__ void find_input_grad() {
    if (leads()) {
      shared_.weight_loaded.arrive_after_bytes(sizeof(shared_.weight));
      for (int i = 0; i < kInputPanels * kOutputPanels; ++i) {
        const int panel = i / kOutputPanels, output = i % kOutputPanels * kPanelColumns;
        p_.weight.load(shared_.weight[panel] + output * kPanelRowBytes, shared_.weight_loaded,
                       output, 0, first_input_ + panel * kPanelColumns);
      }
    }
    __syncwarp();
    shared_.weight_loaded.wait(0);
    const uint64_t weight = gpu::swizzled_tile_descriptor(gpu::shared_address(shared_.weight));

    Turn turn;
    for (int step = 0; step < steps_; ++step, turn.advance(kStages)) {
      const uint64_t output_grad = gpu::swizzled_tile_descriptor(
          gpu::shared_address(shared_.stages[turn.stage].output_grad));
      float sums[kInputPanels][kPixels / 8][4] = {};
      gpu::pin_registers(sums);
      shared_.ring.transformed[turn.stage].wait(turn.round);
      cute::warpgroup_arrive();
#pragma unroll
      for (int output = 0; output < kConfig.outputs; output += 16) {
        const int at = output / kPanelColumns * sizeof(Panel) + output % kPanelColumns * sizeof(T);
#pragma unroll
        for (int i = 0; i < kInputPanels; ++i) {
          gpu::wgmma<T, gpu::Major::MN, gpu::Major::K>(
              sums[i],
              gpu::advance_descriptor(weight, (i * kConfig.outputs + output) * kPanelRowBytes),
              gpu::advance_descriptor(output_grad, at));
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      gpu::pin_registers(sums);
      arrive_as_warp(shared_.ring.drained[turn.stage]);
      store_input_grad(sums, first_pixel(step));
    }
    if (leads()) cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
  }

  __device__ __forceinline__ void store_input_grad(
      const float (&sums)[kInputPanels][kPixels / 8][4], int pixel) {
    if (leads()) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    sync_warpgroup();
#pragma unroll
    for (int i = 0; i < kInputPanels; ++i) write_transposed<T>(sums[i], shared_.input_grad[i], 0);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    sync_warpgroup();
    if (leads()) {
#pragma unroll
      for (int i = 0; i < kInputPanels; ++i) {
        p_.input_grad.store(shared_.input_grad[i], pixel, 0, first_input_ + i * kPanelColumns,
                            p_.accumulate);
      }
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  const Parameters& p_;
  Shared& shared_;
  int first_input_;
  /// This block's place among those that share the pixels, and their number.
  int share_, shares_;
  int steps_;
};

template <class T, size_t kConfigIndex,
          int kThreads = kPointwiseConfigs[kConfigIndex].warpgroups() * kWarpgroupThreads>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_pointwise_backward(const __grid_constant__ Parameters parameters) {
  PointwiseBackward<T, kConfigIndex>(parameters).run();
}

}  // namespace

void launch_hopper(const Context& context, const PointwiseTask& task, const PointwisePlan& plan,
                   const PointwiseBuffers& buffers) {
  const PointwiseConfig& config = plan.config;
  const std::optional<Conv2dBatchNorm>& norm = task.args.batch_norm;
  const auto rows_of = [&](const AlignedImages& images) {
    return gpu::MatrixMap(images.as_matrix(), config.step_pixels);
  };
  const Parameters parameters{
      rows_of(buffers.input),
      {buffers.weight.view(), kPanelColumns},
      rows_of(buffers.output.value_or(buffers.output_grad)),
      rows_of(buffers.output_grad),
      rows_of(buffers.input_grad),
      buffers.input.prologue(),
      norm ? static_cast<const float*>(norm->coefficients.data) : nullptr,
      norm && norm->grad_sums ? static_cast<const float*>(norm->grad_sums->data) : nullptr,
      batch_norm::Rows(norm ? norm->rows : RowCount{}),
      norm && norm->relu,
      task.args.accumulate,
      task.problem.output_pixels(),
      task.problem.outputs,
      plan.split.input_tiles,
      buffers.partials};
  const gpu::LaunchShape shape{dim3(plan.split.blocks()),
                               dim3(config.warpgroups() * kWarpgroupThreads), config.shared_bytes(),
                               context.stream};
  dispatch_half(task.problem.dtype, [&]<class T>(T) {
    gpu::dispatch_config<kPointwiseConfigs>(config, [&]<size_t kIndex>() {
      gpu::launch(hopper_pointwise_backward<T, kIndex>, shape.with_dependent_launch(), parameters);
    });
  });
}

}  // namespace hotlayers::conv
