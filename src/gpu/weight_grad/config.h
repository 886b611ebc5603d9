#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <ostream>

namespace hotlayers::gpu {

/// The shape of one compiled weight-gradient kernel. A block sums a square tile of one tap's
/// gradient over a share of that tap's pairs.
struct WeightGradConfig {
  int tile;
  /// The warps split the tile's outputs, its inputs, and a step's pairs.
  int output_warps, input_warps, pair_warps;
  /// The pairs in a step of 16-bit elements. A step of wider ones has fewer.
  int step_pairs;
  int stages;
  int blocks_per_sm;
  /// It is compiled for elements up to this size.
  int max_element_bytes = 2;
  /// Whether it uses wgmma, which needs sm_90.
  bool hopper = false;
  /// For the narrow kernel: a block sums this many taps, a warp each, and lists no pairs.
  int tap_warps = 0;

  /// What a warp of the narrow kernel gathers in a step.
  static constexpr int kPanelBytes = 2048;

  auto operator<=>(const WeightGradConfig&) const = default;

  constexpr int threads() const {
    return 32 * (tap_warps + output_warps * input_warps * pair_warps);
  }
  constexpr int pairs(int element_bytes) const { return step_pairs * 2 / element_bytes; }
  /// So that the rows of a load fall in different banks, wide elements are padded and 16-bit ones
  /// swizzled. Padding by half a sector would make cp.async fetch every other row twice.
  constexpr int row_bytes(int element_bytes) const {
    return (tile + (element_bytes == 2 ? 0 : 8)) * element_bytes;
  }
  constexpr int stage_bytes(int element_bytes) const {
    if (tap_warps > 0) return (tap_warps + 1) * kPanelBytes;
    return 2 * pairs(element_bytes) * row_bytes(element_bytes);
  }
  constexpr int shared_bytes(int element_bytes) const {
    return stages * stage_bytes(element_bytes) + (hopper ? 1024 : 0);
  }
};

inline constexpr auto kWeightGradConfigs = std::to_array<WeightGradConfig>({
    // tile, warps by output, input and pair, pairs, stages, blocks, element bytes, wgmma, tap warps
    {16, 1, 1, 4, 128, 3, 4},
    {32, 1, 1, 4, 64, 3, 4},
    {32, 1, 1, 8, 128, 3, 2, 8},
    {64, 1, 2, 2, 64, 3, 3},
    {64, 2, 2, 2, 64, 4, 2, 4},
    {96, 2, 2, 1, 32, 4, 3},
    {128, 2, 4, 1, 32, 4, 2, 4},
    {128, 2, 2, 1, 32, 4, 2, 4},
    {64, 4, 1, 1, 32, 4, 4, 2, true},
    {128, 4, 1, 1, 32, 5, 2, 2, true},
    {16, 1, 1, 1, 64, 3, 3, 2, false, 9},
    {32, 1, 1, 1, 32, 3, 3, 2, false, 9},
});

inline std::ostream& operator<<(std::ostream& out, const WeightGradConfig& config) {
  const char* listed = config.hopper ? "hopper " : "portable ";
  return out << (config.tap_warps > 0 ? "narrow " : listed) << config.tile << 'x' << config.tile
             << ", " << config.stages << " steps of " << config.step_pairs << " pairs, "
             << config.threads() / 32 << " warps";
}

}  // namespace hotlayers::gpu
