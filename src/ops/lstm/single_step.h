#pragma once

#include <hotlayers/lstm.h>

#include <array>
#include <span>

#include "ops/lstm/cell.h"
#include "ops/lstm/problem.h"
#include "ops/lstm/transfers.h"

// A stream's call of one step uses each weight once, so packing them would cost more than the step.
// This path reads the weights and the state where they lie, and writes the results where they go.

namespace hotlayers::lstm_detail {

/// Rows of `depth` elements, and the weights that multiply them. Both are rounded to the input's
/// type first if they are wide, as packing would round them.
struct Factors {
  Buffer rows, weights;
  int depth;
  /// Whether every row starts at a multiple of 16 bytes.
  bool are_aligned;

  bool suit_gemm() const { return are_aligned && !rows.wide && !weights.wide; }
};

/// One layer's step. Every matrix is the caller's, and contiguous.
struct SingleStep {
  int batch, units;
  Factors input, hidden;
  /// The cell state, or a GRU's hidden state again.
  Buffer state;
  /// The biases may be null.
  Buffer input_bias, recurrent_bias;
  /// All but the first may be null. Only the last layer has an output.
  Buffer next_hidden, next_cell, output;
  /// Its parts are null if there is no reserve.
  Reserved kept;

  bool suits_gemm() const { return input.suit_gemm() && hidden.suit_gemm(); }

  /// Updates one cell from its products, which come by gate in the weights' order.
  template <CellKind kKind, class Numerics, class Real = typename Numerics::Real>
  HOTLAYERS_HOST_DEVICE void finish(int sequence, int unit, std::array<Real, kGates> of_input,
                                    std::array<Real, kGates> of_hidden) const {
    using T = typename Numerics::Element;
    add_bias<kKind, T>(input_bias, unit, of_input);
    add_bias<kKind, T>(recurrent_bias, unit, of_hidden);
    if constexpr (kKind == CellKind::kGru)
      of_hidden = {of_hidden[0], of_hidden[1], 0, of_hidden[2]};
    const Gates<Real> sums{of_input[0] + of_hidden[0], of_input[1] + of_hidden[1],
                           of_input[2] + of_hidden[2], of_input[3] + of_hidden[3]};

    const int64_t index = int64_t{sequence} * units + unit;
    const Real previous = state.load<T, Real>(index);
    const CellOf<kKind, Numerics> cell(sums, previous);
    next_hidden.store<T>(index, cell.hidden());
    next_cell.store<T>(index, cell.state());
    output.store<T>(index, cell.hidden());
    if (kept.gates == nullptr) return;

    const int padded = round_up(units, kVectorWidth);
    keep<T>(int64_t{sequence} * padded + unit, sums, previous, cell.hidden());
    // The last unit also clears the padding of the reserve's rows.
    for (int rest = units; unit == units - 1 && rest < padded; ++rest) {
      keep<T, Real>(int64_t{sequence} * padded + rest, {}, 0, 0);
    }
  }

  /// It branches once for all the gates, so that their loads overlap.
  template <CellKind kKind, class T, class Real>
  HOTLAYERS_HOST_DEVICE void add_bias(Buffer bias, int unit, std::array<Real, kGates>& sums) const {
    const auto add = [&](const auto* values) {
      for (int gate = 0; gate < gates_of(kKind); ++gate) {
        sums[gate] += static_cast<Real>(values[gate * units + unit]);
      }
    };
    if (bias.data == nullptr) return;
    bias.wide ? add(static_cast<Real*>(bias.data)) : add(static_cast<T*>(bias.data));
  }

  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void keep(int64_t index, const Gates<Real>& sums, Real previous,
                                  Real result) const {
    static_cast<Gates<T>*>(kept.gates)[index] = sums.template as<T>();
    Buffer{kept.cells}.store<T>(index, previous);
    Buffer{kept.outputs}.store<T>(index, result);
  }
};

/// Finishes a step whose two products have been made: wide [B][gates][units].
template <CellKind kKind>
struct FinishSingleStep {
  SingleStep step;
  void *of_input, *of_hidden;

  int64_t count() const { return int64_t{step.batch} * step.units; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Real = typename Numerics::Real;
    const auto sequence = static_cast<int>(index / step.units);
    const auto unit = static_cast<int>(index % step.units);
    const auto load = [&](const void* products) {
      std::array<Real, kGates> sums{};
      for (int gate = 0; gate < gates_of(kKind); ++gate) {
        const int64_t row = int64_t{sequence} * gates_of(kKind) + gate;
        sums[gate] = static_cast<const Real*>(products)[row * step.units + unit];
      }
      return sums;
    };
    step.finish<kKind, Numerics>(sequence, unit, load(of_input), load(of_hidden));
  }
};

/// Whether the checked call is one step from a given state, with tensors that this path can take.
bool is_single_step(const Context& context, const Problem& problem, const LstmArgs& args,
                    std::span<const Weights> weights);

/// It depends on the sizes alone, and not on the steps.
size_t single_step_workspace(const Context& context, const Problem& problem);
void run_single_step(const Context& context, const Problem& problem, const LstmArgs& args,
                     std::span<const Weights> weights);

/// The whole step in one kernel, for factors of any kind. `next_hidden` must not be the rows of
/// `hidden`.
void step_in_warps(const Context& context, const Problem& problem, const SingleStep& step);

}  // namespace hotlayers::lstm_detail
