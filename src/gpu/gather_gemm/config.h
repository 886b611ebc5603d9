#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <ostream>

#include "core/common.h"

namespace hotlayers::gpu {

/// The shared memory that a kernel may spend on barriers and counters.
inline constexpr int kSignalBytes = 512;

/// The shape of one compiled gather-GEMM kernel.
struct GemmConfig {
  enum class Kernel {
    /// All weights stay in shared memory, and each warp works alone. For narrow layers.
    kResident,
    /// A block streams the weights. For any layer on any card.
    kStreamed,
    /// Warp-specialised, on wgmma. For wide layers on sm_90.
    kHopper,
  };

  Kernel kernel;
  /// The output rows that walk their taps together.
  int tile_rows;
  int tile_columns;
  /// How much of an input row one step of the main loop takes.
  int step_bytes;
  /// The steps in flight: in registers for kResident, and otherwise in shared memory.
  int depth;
  int warps;
  /// It is compiled for elements up to this size.
  int max_element_bytes = 2;
  /// For kHopper: it is for float32 in three products, and a step's weights are followed by their
  /// tails. The others take 32 bits as TF32.
  bool has_tails = false;
  /// For kHopper: the blocks of a cluster that share a tile's taps. One kernel serves any number.
  int splits = 1;

  auto operator<=>(const GemmConfig&) const = default;

  /// This config as the table of compiled kernels lists it.
  constexpr GemmConfig unsplit() const {
    GemmConfig config = *this;
    config.splits = 1;
    return config;
  }

  /// Whether it can split its taps, and take an identity. The tests for those cost the kernels for
  /// many rows from 4% to a tenth of their speed, so they do without.
  constexpr bool is_general() const { return tile_rows == 128; }

  /// The warps that hold a share of a tile's result.
  constexpr int warps_per_tile() const {
    if (kernel == Kernel::kResident) return 1;
    return kernel == Kernel::kHopper ? 8 : warps;
  }

  constexpr int step_weight_bytes() const {
    return tile_columns * step_bytes * (has_tails ? 2 : 1);
  }

  constexpr bool is_compiled_for(int element_bytes) const {
    return has_tails ? element_bytes == 4 : element_bytes <= max_element_bytes;
  }

  /// Dynamic shared memory.
  constexpr int64_t shared_bytes(int taps) const {
    constexpr int kSwizzleAlignment = 1024;
    if (kernel == Kernel::kResident) return int64_t{taps} * step_weight_bytes();
    if (kernel == Kernel::kStreamed) return int64_t{depth} * step_weight_bytes();
    return int64_t{depth} * (tile_rows * step_bytes + step_weight_bytes()) + kSwizzleAlignment +
           kSignalBytes;
  }
};

inline constexpr auto kGemmConfigs = [] {
  using enum GemmConfig::Kernel;
  return std::to_array<GemmConfig>({
      // kernel, rows, columns, step bytes, depth, warps, element bytes, tails
      {kResident, 32, 16, 32, 6, 16},           {kResident, 32, 32, 32, 3, 20},
      {kResident, 32, 32, 64, 3, 16},           {kResident, 32, 64, 64, 2, 16},
      {kResident, 32, 64, 128, 2, 12},          {kStreamed, 128, 32, 64, 2, 4, 8},
      {kStreamed, 128, 64, 64, 2, 4, 4},        {kStreamed, 128, 64, 128, 2, 4},
      {kStreamed, 128, 128, 64, 2, 4},          {kStreamed, 128, 128, 128, 2, 4},
      {kStreamed, 128, 96, 64, 2, 4},           {kHopper, 128, 64, 128, 8, 12, 4},
      {kHopper, 256, 64, 128, 5, 12},           {kHopper, 256, 96, 128, 5, 12},
      {kHopper, 128, 128, 128, 7, 12, 4},       {kHopper, 256, 128, 128, 4, 12},
      {kHopper, 128, 256, 128, 4, 12, 4},       {kHopper, 128, 64, 128, 7, 12, 4, true},
      {kHopper, 128, 128, 128, 4, 12, 4, true},
  });
}();

inline constexpr std::array kGemmSplits{2, 3, 4, 6, 8};

inline std::ostream& operator<<(std::ostream& out, const GemmConfig& config) {
  constexpr std::array kNames{"resident", "streamed", "hopper"};
  return out << kNames.at(static_cast<size_t>(config.kernel)) << ' ' << config.tile_rows << 'x'
             << config.tile_columns << ", " << config.depth << " steps of " << config.step_bytes
             << " B, " << config.warps << " warps, " << config.splits << " splits";
}

}  // namespace hotlayers::gpu
