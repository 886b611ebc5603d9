#pragma once

#include <hotlayers/context.h>

#include "ops/lstm/previous_outputs.h"

// A narrow layer's weight gradients are bound by their launches, and by reading the gates'
// gradients. So on a GPU one kernel finds those of weight_hh, weight_ih and the biases together,
// and reads the previous outputs where they lie. A second one adds up its partial sums.

namespace hotlayers::lstm_detail {

/// A block sums one square tile of [gates][outputs, then inputs], over one split of the rows.
struct FusedGradsPlan {
  /// For a window of so many `rows`.
  FusedGradsPlan(const Problem& problem, int layer, int64_t rows);

  static bool pays(const Problem& problem, int layer);

  /// A tile, and then the sum of each of its gates.
  HOTLAYERS_HOST_DEVICE int block_sums() const { return tile * (tile + 1); }
  /// Of all the directions.
  HOTLAYERS_HOST_DEVICE int tiles() const { return directions * gate_tiles * column_tiles; }
  int64_t block_bytes() const { return int64_t{block_sums()} * size_of(DType::kFloat32); }
  int64_t partial_bytes() const { return block_bytes() * tiles() * splits; }

  int directions, gates, outputs, inputs;
  int tile, gate_tiles, column_tiles;
  int splits = 0, split_rows = 0;
};

struct FusedGradsTask {
  /// Its `to` is not used.
  PreviousOutputs previous;
  /// The window's [rows][D][gates] and [rows][inputs].
  const void *gate_grads, *input;
  /// Wide [D][gates][PreviousOutputs::width] and [D][gates][inputs].
  void *recurrent_grads, *input_grads;
  /// Whether it adds to them.
  bool accumulates;
  void* partials;
};

/// Whether the previous outputs are evenly spaced rows, which can be copied 16 bytes at a time.
bool are_evenly_spaced(const PreviousOutputs& previous);

void fused_weight_grads(const Context& context, const FusedGradsPlan& plan,
                        const FusedGradsTask& task);

}  // namespace hotlayers::lstm_detail
