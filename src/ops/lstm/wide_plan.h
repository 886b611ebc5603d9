#pragma once

#include <array>

#include "ops/lstm/plan.h"

// The forward pass of a large batch in 16 bits is bound by its products and cells, and not by the
// exchange. On sm_90 it has a persistent kernel of its own, whose tiles are several times as wide.

namespace hotlayers::lstm_detail {

inline constexpr std::array kWideColumns{16, 24, 32};
inline constexpr int kWideTiles = 2;
/// A warpgroup's product has 64 rows: the gates of 16 units.
inline constexpr int kWarpgroupUnits = 16;
inline constexpr int kMaxWarpgroups = 4;

/// All that follows from a config of Scope::kWideCluster.
struct WidePlan : Config {
  /// The product takes this much of the depth at a time.
  static constexpr int kDepthStep = 32;
  static constexpr int kBarrierBytes = 128;

  WidePlan(const Problem& problem, const Config& config)
      : Config(config),
        blocks(ceil_div(problem.units, units)),
        teams(problem.directions * ceil_div(problem.batch, columns * tiles)),
        depth(round_up(problem.units, kDepthStep)),
        buffer_bytes(std::max(depth, blocks * units) * columns * 2),
        weights_at(kBarrierBytes + 2 * tiles * buffer_bytes) {}

  int64_t shared_bytes() const { return weights_at + int64_t{kGates} * units * depth * 2; }

  /// The blocks of a team.
  int blocks;
  int teams, depth;
  /// The size of a tile's vectors.
  int buffer_bytes;
  /// Shared memory holds barriers, two buffers for each tile, and the weights.
  int weights_at;
};

}  // namespace hotlayers::lstm_detail
