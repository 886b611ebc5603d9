// The weight gradient of narrow layers, which are bound by the L2 cache's rate of requests. A list
// of pairs gathers two rows for each. Here the taps of a block share one copy of the output's
// gradient, so a pair costs one row, as in the forward pass.

#include <cute/arch/copy_sm75.hpp>

#include "gpu/mma.cuh"
#include "ops/sparse_conv/weight_grad.cuh"

namespace hotlayers::sparse {
namespace {

using gpu::kFullWarp, gpu::kWarpSize;

/// One warp's rows of one step, in shared memory.
template <int kTile>
struct Panel {
  static constexpr int kBytes = WeightGradConfig::kPanelBytes;
  static constexpr int kRowUnits = kTile / 8;
  static constexpr int kRows = kBytes / 16 / kRowUnits;

  /// Swizzled, so that any eight rows in a row have a unit in eight different banks.
  __device__ static int place(int row, int unit) {
    return 16 * (row * kRowUnits + (unit ^ row * kRowUnits / 8 % kRowUnits));
  }

  /// Sixteen columns of sixteen rows, transposed: as mma.sync's first operand, or two of its
  /// second.
  template <bool kFirst>
  __device__ static uint4 load(const std::byte* panel, int first_row, int tile) {
    const int lane = gpu::lane_index();
    const int row = first_row + (kFirst ? lane % 8 + lane / 16 * 8 : lane % 16);
    const int unit = 2 * tile + (kFirst ? lane / 8 % 2 : lane / 16);
    uint4 words;
    cute::SM75_U16x8_LDSM_T::copy(
        *reinterpret_cast<const cute::uint128_t*>(panel + place(row, unit)), words.x, words.y,
        words.z, words.w);
    return words;
  }
};

/// Each warp but the last owns a tap: it gathers that tap's inputs for a step's slots, and sums
/// their products. The last gathers the output's gradient. Blocks take the steps in turn, and so
/// sweep the rows together.
template <class Math, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    narrow_weight_grad(const __grid_constant__ WeightGradLaunch launch) {
  using Rows = Panel<Shape::kTile>;
  constexpr int kTapWarps = Shape::kConfig.tap_warps;
  constexpr int kTiles = Shape::kTile / 16;
  constexpr int kAhead = Shape::kStages - 1;
  constexpr int kGroupVectors = GatherTable::kGroupSlots / 4;
  constexpr int kStepGroups = Rows::kRows / GatherTable::kGroupSlots;
  extern __shared__ __align__(128) std::byte panels[];
  gpu::await_earlier_kernels();

  // Neighbouring taps are used together, so they go to different blocks.
  const GatherTable& table = launch.table;
  const int tap_blocks = ceil_div(table.taps, kTapWarps);
  const int splits = launch.plan.blocks / table.taps;
  const int split = blockIdx.x / tap_blocks % splits;
  const int tile = blockIdx.x / tap_blocks / splits;
  const int warp = gpu::warp_index();
  const bool has_outputs = warp == kTapWarps;
  const int tap = warp * tap_blocks + blockIdx.x % tap_blocks;
  const bool has_tap = !has_outputs && tap < table.taps;

  // A lane copies one unit of the rows of four slots.
  const int vector = gpu::lane_index() / Rows::kRowUnits;
  const int unit = gpu::lane_index() % Rows::kRowUnits;
  const gpu::AlignedRows& from = has_outputs ? launch.outputs : launch.inputs;
  const int column =
      (has_outputs ? tile / launch.input_tiles : tile % launch.input_tiles) * Shape::kTile +
      8 * unit;
  const std::byte* columns = from.data + 2 * column;
  const uint32_t pitch = 2 * from.stride;
  const uint32_t source_limit = column < from.columns ? INT32_MAX : 0;
  const int group_vectors = has_outputs ? kGroupVectors : kGroupVectors * table.taps;
  const int4* vectors =
      reinterpret_cast<const int4*>(has_tap ? table.group_sources(0, tap) : table.destinations) +
      (int64_t{split} * kStepGroups + vector / kGroupVectors) * group_vectors +
      vector % kGroupVectors;
  const int64_t step_vectors = int64_t{splits} * kStepGroups * group_vectors;
  const int steps = ceil_div(max(ceil_div(*table.count, Rows::kRows) - split, 0), splits);
  const int listed_steps = has_tap || has_outputs ? steps : 0;
  const auto list = [&](int step) {
    return step < listed_steps ? __ldg(vectors + step * step_vectors) : int4{-1, -1, -1, -1};
  };

  float sums[kTiles][2 * kTiles][4] = {};
  int4 sources = list(0), next_sources = list(1);
  uint32_t filled = 0;  // A bit for each step in flight: whether the tap has any pair in it.
  for (int step = -kAhead; step < steps; ++step) {
    if (step >= 0) {
      gpu::wait_for_copies<kAhead - 1>();
      __syncthreads();  // This step has landed, and every warp is done with the stage to be filled.
    }
    if (__any_sync(kFullWarp, (sources.x & sources.y & sources.z & sources.w) >= 0)) {
      filled |= 1 << kAhead;
      const uint32_t panel = gpu::shared_address(panels) + warp * Rows::kBytes +
                             (step + kAhead) % Shape::kStages * Shape::kStageBytes;
      const int rows[] = {sources.x, sources.y, sources.z, sources.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t source = rows[i];
        gpu::copy_or_zero_async(panel + Rows::place(i * Rows::kRows / 4 + vector, unit),
                                columns + uint64_t{source} * pitch, source >= source_limit);
      }
    }
    __pipeline_commit();
    sources = next_sources;
    next_sources = list(step + kAhead + 2);

    if (has_tap && (filled & 1) != 0) {
      const std::byte* stage = panels + step % Shape::kStages * Shape::kStageBytes;
#pragma unroll
      for (int row = 0; row < Rows::kRows; row += 16) {
        uint4 a[kTiles];
#pragma unroll
        for (int m = 0; m < kTiles; ++m) {
          a[m] = Rows::template load<true>(stage + kTapWarps * Rows::kBytes, row, m);
        }
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          const uint4 b = Rows::template load<false>(stage + warp * Rows::kBytes, row, n);
#pragma unroll
          for (int m = 0; m < kTiles; ++m) {
            Math::multiply_add(sums[m][2 * n], a[m], {b.x, b.y});
            Math::multiply_add(sums[m][2 * n + 1], a[m], {b.z, b.w});
          }
        }
      }
    }
    filled >>= 1;
  }

