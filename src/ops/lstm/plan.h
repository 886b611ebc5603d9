#pragma once

#include <iosfwd>

#include "core/device.h"
#include "ops/lstm/recurrence.h"

// A persistent kernel keeps a layer's recurrent weights on chip for all the steps. A *team* of
// blocks shares them out by unit, and takes some sequences of one direction through time. Each
// step, every block needs all that its team computed in the step before.

namespace hotlayers::recurrent {

/// How far a team reaches.
enum class Scope { kStepwise, kBlock, kCluster, kGrid };

struct Config {
  Scope scope = Scope::kStepwise;
  /// Of a block: 16, 32, 64 or 128.
  int units = 0;
  /// A team has `tiles` tiles of `columns` sequences. It works on one while the others travel.
  int columns = 0, tiles = 0;
};

std::ostream& operator<<(std::ostream& out, const Config& config);

inline constexpr int kThreads = 256;
inline constexpr int kWarps = 8;
/// The shape of a tensor-core product.
inline constexpr int kWarpUnits = 16;
inline constexpr int kMaxColumns = 8;
inline constexpr int kMaxTiles = 8;
/// The cells of a tile that one thread may update.
inline constexpr int kMaxRounds = 2;
/// A warp multiplies a *slice* at a time: four products, whose weights take 16 registers. Those
/// past this many lie in shared memory.
inline constexpr int kRegisterSlices = 8;
inline constexpr int kRingSlots = 32;

/// What a thread knows of a sequence between its steps. In the backward pass, the gradients.
struct CellState {
  float hidden, cell;
  /// Negative where there is no cell.
  int length;
};

/// All that follows from a config, for a problem with at least one sequence.
struct Plan : Config {
  Plan(const Problem& problem, Pass pass, const Config& config, const DeviceFacts& device);

  bool fits(const DeviceFacts& device) const;
  int64_t ring_bytes() const;

  Pass pass;
  /// Of a team.
  int blocks;
  int teams, resident_teams;
  /// A block's warps split the product's depth into `parts`, each of `slices`.
  int parts, slices;
  int rounds;

  /// What a team computes for one sequence in one step, and its stride in shared memory.
  int vector_bytes, vector_stride;
  /// From one column's partial sums to the next one's, in units.
  int sums_stride;
  int sums_bytes;
  /// Shared memory holds barriers, vectors, two buffers of sums, states, and weights.
  int vectors_at, sums_at, states_at, weights_at, shared_bytes;
};

}  // namespace hotlayers::recurrent
