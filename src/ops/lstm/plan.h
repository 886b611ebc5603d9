#pragma once

#include <iosfwd>

#include "core/device.h"
#include "ops/lstm/recurrence.h"

// A persistent kernel keeps a layer's recurrent weights on chip for all the steps. A *team* of
// blocks shares them out by unit, and takes some sequences of one direction through time. Each
// step, every block needs all that its team computed in the step before.

namespace hotlayers::lstm_detail {

/// How far a team reaches.
enum class Scope { kStepwise, kBlock, kCluster, kGrid };

/// What multiplies the steps of the stepwise path, which has no teams.
enum class Stepper {
  /// cuBLAS or Eigen, with a launch for the cells after each product.
  kGemm,
  /// One launch for all the steps of a few sequences. See cooperative_steps.cu.
  kCooperative,
  /// One launch for each step of many sequences, on sm_90. See fused_step_hopper.cu.
  kFused
};

struct Config {
  Scope scope = Scope::kStepwise;
  /// The units of a block: 16, 32, 64 or 128.
  int units = 0;
  /// A team has `tiles` tiles of `columns` sequences. It works on one while the others travel.
  int columns = 0, tiles = 0;
  /// Whether a projection is folded into the recurrent weights, which a persistent kernel needs.
  bool folds = false;
  /// This many layers run at once, each a *window* of steps behind the one that feeds it. A
  /// pass may have windows for their smaller buffers alone, and a packed batch's then have that
  /// share of its rows. In both directions, they cut only the products. 0 is no window.
  int overlap = 1, window = 0;
  /// Whether the device sorts the sequences and lists their real rows, for a padded batch whose
  /// layers do not overlap. See RowProducts.
  bool gathers = false;
  /// Whether the warps that multiply also update the cells. See warp_loop.cuh.
  bool in_warps = false;
  /// Its kernel takes `columns` sequences at a time, and a fused one `units` of their units.
  Stepper stepper = Stepper::kGemm;
  /// The blocks of a cluster that split the depth of a fused step.
  int splits = 1;
};

std::ostream& operator<<(std::ostream& out, const Config& config);

struct Target {
  DeviceFacts device;
  bool allow_tf32 = false;
  bool portable = false;

  /// Whether each product takes three, to give float32's accuracy.
  bool is_exact(DType dtype) const { return dtype == DType::kFloat32 && !allow_tf32; }
};

inline constexpr int kProductWarps = 8;
inline constexpr int kProductThreads = 32 * kProductWarps;
inline constexpr int kMaxCellThreads = 128;
/// The cells of a tile that one thread may update.
inline constexpr int kMaxWidth = 4;
/// The shape of a tensor-core product.
inline constexpr int kWarpUnits = 16;
inline constexpr int kMaxColumns = 8;
inline constexpr int kMaxTiles = 6;
inline constexpr int kRingSlots = 32;
/// What the cell warps keep of a tile's sequences. At least four threads have the same one.
inline constexpr int kSequenceEntries = kMaxCellThreads / (kWarpUnits / kMaxWidth);

/// A warp multiplies a *slice* at a time: four products, whose weights take 16 registers. With more
/// than this many, the last of them and the rest are *spilled* to shared memory.
constexpr int register_slices(bool exact) { return exact ? 6 : 8; }
/// The further slices that a warp holds in registers that the cell warps have given up.
inline constexpr int kTradedSlices = 2;

/// The most slices of a layer whose cells are in the warps of one block. A cluster takes twice
/// that.
inline constexpr int kMaxWarpSlices = register_slices(false);

/// All that follows from a config, for a problem with at least one sequence.
struct Plan : Config {
  Plan(const Problem& problem, Pass pass, const Config& config, const Target& target);

  bool fits(const DeviceFacts& device) const;
  int64_t ring_bytes() const;

  Pass pass;
  /// The blocks of a team.
  int blocks;
  /// Of one layer.
  int teams, resident_teams;
  /// A block's product warps split the depth into `parts`, each of `slices`.
  int parts, slices, spilled_slices;
  /// Whether the cell warps give registers to the product warps. That needs sm_90, which a cluster
  /// implies. It slows the cells, and gained nothing in exact float32.
  bool trades_registers;
  /// The neighbouring units that a thread of a cell warp updates.
  int width;
  int threads;

  /// What a team computes for one sequence in one step, and its stride in shared memory.
  int vector_bytes, vector_stride;
  /// The size of a tile's vectors.
  int buffer_bytes;
  /// From one column's partial sums to the next one's, in units.
  int sums_stride;
  int sums_bytes;
  /// Shared memory holds barriers, vectors, two buffers of sums, states, sequences and weights.
  int vectors_at, sums_at, states_at, sequences_at, weights_at, shared_bytes;
};

/// The most layers that may overlap, for any number of steps and sequences.
int most_overlap(const Problem& problem);

/// A bound on the ring of any forward plan, for this problem or a smaller one.
int64_t most_ring_bytes(const Problem& problem, const DeviceFacts& device);

}  // namespace hotlayers::lstm_detail
