#pragma once

#include <hotlayers/context.h>

#include <optional>
#include <vector>

#include "core/workspace.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/recurrent_sums.h"
#include "ops/lstm/time_loop.h"
#include "ops/lstm/weight_grads.h"

namespace hotlayers::lstm_detail {

/// The workspace of a backward pass.
struct BackwardBuffers {
  /// What a layer in flight has of its own. Its rows are those of one window, so layers that
  /// overlap need less of them than one that runs alone.
  struct Slot {
    LoopWeights weights;
    InputWeights input_weights;
    void *gate_grads, *unprojected, *projected_grads;
  };

  BackwardBuffers(Arena& arena, const Context& context, const Problem& problem,
                  const LoopChoice& choice, bool has_weight_grads);

  int32_t* lengths;
  PackedStates initial_hidden, hidden_grad, cell_grad;
  TimeLoop loop;
  /// A loop in both directions has no windows. If its gates are recomputed, the products before and
  /// after it may take these in turn, for their smaller operands.
  std::vector<Window> chunks;
  /// Whether a layer's input weights and all its wide gradients are too much to hold at once.
  bool is_lean;
  /// Whether its input weights are then packed last. Recomputed gates need them first.
  bool defers_input_weights;
  WeightGrads weight_grads;
  std::vector<Slot> slots;
  /// A window has `widest` elements for each of its rows. They hold in turn a layer's previous
  /// outputs, its input, and its input gradient.
  int widest;
  void* operands = nullptr;
  /// Whether all windows take the same operands in turn.
  bool windows_share_operands;
  /// The output gradients that are not the caller's, with `grads_width` elements for each row of
  /// any window. Unless windows share the operands, these are the operands.
  int grads_width;
  void* output_grads = nullptr;
  RecurrentSums recurrent_sums;
  /// The last layer's, packed, if padding is skipped.
  void* outputs = nullptr;
};

/// As `choose_loop`, but it keeps these buffers within the budget where that costs little time.
LoopChoice choose_backward_loop(const Context& context, const Problem& problem,
                                const std::optional<Target>& target,
                                const std::optional<Config>& forced = {});

}  // namespace hotlayers::lstm_detail
