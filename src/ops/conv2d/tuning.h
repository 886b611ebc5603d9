#pragma once

#include <array>
#include <ostream>
#include <variant>
#include <vector>

#include "core/device.h"
#include "gpu/gather_gemm/config.h"
#include "gpu/weight_grad/config.h"
#include "ops/conv2d/fold.h"
#include "ops/conv2d/tap_table.h"

namespace hotlayers::conv {

inline constexpr int kMaxStages = 8;
/// The shared memory that is kept for barriers, and for aligning the stages.
inline constexpr int kHopperSpareBytes = 2048;

/// A row of this many taps can share a panel of pixels, which is longer by a halo. See Walk.
inline constexpr int kRowTaps = 3, kHaloPixels = 8;

/// The tile of one compiled sm_90 kernel for the forward pass and the input gradient.
struct HopperConfig {
  int channels, pixels, stages;
  bool shares_rows = false;

  auto operator<=>(const HopperConfig&) const = default;

  constexpr int panel_taps() const { return shares_rows ? kRowTaps : 1; }
  constexpr int panel_pixels() const { return pixels + (shares_rows ? kHaloPixels : 0); }
  /// So many that a panel is free once the stage that it is loaded with is.
  constexpr int panels() const { return ceil_div(stages - 1, panel_taps()) + 1; }

  constexpr int shared_bytes() const {
    return (stages * channels + panels() * panel_pixels()) * 128 + channels * pixels * 2 +
           kHopperSpareBytes;
  }
};

inline constexpr auto kHopperConfigs = std::to_array<HopperConfig>({
    {128, 192, 4},
    {128, 128, 6},
    {64, 256, 4},
    {64, 256, 7, true},
});

struct ConvPlan {
  /// The problem as the kernel sees it. See `folded`.
  Problem problem;
  std::variant<gpu::GemmConfig, HopperConfig> config;
  /// For sm_90: the blocks that share the pixels, for each tile of channels.
  int pixel_blocks = 0;
  TapTable table{};
};

/// One compiled sm_90 kernel for the weight gradient.
struct HopperGradConfig {
  static constexpr int kMaxConsumers = 2;

  /// A consumer warpgroup takes this many panels of 64 inputs, each of any tap.
  int panels;
  int outputs;
  int step_pixels;

  auto operator<=>(const HopperGradConfig&) const = default;

  constexpr int stage_bytes(int consumers) const {
    return (consumers * panels * 64 + outputs) * step_pixels * 2;
  }
};

inline constexpr auto kHopperGradConfigs = std::to_array<HopperGradConfig>({
    {1, 256, 64},
    {3, 128, 64},
    {2, 128, 64},
    {1, 128, 64},
    {5, 64, 32},
    {2, 64, 64},
});

/// The sm_90 kernel for the weight gradient of a 3x3 layer whose rows of taps share their panels.
/// A tile is all taps of 64 inputs and 64 outputs.
struct HaloGradConfig {
  static constexpr int kStepPixels = 64, kStages = 6;
  static constexpr int kStageBytes = (kRowTaps * (kStepPixels + kHaloPixels) + kStepPixels) * 128;
  static constexpr int kSharedBytes = kStages * kStageBytes + kHopperSpareBytes;

  /// If it is not 0, a tile has this many blocks. They form a cluster, and finish the gradient.
  int cluster = 0;
};

/// The sparse convolution's portable products that are also compiled for this one.
constexpr bool serves_dense(const gpu::GemmConfig& config) {
  return config.kernel == gpu::GemmConfig::Kernel::kStreamed && config.step_weight_bytes() <= 8192;
}
constexpr bool serves_dense(const gpu::WeightGradConfig& config) {
  return !config.hopper && (config.max_element_bytes > 2 || config.tile == 128);
}

/// How blocks share the weight gradient, a matrix of [outputs][tap][inputs] that sums over pixels.
///
/// The steps of all its tiles stand in one line, and each block takes an equal stretch. For each
/// tile that it meets, it writes a tile of partial sums, [output][input].
struct GradSplit {
  int tile_inputs, tile_outputs;
  /// The inputs of one tap that stand side by side. If it has more, they follow the last tap's.
  int tap_inputs;
  int input_tiles, output_tiles;
  /// A tile's steps, and the room that it has in the line.
  int steps, tile_stride;
  int64_t block_steps;

