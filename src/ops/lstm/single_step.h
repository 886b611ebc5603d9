#pragma once

#include <hotlayers/lstm.h>

#include <array>
#include <optional>
#include <span>

#include "ops/lstm/cell.h"
#include "ops/lstm/matrix.h"
#include "ops/lstm/problem.h"
#include "ops/lstm/step_tuning.h"

// A stream's call of one step uses each weight once, so packing them would cost more than the step.
// This path reads the weights and the state where they lie, and writes the results where they go.

namespace hotlayers::lstm_detail {

/// A row for each sequence, and the weights that multiply it. Both are rounded to the input's type
/// first if they are wide, as packing would round them. With wide weights, cuBLAS rounds both to
/// TF32 instead.
struct Factors {
  Matrix rows, weights;
  /// The sum that a GRU's weights lack. See GruCell.
  int gap = kGates;
};

/// Where one direction of one layer leaves its hidden state.
struct SingleOutputs {
  /// Null if every sequence takes the step.
  const int32_t* lengths;
  Matrix hidden, next_hidden, output;

  HOTLAYERS_HOST_DEVICE bool is_active(int sequence) const {
    return lengths == nullptr || lengths[sequence] > 0;
  }

  template <class T, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void emit(int sequence, int unit,
                                  const AlignedVector<Real, kWidth>& values) const {
    const bool active = is_active(sequence);
    next_hidden.store<T>(sequence, unit,
                         active ? values : hidden.load<T, Real, kWidth>(sequence, unit));
    output.store<T>(sequence, unit, active ? values : AlignedVector<Real, kWidth>{});
  }
};

/// The neighbouring units that a thread finishes together, if the batch is large.
inline constexpr int kStepWidth = 4;

/// Work on the sums of products, which come `kRows` for each of `width` units of each sequence.
/// `finish` also visits the units that pad a buffer of ours, whose sums mean nothing.
template <int kSums, int kFactors>
struct SingleWork {
  static constexpr int kRows = kSums;

  int batch, width;
  std::array<Factors, kFactors> factors;
  SingleOutputs outputs;

  HOTLAYERS_HOST_DEVICE int padded_width() const { return round_up(width, kVectorWidth); }

  /// Adds a row that is in the order of these weights' rows. All its loads come first, so that they
  /// overlap.
  template <class Stored, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void add_sums(
      const Matrix& matrix, int row, const Factors& order, int unit,
      std::array<AlignedVector<Real, kWidth>, size_t{kRows}>& sums) const {
    std::array<AlignedVector<Stored, kWidth>, kRows> values;
    for (int sum = 0; sum < kRows; ++sum) {
      values[sum] = matrix.read<Stored, kWidth>(row, gate_of(sum, order.gap) * width + unit);
    }
    for (int sum = 0; sum < kRows; ++sum) {
      if (sum != order.gap) sums[sum] = sums[sum] + values[sum].template as<Real>();
    }
  }
};

/// Its factors are the hidden state, and each direction's part of the input.
struct SingleCells : SingleWork<kGates, 3> {
  bool is_gru;
  /// The cell state, or a GRU's hidden state again.
  Matrix state, next_cell;
  /// Those of the first two factors.
  std::array<Matrix, 2> biases;
  /// For the backward pass, and for a projection. They may be absent.
  Matrix kept_gates, kept_cells, unprojected;

  template <class Numerics, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void finish(int sequence, int unit,
                                    std::array<AlignedVector<Real, kWidth>, kGates> sums) const {
    using T = typename Numerics::Element;
    const auto previous = state.load<T, Real, kWidth>(sequence, unit);
    add_bias<T>(0, unit, sums);
    add_bias<T>(1, unit, sums);
    std::array<Gates<Real>, kWidth> gates;
    for (int i = 0; i < kWidth; ++i) {
      gates[i] = unit + i < width ? Gates<Real>{sums[0][i], sums[1][i], sums[2][i], sums[3][i]}
                                  : Gates<Real>{};
    }
    // Both cells make zeros of zeros, so the padding stays zero.
    const auto [next, hidden] = is_gru ? update<GruCell<Numerics>>(gates, previous)
                                       : update<LstmCell<Numerics>>(gates, previous);
    next_cell.store<T>(sequence, unit, outputs.is_active(sequence) ? next : previous);
    unprojected.columns > 0 ? unprojected.store<T>(sequence, unit, hidden)
                            : outputs.emit<T>(sequence, unit, hidden);
    if (kept_cells.columns == 0) return;
    kept_cells.store<T>(sequence, unit, previous);
    for (int i = 0; i < kWidth; ++i) {
      const auto [input, forget, candidate, output] = gates[i];
      kept_gates.store<T>(sequence, (unit + i) * kGates,
                          AlignedVector<Real, kGates>{{input, forget, candidate, output}});
    }
  }

  /// Gives the next state, and the hidden state.
  template <class Cell, class AllGates, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE static auto update(const AllGates& gates,
                                           const AlignedVector<Real, kWidth>& previous) {
    std::array<AlignedVector<Real, kWidth>, 2> results;
    for (int i = 0; i < kWidth; ++i) {
      const Cell cell(gates[i], previous[i]);
      results[0][i] = cell.state();
      results[1][i] = cell.hidden();
    }
    return results;
  }

  template <class T, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void add_bias(int which, int unit,
                                      std::array<AlignedVector<Real, kWidth>, kGates>& sums) const {
    const Matrix& bias = biases[which];
    bias.buffer.wide ? add_sums<Real>(bias, 0, factors[which], unit, sums)
                     : add_sums<T>(bias, 0, factors[which], unit, sums);
  }
};

struct SingleProjection : SingleWork<1, 1> {
  template <class Numerics, class Real, int kWidth>
  HOTLAYERS_HOST_DEVICE void finish(int sequence, int unit,
                                    std::array<AlignedVector<Real, kWidth>, 1> sums) const {
    for (int i = 0; i < kWidth; ++i) sums[0][i] = unit + i < width ? sums[0][i] : 0;
    outputs.emit<typename Numerics::Element>(sequence, unit, sums[0]);
  }
};

/// Finishes work whose products have been made. They are wide, and in the order of the weights'
/// rows. The first factor has a matrix of them, and the others share a second.
template <class Work, int kWidth>
struct FinishProducts {
  Work work;
  std::array<Matrix, 2> products;

  int64_t count() const { return int64_t{work.batch} * work.padded_width() / kWidth; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using Real = typename Numerics::Real;
    const auto sequence = static_cast<int>(index * kWidth / work.padded_width());
    const auto unit = static_cast<int>(index * kWidth % work.padded_width());
    std::array<AlignedVector<Real, kWidth>, Work::kRows> sums{};
    for (size_t which = 0; which < std::min(products.size(), work.factors.size()); ++which) {
      work.template add_sums<Real>(products[which], sequence, work.factors[which], unit, sums);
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
/// The same for a large batch, in 16 bits or TF32. The weights must suit a GEMM. The rows must be
/// of the input's type, and aligned or else padded with zeros.
void staged_step(const Context& context, DType dtype, const SingleCells& work);

}  // namespace hotlayers::lstm_detail
