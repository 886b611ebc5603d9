#pragma once

#include <hotlayers/context.h>

#include <array>

#include "core/workspace.h"
#include "ops/lstm/recurrence.h"
#include "ops/lstm/row_products.h"

namespace hotlayers::lstm_detail {

/// Turns a layer with a projection into one without, which a persistent kernel can run.
///
/// A step multiplies the hidden state by weight_hr, and the next one multiplies that by weight_hh.
/// Their product serves as the recurrent weights of a plain layer. That has more arithmetic, but
/// one exchange a step in place of two. All steps are then projected at once, after the loop.
class FoldedProjection {
 public:
  /// For up to `overlap` layers in flight, which take at most so many `rows` at a time.
  FoldedProjection(Arena& arena, const RowProducts& products, const Problem& problem, Pass pass,
                   int overlap, int64_t rows);

  /// Makes the plain layer's weights, for all the windows of `layer`.
  void fold(const Context& context, const Recurrence& layer) const;
  /// Returns the plain layer, whose loop must run before `finish`. Together they do all that the
  /// loop of `layer` would, which may be a window.
  Recurrence begin(const Context& context, const Recurrence& layer) const;
  void finish(const Context& context, const Recurrence& layer) const;

 private:
  enum class Result { kNarrow, kWide };

  void begin_forward(const Context& context, const Recurrence& layer) const;
  void begin_backward(const Context& context, const Recurrence& layer) const;
  /// The plain layer's outputs, or their gradient.
  void* unprojected_of(const Recurrence& layer) const;
  /// c = a b for each direction, of weights or states.
  void multiply(const Context& context, const Recurrence& layer, const GemmOperand& a,
                const GemmOperand& b, const GemmOperand& c, Result result = Result::kNarrow) const;

  RowProducts products_;
  Pass pass_;
  int64_t rows_;
  /// Each plain layer's recurrent weights, and its wide hidden states.
  std::array<void*, kMaxOverlap> weights_{}, hidden_states_{};
  /// [rows][D][outputs]: the outputs, or the gradients that each step passes back.
  void* projected_;
  /// See `unprojected_of`.
  void* unprojected_ = nullptr;
  /// For the forward pass: the initial state in the input's type, and its wide share of the gates.
  void *initial_ = nullptr, *initial_sums_ = nullptr;
};

}  // namespace hotlayers::lstm_detail
