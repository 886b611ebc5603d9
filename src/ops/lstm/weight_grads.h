#pragma once

#include <hotlayers/context.h>

#include <array>
#include <span>
#include <vector>

#include "core/workspace.h"
#include "ops/lstm/correlation.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/previous_outputs.h"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {

/// Finds the wide gradients of one layer's weights at a time, and gives them to the caller's.
///
/// If they are large, it takes them in *pieces*: some rows of one direction's matrix, which go to
/// the caller before the next are found. That needs all the steps in one window.
class WeightGrads {
 public:
  /// Stands for zeros.
  explicit WeightGrads(const Problem& problem) : problem_(problem) {}
  /// It will be given these `windows`. For whole gradients, `piece_bytes` is 0.
  WeightGrads(Arena& arena, const Context& context, const Problem& problem, const TimeLoop& loop,
              std::span<const Window> windows, int64_t piece_bytes);

  static int64_t whole_bytes(const Problem& problem);

  /// Adds what a `window` of the layer in its slot gives to one matrix. `right` holds what that
  /// matrix multiplied.
  void find(const Context& context, const RowProducts& products, WeightMatrix matrix, int layer,
            const Recurrence& window, bool accumulates, void* right,
            std::span<const Weights> all) const;

  /// Whether `find_together` can serve a layer with these `previous` outputs.
  bool can_find_together(int layer, const PreviousOutputs& previous) const;
  /// As `find`, for all the matrices of a narrow layer. It reads `previous` where they lie.
  void find_together(const Context& context, int layer, const Recurrence& window, bool accumulates,
                     const PreviousOutputs& previous, void* input) const;

  /// Adds the transfers that are still due after a layer's last window.
  void unpack(Transfers& transfers, int layer, int slot, std::span<const Weights> all) const;

 private:
  Correlation product_of(WeightMatrix matrix, int layer, int64_t rows) const;
  std::vector<WeightRows> pieces_of(WeightMatrix matrix, int layer) const;
  size_t most_partial_bytes(const Context& context, const RowProducts& products,
                            int64_t rows) const;

  Problem problem_;
  int64_t piece_bytes_ = 0;
  bool may_fuse_ = false;
  /// Of each slot and matrix. Pieces all take the first.
  std::array<std::array<void*, kWeightMatrices.size()>, kMaxOverlap> results_{};
  std::span<std::byte> partials_;
};

}  // namespace hotlayers::lstm_detail
