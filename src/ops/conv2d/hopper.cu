// The forward pass and the input gradient on sm_90a.

#include "gpu/scale_and_shift.cuh"
#include "ops/conv2d/pipeline.cuh"

namespace hotlayers::conv {
namespace {

constexpr int kBlockThreads = 4 * kWarpgroupThreads;

struct Parameters {
  Source source;
  gpu::MatrixMap weights;
  gpu::Epilogue epilogue;
  gpu::ScaleAndShift columns;
  /// The target's channels, without padding.
  int channels;
  int channel_tiles, steps_per_tap;
};

/// A persistent block keeps to one tile of channels, and strides over the tiles of pixels.
///
/// The weights are wgmma's first operand, so that a tile may have any number of pixels. Two
/// consumer warpgroups round each result into shared memory, and go straight on to the next. A
/// third adds the residual, stores whole lines, and keeps each channel's moments in its registers.
///
/// A stage has one tap's weights. Pixels have a ring of their own, as a row of taps may share a
/// panel: each tap then reads it from another row on, since the swizzle goes by the address alone.
template <class T, size_t kConfigIndex, bool kTransposed>
class Convolution {
  static constexpr HopperConfig kConfig = kHopperConfigs[kConfigIndex];
  static constexpr int kChannels = kConfig.channels;
  static constexpr int kPixels = kConfig.pixels;
  static constexpr int kStages = kConfig.stages;
  static constexpr int kSubtiles = kChannels / gpu::kWgmmaRows;
  /// The consumers split the channels if there are two subtiles of 64, and otherwise the pixels.
  static constexpr int kConsumerPixels = kPixels * kSubtiles / 2;
  static constexpr int kConsumerWarps = 2 * gpu::kWarpgroupWarps;
  static constexpr int kRowUnits = kChannels * sizeof(T) / 16;

  static constexpr bool kSharesRows = kConfig.shares_rows;
  static constexpr int kPanelTaps = kConfig.panel_taps();
  static constexpr int kPanelPixels = kConfig.panel_pixels();
  static constexpr int kPanels = kConfig.panels();

  using Panel = std::byte[kPanelPixels * kPanelRowBytes];
  using Weights = std::byte[kSubtiles][kPanelColumns * kPanelRowBytes];

  struct Shared {
    Panel panels[kPanels];
    Weights weights[kStages];
    /// [pixel][16 bytes of channels ^ pixel % 8]
    uint4 results[kPixels][kRowUnits];
    Ring ring;
    gpu::Barrier results_written, results_read;
  };
  static_assert(sizeof(Shared) + 1024 <= kConfig.shared_bytes());

 public:
  __device__ explicit Convolution(const Parameters& parameters)
      : p_(parameters),
        shared_(*reinterpret_cast<Shared*>(aligned_shared_memory())),
        first_channel_(blockIdx.x % p_.channel_tiles * kChannels) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages) shared_.ring.init(threadIdx.x, kPrologueWarps, kConsumerWarps);
    if (threadIdx.x == 0) {
      shared_.results_written.init(kConsumerWarps);
      shared_.results_read.init(gpu::kWarpgroupWarps);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
    gpu::await_earlier_kernels();

    const int warp = gpu::warp_index();
    if (warp < kConsumerWarps) {
      consume(warp / gpu::kWarpgroupWarps, warp % gpu::kWarpgroupWarps);
    } else if (warp < kConsumerWarps + gpu::kWarpgroupWarps) {
      store();
    } else {
      if (threadIdx.x % kWarpgroupThreads == 0) produce();
      if (warp % gpu::kWarpgroupWarps > 0 && has_prologue()) transform();
    }
  }

 private:
  __device__ bool has_prologue() const {
    return !kTransposed && p_.source.prologue.scale != nullptr;
  }

  /// Calls `body(first slot, phase)`. A tile's phases follow one another, and find its source in
  /// L2.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    const Walk& walk = p_.source.walk;
    const uint32_t stride = gridDim.x / p_.channel_tiles * kPixels;
    for (uint32_t first = blockIdx.x / p_.channel_tiles * kPixels; first < walk.slots();
         first += stride) {
      for (int phase = 0; phase < (kTransposed ? walk.phases() : 1); ++phase) body(first, phase);
    }
  }

