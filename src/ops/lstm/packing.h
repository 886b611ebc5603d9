#pragma once

#include <hotlayers/context.h>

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

/// Wide [L][D][B][padded width].
class PackedStates {
 public:
  PackedStates(Arena& arena, const Problem& problem, int width);

  void* of_layer(int layer) const;
  /// An absent state comes in as zeros, and goes out nowhere.
  Transfer transfer(const std::optional<ConstTensorView>& state, const Lengths& lengths) const;

 private:
  Problem problem_;
  int width_;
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

/// The weights of one layer at a time, in the layouts that Recurrence names.
struct PackedWeights {
  /// [D][units][4][inputs]
  void* input;
  void* recurrent;
  void* projection;
  void* biases;

  /// `recurrent` has room for `later_bytes` too, which a caller may write once the loop is done.
  PackedWeights(Arena& arena, const Problem& problem, Pass pass, size_t later_bytes = 0);
  void pack(Transfers& transfers, const Problem& problem, Pass pass, int layer,
            std::span<const Weights> all) const;
};

/// Their wide gradients. Those of the bias are a further column of `recurrent`.
struct PackedWeightGrads {
  void* input = nullptr;
  void* recurrent = nullptr;
  void* projection = nullptr;

  /// Stands for zeros.
  PackedWeightGrads() = default;
  PackedWeightGrads(Arena& arena, const Problem& problem);
  void unpack(Transfers& transfers, const Problem& problem, int layer,
              std::span<const Weights> all) const;
};

}  // namespace hotlayers::lstm_detail
