#pragma once

#include <hotlayers/context.h>

#include <optional>
#include <span>

#include "core/workspace.h"
#include "ops/lstm/recurrence.h"
#include "ops/lstm/transfers.h"

// Between the caller's tensors and our padded buffers. Weights are packed on every call, so no copy
// of them can go stale.

namespace hotlayers::recurrent {

void* take(Arena& arena, int64_t elements, DType dtype);

/// Fills `buffer` and returns it, or returns null if there are no lengths.
const int32_t* pack_lengths(const Context& context, const Problem& problem,
                            const std::optional<ConstTensorView>& lengths, int32_t* buffer);

/// Wide [L][D][B][padded width].
class PackedStates {
 public:
  PackedStates(Arena& arena, const Problem& problem, int width);

  void* of_layer(int layer) const;
  /// An absent state comes in as zeros, and goes out nowhere.
  Transfer transfer(const std::optional<ConstTensorView>& state) const;

 private:
  Problem problem_;
  int width_;
  void* data_;
};

/// Whether a GEMM can take [T, B, inputs] as it lies.
bool is_packed(const Problem& problem, const ConstTensorView& input);
Transfer input_transfer(const ConstTensorView& input, void* buffer, const int32_t* lengths);

/// The weights of one layer at a time, in the layouts that Recurrence names.
struct PackedWeights {
  /// [D][units][4][inputs]
  void* input;
  void* recurrent;
  void* projection;
  void* biases;

  PackedWeights(Arena& arena, const Problem& problem, Pass pass);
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

}  // namespace hotlayers::recurrent
