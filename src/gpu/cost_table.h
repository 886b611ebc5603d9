#pragma once

#include <array>

#include "gpu/gather_gemm/config.h"
#include "gpu/weight_grad/config.h"

namespace hotlayers::gpu {

/// What each compiled kernel was measured to cost on one architecture. Only the ratios in a list
/// matter, and a kernel that the card cannot run, or that other rules choose, has 0.
struct Costs {
  int architecture;
  /// A step of a tile, in the order of kGemmConfigs.
  std::array<double, kGemmConfigs.size()> step;
  /// A tile of the weight gradient, in the order of kWeightGradConfigs.
  std::array<double, kWeightGradConfigs.size()> weight_grad_tile;
};

/// scripts/fit_costs.py writes the row of the card that it runs on. The first row also serves the
/// architectures that have none.
// clang-format off
inline constexpr std::array kCosts{
    Costs{90, {0, 0, 0, 0, 0, 6.66, 11.1, 18, 18.9, 32.5, 16.9},
          {15.6, 26.2, 25.3, 35.5, 39.5, 53.2, 75.7, 72.7, 33.8, 67}},
};
// clang-format on

}  // namespace hotlayers::gpu