  /// Calls `body(tap, first source channel, whether the step brings a new panel)`.
  template <class Body>
  __device__ __forceinline__ void for_each_step(int phase, const Body& body) {
    const TapTable& table = p_.source.table;
#pragma unroll 1
    for (int tap = table.begin[phase]; tap < table.begin[phase + 1]; tap += kPanelTaps) {
#pragma unroll 1
      for (int step = 0; step < p_.steps_per_tap; ++step, panel_.advance(kPanels)) {
#pragma unroll
        for (int i = 0; i < kPanelTaps; ++i, turn_.advance(kStages))
          body(table.taps[tap + i], step * kPanelColumns, i == 0);
      }
    }
  }

  /// The tap whose pixels a panel holds.
  __device__ static TapTable::Tap panel_tap(TapTable::Tap tap) {
    if (kSharesRows) tap.x = 0;
    return tap;
  }

  __device__ int panel() const { return kSharesRows ? panel_.stage : turn_.stage; }

  __device__ void produce() {
    for_each_tile([&](int first_slot, int phase) {
      const Walk::Position window = p_.source.window(first_slot);
      for_each_step(phase, [&](TapTable::Tap tap, int channel, bool has_panel) {
        gpu::Barrier& loaded = shared_.ring.loaded[turn_.stage];
        shared_.ring.drained[turn_.stage].wait(turn_.round - 1);
        loaded.arrive_after_bytes(sizeof(Weights) + (has_panel ? sizeof(Panel) : 0));
        if (has_panel)
          p_.source.load(shared_.panels[panel()], loaded, window, panel_tap(tap), channel);
#pragma unroll
        for (int subtile = 0; subtile < kSubtiles; ++subtile) {
          const int target = first_channel_ + subtile * kPanelColumns;
          p_.weights.load(shared_.weights[turn_.stage][subtile], loaded,
                          kTransposed ? channel : target, tap.index,
                          kTransposed ? target : channel);
        }
      });
    });
  }

  __device__ void transform() {
    for_each_tile([&](int first_slot, int phase) {
      for_each_step(phase, [&](TapTable::Tap tap, int channel, bool has_panel) {
        const auto prologue = p_.source.template own_prologue<T>(channel);
        shared_.ring.loaded[turn_.stage].wait(turn_.round);
        if (has_panel) {
          p_.source.template transform<T, kPanelPixels>(shared_.panels[panel()], first_slot,
                                                        panel_tap(tap), prologue);
        }
        publish(shared_.ring.transformed[turn_.stage]);
      });
    });
  }

