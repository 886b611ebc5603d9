#pragma once

#include "ops/lstm/plan.h"

// The shapes and the memory of each Stepper.

namespace hotlayers::lstm_detail {

/// The product of a backward step is deep, and has few results. In float32, cuBLAS splits its depth
/// only with 32 MiB of workspace. So it is given so many parts of the depth as a batch.
int backward_step_parts(const Problem& problem);

/// A cooperative block has a thread for the length of each sequence.
inline constexpr int kMostCooperativeSequences = kProductThreads;
/// The sequences that it may take at once.
inline constexpr std::array kCooperativeColumns{kMaxColumns, 4 * kMaxColumns};
inline constexpr int kMostParts = 16;

/// How a cooperative kernel's blocks share out a product. A *task* is 16 units of one direction,
/// over one part of the depth.
struct Tiling {
  /// A unit has `rows` rows of weights, each of so many packets.
  int units = 0, rows = 0, packets = 0;
  /// Each part has so many trips.
  int parts = 0, trips = 0;
  int tasks = 0;
  /// A block holds the weights of its first so many trips in shared memory, from `held_at` on.
  int held = 0, held_at = 0;

  int trip_bytes() const { return kWarpUnits * rows * 64; }
};

struct CooperativePlan {
  CooperativePlan(const Problem& problem, Pass pass, int columns, const DeviceFacts& device);

  /// The product whose sums go straight to the cells, and the one whose depth is split among
  /// blocks. Without a projection, the forward pass has only the first, and the backward pass only
  /// the second.
  Tiling whole, split;
  int columns, blocks, shared_bytes;
};

/// What a cluster of a fused step takes, and how many blocks split its depth.
struct FusedTile {
  int columns, units, splits;

  static FusedTile of(const Config& config) {
    return {config.columns, config.units, config.splits};
  }
  bool operator==(const FusedTile&) const = default;
};

/// A unit of the forward pass has a row of weights for each gate, and a quarter of the depth.
inline constexpr std::array<FusedTile, 4> kForwardTiles{
    {{64, 32, 1}, {64, 32, 2}, {128, 32, 1}, {128, 32, 2}}};
inline constexpr std::array<FusedTile, 4> kBackwardTiles{
    {{64, 32, 2}, {64, 64, 1}, {64, 64, 2}, {64, 64, 4}}};

}  // namespace hotlayers::lstm_detail
