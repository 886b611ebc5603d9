#pragma once

#include <algorithm>
#include <cstdint>

#include "core/device.h"
#include "gpu/cost_table.h"

// Ranks the kernels that sparse and dense convolution share, by the card's measured costs.

namespace hotlayers::gpu {

inline size_t index_of(const GemmConfig& config) {
  return std::ranges::find(kGemmConfigs, config.unsplit()) - kGemmConfigs.begin();
}

inline size_t index_of(const WeightGradConfig& config) {
  return std::ranges::find(kWeightGradConfigs, config) - kWeightGradConfigs.begin();
}

inline const Costs& costs_of(const DeviceFacts& device) {
  const auto* own = std::ranges::find(kCosts, device.architecture, &Costs::architecture);
  return own == kCosts.end() ? kCosts.front() : *own;
}

/// For a config of kStreamed, and rows of `input_bytes`.
inline double streamed_cost(const GemmConfig& config, int64_t rows, int input_bytes, int columns,
                            const DeviceFacts& device) {
  const auto tiles = static_cast<double>(ceil_div(rows, config.tile_rows) *
                                         ceil_div(columns, config.tile_columns));
  // The costs are those of a full card. With fewer tiles, the time is that of the dearest one.
  const double rounds = std::max(1.0, 0.2 * tiles / device.multiprocessors);
  return rounds * ceil_div(input_bytes, config.step_bytes) *
         costs_of(device).step.at(index_of(config));
}

/// For a config that lists its pairs.
inline double weight_grad_cost(const WeightGradConfig& config, int64_t tiles,
                               const DeviceFacts& device) {
  return static_cast<double>(tiles) * costs_of(device).weight_grad_tile.at(index_of(config));
}

}  // namespace hotlayers::gpu