  __device__ __forceinline__ void consume(int consumer, int warp) {
    constexpr gpu::Major kWeightMajor = kTransposed ? gpu::Major::MN : gpu::Major::K;
    constexpr int kWeightAdvance = kTransposed ? 16 * kPanelRowBytes : gpu::kWgmmaBytes;
    const int subtile = consumer % kSubtiles;
    const int first_pixel = consumer / kSubtiles * kConsumerPixels;
    const uint64_t weights =
        gpu::swizzled_tile_descriptor(gpu::shared_address(shared_.weights[0][subtile]));
    const uint64_t pixels = gpu::swizzled_tile_descriptor(
        gpu::shared_address(shared_.panels[0] + first_pixel * kPanelRowBytes));
    gpu::Barrier* ready = has_prologue() ? shared_.ring.transformed : shared_.ring.loaded;

    // A lane holds two channels, eight apart.
    const int first_unit = subtile * 8 + warp * 2;
    gpu::ScaleAndShift::Column<float> own[2];
#pragma unroll
    for (int i = 0; i < 2 && !kTransposed; ++i) {
      const int channel = first_channel_ + (first_unit + i) * 8 + gpu::lane_index() / 4;
      own[i] = p_.columns.load<float>(min(channel, p_.channels - 1));
    }
    const bool is_affine = !p_.columns.is_identity();

    uint32_t tiles = 0;
    for_each_tile([&](int, int phase) {
      float sums[kConsumerPixels / 8][4] = {};
      gpu::pin_registers(sums);
      for_each_step(phase, [&](TapTable::Tap tap, int, bool) {
        const uint32_t stage = turn_.stage * sizeof(Weights);
        const uint32_t rows = panel() * sizeof(Panel) + (kSharesRows ? tap.x * kPanelRowBytes : 0);
        ready[turn_.stage].wait(turn_.round);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kPanelRowBytes / gpu::kWgmmaBytes; ++i) {
          gpu::wgmma<T, kWeightMajor, gpu::Major::K>(
              sums, gpu::advance_descriptor(weights, stage + i * kWeightAdvance),
              gpu::advance_descriptor(pixels, rows + i * gpu::kWgmmaBytes));
        }
        cute::warpgroup_commit_batch();
        // The other consumer keeps the tensor cores busy, and the stage is free a step sooner.
        cute::warpgroup_wait<0>();
        arrive_as_warp(shared_.ring.drained[turn_.stage]);
      });
      gpu::pin_registers(sums);

      if (!kTransposed && is_affine) {
#pragma unroll
        for (int i = 0; i < kConsumerPixels / 2; ++i) {
          float& sum = sums[i / 4][i % 4];
          sum = sum * own[i / 2 % 2].scale + own[i / 2 % 2].shift;
        }
      }
      shared_.results_read.wait(tiles++ - 1);
      write_transposed<T>(sums, shared_.results + first_pixel, subtile * 8);
      arrive_as_warp(shared_.results_written);
    });
  }

  /// The moments of a thread's 8 channels. They are taken about the block's first slot, so that a
  /// large mean costs no digits.
  struct Moments {
    gpu::WideUnit<T> pivot, sums{}, squares{};
    int rows = 0;

    __device__ void add(uint4 unit) {
      const gpu::WideUnit<T> values = gpu::widen<T>(unit);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float difference = values[i] - pivot[i];
        sums[i] += difference;
        squares[i] += difference * difference;
      }
    }
  };

  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kRowUnits;
  static constexpr int kBatch = 8;
  static_assert(kPixels % (kBatch * kRowsAtOnce) == 0 && kRowsAtOnce % 8 == 0);

  __device__ __forceinline__ void store() {
    const gpu::Epilogue& epilogue = p_.epilogue;
    const Walk& walk = p_.source.walk;
    const int unit = threadIdx.x % kRowUnits;
    const int first_row = threadIdx.x % kWarpgroupThreads / kRowUnits;
    const int channel = first_channel_ + 8 * unit;
    const int slots = channel < epilogue.columns ? walk.slots() : 0;
    const T* residual = static_cast<const T*>(epilogue.residual) + channel;
    T* output = static_cast<T*>(epilogue.output) + channel;
    const bool has_residual = epilogue.residual != nullptr;
    const bool has_moments = !kTransposed && epilogue.partials.moments != nullptr;

    Moments moments;
    uint32_t tiles = 0;
    for_each_tile([&](int first_slot, int phase_index) {
      const Walk::Pair phase = kTransposed ? walk.phase(phase_index) : Walk::Pair{};
      const auto target = [&](int row) {
        if (first_slot + row >= slots) return Walk::kNone;
        if (!kSharesRows && (!kTransposed || walk.phases() == 1)) return first_slot + row;
        return walk.target(walk.position(first_slot + row), phase);
      };
      const auto pixel_at = [&](int slot) {
        return kSharesRows ? walk.targets_before(slot) : slot;
      };
      // Eight lanes share a line of 128 bytes, so each asks for every eighth row's.
      for (int row = first_row + unit % 8 * kRowsAtOnce; has_residual && row < kPixels;
           row += 8 * kRowsAtOnce) {
        const int64_t pixel = target(row);
        if (pixel >= 0) gpu::prefetch_l2(residual + pixel * epilogue.residual_stride);
      }

      shared_.results_written.wait(tiles);
      if (has_moments && tiles == 0) {
        const T* first = residual + int64_t{pixel_at(first_slot)} * epilogue.residual_stride;
        const uint4 addend = has_residual && slots > 0 ? gpu::load_once<uint4>(first) : uint4{};
        moments.pivot = gpu::widen<T>(finish(shared_.results[0][unit], addend));
        sync_warpgroup();  // The residual may be the output.
      }
#pragma unroll 1
      for (int row = first_row; row < kPixels; row += kBatch * kRowsAtOnce) {
        int targets[kBatch];
        uint4 units[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          targets[i] = target(row + i * kRowsAtOnce);
          units[i] = shared_.results[row + i * kRowsAtOnce][unit ^ first_row % 8];
        }
        if (has_residual || (!kTransposed && epilogue.relu)) {
          uint4 addends[kBatch] = {};
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (!has_residual || targets[i] < 0) continue;
            addends[i] =
                gpu::load_once<uint4>(residual + int64_t{targets[i]} * epilogue.residual_stride);
          }
#pragma unroll
          for (int i = 0; i < kBatch; ++i) units[i] = finish(units[i], addends[i]);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (targets[i] < 0) continue;
          *reinterpret_cast<uint4*>(output + int64_t{targets[i]} * epilogue.output_stride) =
              units[i];
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (has_moments && targets[i] >= 0) moments.add(units[i]);
        }
      }
      moments.rows +=
          pixel_at(first_slot + min(kPixels, walk.slots() - first_slot)) - pixel_at(first_slot);
      arrive_as_warp(shared_.results_read);
      ++tiles;
    });
    if (has_moments) store_moments(moments, first_row, unit);
  }

  __device__ uint4 finish(uint4 unit, uint4 residual) const {
    const auto word = [&](uint32_t values, uint32_t addends) {
      Pair sum = __hadd2(reinterpret_cast<Pair&>(values), reinterpret_cast<Pair&>(addends));
      if (!kTransposed && p_.epilogue.relu) sum = __hmax2_nan(sum, Pair{});
      return reinterpret_cast<uint32_t&>(sum);
    };
    return {word(unit.x, residual.x), word(unit.y, residual.y), word(unit.z, residual.z),
            word(unit.w, residual.w)};
  }

  /// The threads that hold the same channels add up where the results were.
  __device__ void store_moments(const Moments& moments, int row, int unit) {
    auto& parts = reinterpret_cast<float(&)[3][kRowsAtOnce][kChannels]>(shared_.results);
    sync_warpgroup();
    moments.pivot.store(&parts[0][row][8 * unit]);
    moments.sums.store(&parts[1][row][8 * unit]);
    moments.squares.store(&parts[2][row][8 * unit]);
    sync_warpgroup();
    const int own = threadIdx.x % kWarpgroupThreads;
    if (own >= kChannels || first_channel_ + own >= p_.epilogue.columns) return;
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      sum += parts[1][i][own];
      squares += parts[2][i][own];
    }
    p_.epilogue.partials.store(blockIdx.x / p_.channel_tiles, first_channel_ + own, moments.rows,
                               parts[0][0][own], sum, squares);
  }

  const Parameters& p_;
  Shared& shared_;
  int first_channel_;
  /// This thread's places in the ring of stages, and in that of panels.
  Turn turn_, panel_;
};

