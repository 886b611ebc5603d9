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
  /// For 16-bit elements. Wider ones come in fewer.
  int step_pairs;
  int stages;
  int blocks_per_sm;
  /// It is compiled for elements up to this size.
  int max_element_bytes = 2;
  /// On wgmma, for sm_90.
  bool hopper = false;

  auto operator<=>(const WeightGradConfig&) const = default;

  constexpr int threads() const { return 32 * output_warps * input_warps * pair_warps; }
  constexpr int pairs(int element_bytes) const { return step_pairs * 2 / element_bytes; }
  /// For mma.sync, padded so that the rows of a load fall in different banks. wgmma swizzles them.
  constexpr int row_bytes(int element_bytes) const {
    return (tile + (hopper ? 0 : 8)) * element_bytes;
  }
  constexpr int stage_bytes(int element_bytes) const {
    return 2 * pairs(element_bytes) * row_bytes(element_bytes);
  }
  constexpr int shared_bytes(int element_bytes) const {
    return stages * stage_bytes(element_bytes) + (hopper ? 1024 : 0);
  }

  /// Each tile gathers its share of both rows again, and a gather has a fixed cost. wgmma takes
  /// three quarters of the time.
  constexpr double cost(int64_t tiles) const {
    return static_cast<double>(tiles) * (tile + 16) * (hopper ? 0.75 : 1);
  }
};

inline constexpr auto kWeightGradConfigs = std::to_array<WeightGradConfig>({
    // tile, warps by output, input and pair, pairs, stages, blocks, element bytes, wgmma
    {16, 1, 1, 4, 128, 3, 4},
    {32, 1, 1, 4, 64, 3, 4},
    {32, 1, 1, 8, 128, 3, 2, 8},
    {64, 1, 2, 2, 64, 3, 3},
    {64, 2, 2, 2, 64, 4, 2, 4},
    {96, 2, 2, 1, 32, 4, 3},
    {128, 2, 4, 1, 32, 4, 2},
    {64, 4, 1, 1, 32, 4, 4, 2, true},
    {128, 4, 1, 1, 32, 5, 2, 2, true},
});

inline std::ostream& operator<<(std::ostream& out, const WeightGradConfig& config) {
  return out << (config.hopper ? "hopper " : "portable ") << config.tile << 'x' << config.tile
             << ", " << config.stages << " steps of " << config.step_pairs << " pairs, "
             << config.threads() / 32 << " warps";
}

}  // namespace hotlayers::gpu