  HOTLAYERS_HOST_DEVICE int tiles() const { return input_tiles * output_tiles; }
  int blocks() const {
    return static_cast<int>(ceil_div(int64_t{tiles()} * tile_stride, block_steps));
  }

  /// Whether a block's stretch may go on from one tile to the next.
  HOTLAYERS_HOST_DEVICE bool crosses_tiles() const { return tile_stride % block_steps != 0; }

  HOTLAYERS_HOST_DEVICE int block_at(int tile, int step) const {
    return static_cast<int>((int64_t{tile} * tile_stride + step) / block_steps);
  }

  HOTLAYERS_HOST_DEVICE int64_t partial_offset(int block, int tile) const {
    const int64_t index = crosses_tiles() ? int64_t{block} + tile : block;
    return index * tile_inputs * tile_outputs;
  }

  /// Calls `body(tile, first step, end step)` for each part of the block's stretch.
  template <class Body>
  HOTLAYERS_HOST_DEVICE void for_each_part(int block, const Body& body) const {
    auto tile = static_cast<int>(block * block_steps / tile_stride);
    auto first = static_cast<int>(block * block_steps % tile_stride);
    for (int64_t left = block_steps; left > 0 && tile < tiles(); ++tile, first = 0) {
      body(tile, first, static_cast<int>(first + left < steps ? first + left : steps));
      left -= tile_stride - first;
    }
  }
};

struct WeightGradPlan {
  Problem problem;
  std::variant<gpu::WeightGradConfig, HopperGradConfig, HaloGradConfig> config;
  GradSplit split;
  /// For sm_90.
  int consumers = 0, stages = 0;
  TapTable table{};

  bool leaves_partial_sums() const {
    const auto* halo = std::get_if<HaloGradConfig>(&config);
    return halo == nullptr || halo->cluster == 0;
  }
};

/// One compiled sm_90 kernel for both gradients of a 1x1 layer with up to these outputs.
struct PointwiseConfig {
  int inputs, outputs, step_pixels, stages;

  auto operator<=>(const PointwiseConfig&) const = default;

  /// One holds 128 x 128 sums of the weight's gradient, and two have other work.
  constexpr int warpgroups() const { return 2 + ceil_div(inputs * outputs, 128 * 128); }

  constexpr int shared_bytes() const {
    const int row = stages * (inputs + 2 * outputs) + inputs;
    return 2 * (step_pixels * row + inputs * outputs) + kHopperSpareBytes;
  }
};

inline constexpr auto kPointwiseConfigs = std::to_array<PointwiseConfig>({
    {64, 64, 64, 8},
    {128, 128, 64, 3},
    {64, 256, 32, 5},
    {256, 64, 32, 7},
    {64, 512, 16, 4},
});

struct PointwisePlan {
  PointwiseConfig config;
  GradSplit split;
};

std::ostream& operator<<(std::ostream& out, const ConvPlan& plan);
std::ostream& operator<<(std::ostream& out, const WeightGradPlan& plan);

/// Every plan that can run the problem on the device.
std::vector<ConvPlan> candidate_conv_plans(const Problem& problem, const DeviceFacts& device,
                                           bool portable);
std::vector<WeightGradPlan> candidate_weight_grad_plans(const Problem& problem,
                                                        const DeviceFacts& device, bool portable);

/// The shipped rules.
ConvPlan plan_conv(const Problem& problem, const DeviceFacts& device, bool portable);
WeightGradPlan plan_weight_grad(const Problem& problem, const DeviceFacts& device, bool portable);
/// Returns nothing if the two gradients take separate kernels.
std::optional<PointwisePlan> plan_pointwise(const Problem& problem, const DeviceFacts& device,
                                            bool portable);

}  // namespace hotlayers::conv