template <class T, size_t kConfigIndex, bool kTransposed>
__global__ void __launch_bounds__(kBlockThreads, 1)
    hopper_convolution(const __grid_constant__ Parameters parameters) {
  Convolution<T, kConfigIndex, kTransposed>(parameters).run();
}

}  // namespace

void launch_hopper(const Context& context, const ConvTask& task, const ConvPlan& plan,
                   const ConvBuffers& buffers) {
  const Problem& problem = plan.problem;
  const auto& config = std::get<HopperConfig>(plan.config);
  const Parameters parameters{
      {buffers.source, Walk(problem, config.shares_rows), plan.table, config.panel_pixels()},
      {buffers.weight.view(), kPanelColumns},
      buffers.epilogue(task),
      gpu::ScaleAndShift::of(task.args),
      problem.target_channels(),
      ceil_div(problem.target_channels(), config.channels),
      ceil_div(problem.source_channels(), kPanelColumns)};
  const gpu::LaunchShape shape{dim3(plan.pixel_blocks * parameters.channel_tiles), kBlockThreads,
                               config.shared_bytes(), context.stream};
  dispatch_half(problem.dtype, [&]<class T>(T) {
    gpu::dispatch_config<kHopperConfigs>(config, [&]<size_t kIndex>() {
      gpu::launch(problem.is_transposed() ? hopper_convolution<T, kIndex, true>
                                          : hopper_convolution<T, kIndex, false>,
                  shape.with_dependent_launch(), parameters);
    });
  });
}

}  // namespace hotlayers::conv