  if (!has_tap) return;
  float* to =
      static_cast<float*>(launch.partials) +
      (int64_t{tile} * launch.plan.blocks + tap * splits + split) * Shape::kTile * Shape::kTile +
      gpu::lane_index() / 4 * Shape::kTile + gpu::lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kTiles * kTiles * 4; ++i) {
    const int m = i / 2 / (2 * kTiles), n = i / 2 % (2 * kTiles), half = i % 2;
    *reinterpret_cast<float2*>(to + (16 * m + 8 * half) * Shape::kTile + 8 * n) = {
        sums[m][n][2 * half], sums[m][n][2 * half + 1]};
  }
}

}  // namespace

void launch_weight_grad_narrow(const Context& context, const WeightGradLaunch& launch) {
  const WeightGradConfig& config = launch.plan.config;
  const int taps = launch.table.taps;
  const dim3 grid(launch.input_tiles * launch.output_tiles * launch.plan.blocks / taps *
                  ceil_div(taps, config.tap_warps));
  gpu::dispatch_math(launch.dtype, false, [&]<class Math>(Math) {
    using T = typename Math::Element;
    gpu::dispatch_config<kWeightGradConfigs>(config, [&]<size_t kIndex>() {
      using Shape = gpu::WeightGradShape<T, kIndex>;
      if constexpr (Shape::kConfig.tap_warps > 0 && sizeof(T) == 2) {
        const gpu::LaunchShape shape{grid, Shape::kThreads, config.shared_bytes(2), context.stream};
        gpu::launch(narrow_weight_grad<Math, Shape>,
                    shape.with_dependent_launch(gpu::supports_dependent_launch(context)), launch);
      }
    });
  });
}

}  // namespace hotlayers::sparse
