#pragma once

#include <array>

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/recurrence.h"

namespace hotlayers::lstm_detail {

/// Philox4x32-10 (Salmon et al., 2011). cuRAND's would tie the CPU backend to a CUDA toolkit.
HOTLAYERS_HOST_DEVICE std::array<uint32_t, 4> philox(uint64_t key, uint64_t low, uint64_t high) {
  const auto lower = [](uint64_t bits) { return static_cast<uint32_t>(bits); };
  const auto upper = [](uint64_t bits) { return static_cast<uint32_t>(bits >> 32); };
  std::array<uint32_t, 4> words{lower(low), upper(low), lower(high), upper(high)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words = {upper(second) ^ words[1] ^ (lower(key) + round * 0x9E3779B9), lower(second),
             upper(first) ^ words[3] ^ (upper(key) + round * 0xBB67AE85), lower(first)};
  }
  return words;
}

/// The same mask serves a layer's outputs and their gradient. It may work in place.
/// hotlayers._ops.recurrent_formula draws the same mask, so the two must change together.
struct Dropout {
  void* from;
  void* to;
  int64_t size;
  /// The elements of the layers before, so that each layer has a mask of its own.
  int64_t first;
  Integers seed;
  uint64_t threshold;
  double scale;

  Dropout(const Problem& problem, const LstmInputs& inputs, int layer, void* from, void* to)
      : from(from),
        to(to),
        size(problem.rows() * problem.padded_inputs(1)),
        first(layer * size),
        seed(inputs.dropout_seed.value()),  // NOLINT(bugprone-unchecked-optional-access)
        threshold(static_cast<uint64_t>(inputs.dropout * 0x1p32)),
        scale(inputs.dropout < 1 ? 1 / (1 - inputs.dropout) : 0) {}

  /// The same for a window alone, if `from` and `to` start at its first row.
  Dropout of(const Recurrence& window) const {
    Dropout part = *this;
    part.size = window.rows() * window.padded_inputs(1);
    part.first += int64_t{window.lengths.skipped_rows} * window.padded_inputs(1);
    return part;
  }

  int64_t count() const { return size / kVectorWidth; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    auto values = AlignedVector<T>::at(from, index * kVectorWidth).template as<Real>();
    for (int half = 0; half < kVectorWidth; half += 4) {
      const auto words = philox(seed[0], (first + index * kVectorWidth + half) / 4, seed[1]);
      for (int i = 0; i < 4; ++i) {
        values[half + i] *= words[i] < threshold ? 0 : static_cast<Real>(scale);
      }
    }
    AlignedVector<T>::at(to, index * kVectorWidth) = values.template as<T>();
  }
};

}  // namespace hotlayers::lstm_detail
