#pragma once

#include <hotlayers/lstm.h>

#include <array>
#include <optional>
#include <span>

#include "ops/lstm/cell.h"
#include "ops/lstm/problem.h"
#include "ops/lstm/transfers.h"
#include "ops/lstm/tuning.h"

// A stream's call of one step uses each weight once, so packing them would cost more than the step.
// This path reads the weights and the state where they lie, and writes the results where they go.

namespace hotlayers::lstm_detail {

/// Contiguous rows, of the caller's or of ours. One that is absent has no columns.
struct Matrix {
  Buffer buffer{};
  int columns = 0;
  int64_t stride = 0;
  /// Whether each row starts at a multiple of 16 bytes, and is a multiple of 16 in the input's
  /// type.
  bool is_aligned = true;

  bool suits_gemm() const { return is_aligned && !buffer.wide && stride >= columns; }

  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE Real load(int row, int column) const {
    return column < columns ? buffer.load<T, Real>(row * stride + column) : 0;
  }
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void store(int row, int column, Real value) const {
    if (column < columns) buffer.store<T>(row * stride + column, value);
  }
};

/// A row for each sequence, and the weights that multiply it. Both are rounded to the input's type
/// first if they are wide, as packing would round them.
struct Factors {
  Matrix rows, weights;
  /// The sum that a GRU's weights lack. See GruCell.
  int gap = kGates;

  /// The block of the weights' rows that gives a sum.
  HOTLAYERS_HOST_DEVICE int gate_of(int sum) const { return sum >= gap ? sum - 1 : sum; }
};

/// Where one direction of one layer leaves its hidden state.
struct SingleOutputs {
  /// Null if every sequence takes the step.
  const int32_t* lengths;
  Matrix hidden, next_hidden, output;

  HOTLAYERS_HOST_DEVICE bool is_active(int sequence) const {
    return lengths == nullptr || lengths[sequence] > 0;
  }

  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void emit(int sequence, int unit, Real value) const {
    const bool active = is_active(sequence);
    next_hidden.store<T>(sequence, unit, active ? value : hidden.load<T, Real>(sequence, unit));
    output.store<T>(sequence, unit, active ? value : Real{0});
  }
};

/// Work on the sums of products, which come `kRows` for each of `width` units of each sequence.
/// `finish` also visits the units that pad a buffer of ours, whose sums mean nothing.
template <int kSums, int kFactors>
struct SingleWork {
  static constexpr int kRows = kSums;

  int batch, width;
  std::array<Factors, kFactors> factors;
  SingleOutputs outputs;

  HOTLAYERS_HOST_DEVICE int padded_width() const { return round_up(width, kVectorWidth); }
};

/// Its factors are the hidden state, and each direction's part of the input.
struct SingleCells : SingleWork<kGates, 3> {
  bool is_gru;
  /// The cell state, or a GRU's hidden state again.
  Matrix state, next_cell;
  /// Those of the first two factors.
  std::array<Buffer, 2> biases;
  /// For the backward pass, and for a projection. They may be absent.
  Matrix kept_gates, kept_cells, unprojected;

  template <class Numerics, class Real>
  HOTLAYERS_HOST_DEVICE void finish(int sequence, int unit, std::array<Real, kGates> sums) const {
    using T = typename Numerics::Element;
    const Real previous = state.load<T, Real>(sequence, unit);
    Real next = 0;
    Real hidden = 0;
    if (unit < width) {
      add_bias<T>(0, unit, sums);
      add_bias<T>(1, unit, sums);
      const auto take = [&](const auto& cell) { next = cell.state(), hidden = cell.hidden(); };
      const Gates<Real> gates{sums[0], sums[1], sums[2], sums[3]};
      is_gru ? take(GruCell<Numerics>(gates, previous)) : take(LstmCell<Numerics>(gates, previous));
    }
    next_cell.store<T>(sequence, unit, outputs.is_active(sequence) ? next : previous);
    unprojected.columns > 0 ? unprojected.store<T>(sequence, unit, hidden)
                            : outputs.emit<T>(sequence, unit, hidden);
    if (kept_cells.columns == 0) return;
    kept_cells.store<T>(sequence, unit, previous);
    for (int sum = 0; sum < kGates; ++sum) {
      kept_gates.store<T>(sequence, unit * kGates + sum, unit < width ? sums[sum] : 0);
    }
  }

  /// It branches once for all the gates, so that their loads overlap.
  template <class T, class Real>
  HOTLAYERS_HOST_DEVICE void add_bias(int which, int unit, std::array<Real, kGates>& sums) const {
    const auto add = [&](const auto* values) {
      for (int sum = 0; sum < kGates; ++sum) {
        const auto value = static_cast<Real>(values[factors[which].gate_of(sum) * width + unit]);
        sums[sum] += sum == factors[which].gap ? 0 : value;
      }
    };
    const Buffer bias = biases[which];
    if (bias.data == nullptr) return;
    bias.wide ? add(static_cast<Real*>(bias.data)) : add(static_cast<T*>(bias.data));
  }
};

struct SingleProjection : SingleWork<1, 1> {
  template <class Numerics, class Real>
  HOTLAYERS_HOST_DEVICE void finish(int sequence, int unit, std::array<Real, 1> sums) const {
    outputs.emit<typename Numerics::Element>(sequence, unit, unit < width ? sums[0] : Real{0});
  }
};

/// Finishes work whose products have been made. They are wide, and in the order of the weights'
/// rows. The first factor has a matrix of them, and the others share a second.
template <class Work>
struct FinishProducts {
  Work work;
  std::array<Matrix, 2> products;

  int64_t count() const { return int64_t{work.batch} * work.padded_width(); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Real = typename Numerics::Real;
    const auto sequence = static_cast<int>(index / work.padded_width());
    const auto unit = static_cast<int>(index % work.padded_width());
    std::array<Real, Work::kRows> sums{};
    for (size_t which = 0; which < std::min(products.size(), work.factors.size()); ++which) {
      const Factors& factors = work.factors[which];
      for (int sum = 0; sum < Work::kRows; ++sum) {
        const Real product = products[which].template load<Real, Real>(
            sequence, factors.gate_of(sum) * work.width + unit);
        sums[sum] += sum == factors.gap ? 0 : product;
      }
    }
    work.template finish<Numerics>(sequence, unit, sums);
  }
};

/// How to run the checked call, if it is one step and this path is to take it.
std::optional<StepConfig> plan_single_step(const Context& context, const Problem& problem,
                                           const LstmArgs& args, std::span<const Weights> weights);

/// It depends on the sizes alone, and not on the steps.
size_t single_step_workspace(const Context& context, const Problem& problem);
void run_single_step(const Context& context, const Problem& problem, const LstmArgs& args,
                     std::span<const Weights> weights, const StepConfig& config);

/// The products and their work in one kernel. No factor may lie where a result goes.
template <class Work>
void step_in_tiles(const Context& context, DType dtype, const Work& work, int groups);

}  // namespace hotlayers::lstm_detail
