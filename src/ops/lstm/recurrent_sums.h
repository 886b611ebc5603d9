#pragma once

#include <hotlayers/context.h>

#include <cstddef>
#include <span>

#include "core/workspace.h"
#include "ops/lstm/cell.h"
#include "ops/lstm/recurrence.h"

namespace hotlayers::lstm_detail {

/// Completes the gates' sums in a backward pass whose reserve lacks them.
///
/// Every step's hidden state is known by then, so this takes products over rows, and no loop over
/// time. Their results are wide, so it takes a chunk of the rows at a time.
class RecurrentSums {
 public:
  RecurrentSums() = default;
  RecurrentSums(Arena& arena, const Problem& problem, int64_t most_rows);

  /// The gates of the `window` hold the input's share, and `previous` its PreviousOutputs.
  void add(const Context& context, const Recurrence& window, void* previous,
           std::span<std::byte> gemm_workspace) const;

 private:
  int64_t chunk_rows_ = 0;
  void* sums_ = nullptr;
};

/// Adds the biases and wide [rows][D][units][the cell's gates] to the gates, as a step would.
struct AddRecurrentSums {
  Recurrence layer;
  void* sums;
  /// It takes so many `rows`, from the `first` on.
  int64_t first, rows;

  HOTLAYERS_HOST_DEVICE int row_cells() const { return layer.directions * layer.padded_units(); }
  int64_t count() const { return rows * row_cells(); }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    const auto cell = static_cast<int>(index % row_cells());
    const int direction = cell < layer.padded_units() ? 0 : 1;
    const Gates<Real> bias =
        layer.bias_of<Real>(direction, cell - direction * layer.padded_units());
    Gates<T>& gates = static_cast<Gates<T>*>(layer.gates)[first * row_cells() + index];
    const auto input = gates.template as<Real>();
    const Gates<Real> total = layer.is_gru
                                  ? GruCell<Numerics>::of_input(input) + bias +
                                        static_cast<RecurrentGates<Real>*>(sums)[index].with_gap()
                                  : input + bias + static_cast<Gates<Real>*>(sums)[index];
    gates = total.template as<T>();
  }
};

}  // namespace hotlayers::lstm_detail
