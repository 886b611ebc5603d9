#pragma once

#include <hotlayers/context.h>

#include <array>
#include <limits>
#include <optional>
#include <span>

#include "core/workspace.h"
#include "ops/lstm/recurrence.h"
#include "ops/lstm/transfers.h"

// Between the caller's tensors and our padded buffers. Weights are packed on every call, so no copy
// of them can go stale.

namespace hotlayers::lstm_detail {

void* take(Arena& arena, int64_t elements, DType dtype);

int32_t* take_lengths(Arena& arena, const Problem& problem);
/// Fills such a `buffer`. If it `sorts`, it gives a padded batch an order too.
Lengths pack_lengths(const Context& context, const Problem& problem,
                     const std::optional<ConstTensorView>& lengths, int32_t* buffer,
                     bool sorts = false);

/// [L][D][B][padded width], which is wide unless it is given the input's type.
class PackedStates {
 public:
  PackedStates(Arena& arena, const Problem& problem, int width, std::optional<DType> dtype = {});

  void* of_layer(int layer) const;
  /// An absent state comes in as zeros, and goes out nowhere.
  Transfer transfer(const std::optional<ConstTensorView>& state, const Lengths& lengths) const;

 private:
  Problem problem_;
  int width_;
  DType dtype_;
  void* data_;
};

/// Copies [D][B][width] from one buffer of ours to another, or from a null one fills it with zeros.
void fill_states(const Context& context, const Problem& problem, int width, Buffer to, Buffer from);

/// Whether a GEMM can take the input, or its gradient, as it lies.
bool suits_gemm(const Problem& problem, const ConstTensorView& input);
/// Between a buffer and a view that has a row for each step of each sequence, such as the input.
/// Each row has so many `parts`, which the buffer pads one by one.
Transfer rows_transfer(const ConstTensorView& view, void* buffer, const Lengths& lengths,
                       int parts = 1);

/// The weights that one layer's loop reads, in the layouts that Recurrence names.
struct LoopWeights {
  void* recurrent;
  void* projection;
  void* biases;

  LoopWeights(Arena& arena, const Problem& problem, Pass pass);
  void pack(Transfers& transfers, const Problem& problem, Pass pass, int layer,
            std::span<const Weights> all) const;
};

/// One layer's weight_ih, as [D][units][4][inputs], or so many `columns` of it at a time.
struct InputWeights {
  int columns;
  void* data;

  /// It keeps within `most_bytes` by cutting a first layer that is wider than the others.
  InputWeights(Arena& arena, const Problem& problem,
               int64_t most_bytes = std::numeric_limits<int64_t>::max());
  void pack(Transfers& transfers, const Problem& problem, int layer, std::span<const Weights> all,
            int first_column = 0) const;
};

enum class WeightMatrix { kRecurrent, kInput, kProjection };
inline constexpr std::array kWeightMatrices{WeightMatrix::kRecurrent, WeightMatrix::kInput,
                                            WeightMatrix::kProjection};

/// Rows of a packed matrix, of whole units. A projection's are all of them.
struct WeightRows {
  WeightMatrix matrix;
  int direction, first, count;
};

/// From their wide gradients. Those of the biases are a further column of weight_hh's.
void unpack_weight_grads(Transfers& transfers, const Problem& problem, int layer,
                         const WeightRows& rows, void* from, std::span<const Weights> all);

}  // namespace hotlayers::lstm_detail
