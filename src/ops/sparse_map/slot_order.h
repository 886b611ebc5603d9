#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/sparse_map/window.h"

namespace hotlayers::sparse {

/// Decides which output rows share a tile, by giving each a 32-bit key to sort on.
///
/// A tile pays for every tap that any of its rows uses, so rows with like neighbourhoods should
/// meet. But a tile that draws on the whole scene misses the L2 cache. So the key's top bits name a
/// chunk of rows that are close in space, and the rest summarise the neighbourhood.
class SlotOrder {
 public:
  static constexpr int kMaxSummaryBits = 24;
  static constexpr int kMaxChunks = 1 << (32 - kMaxSummaryBits);

  static constexpr int kChunkRows = 1 << 17;
  /// One block sorts up to this many rows, where a device-wide sort takes ten launches.
  static constexpr int kMaxLocalRows = 8192;

  SlotOrder(const Window& window, int rows)
      : kernel_(window.kernel),
        taps_(window.taps),
        detail_bits_(std::min(window.taps, kMaxSummaryBits - 2 * window.rank)),
        summary_bits_(detail_bits_ + 2 * window.rank),
        chunks_(std::clamp(ceil_div(rows, kChunkRows), 1, kMaxChunks)),
        chunk_rows_(std::max(static_cast<int>(ceil_div(int64_t{rows}, chunks_)), 1)) {}

  /// A row's summary is the OR of this over its taps. The leading bits say on which sides of the
  /// centre it has neighbours, which tells a floor from a wall. On LiDAR scans, tiles then use a
  /// quarter fewer taps than when sorted on the tap mask alone.
  HOTLAYERS_HOST_DEVICE uint32_t tap_summary(int tap) const {
    uint32_t summary = 1U << taps_.divide(tap * detail_bits_).quotient;
    for (int axis = kLastAxis, bit = detail_bits_; axis >= 0; --axis, bit += 2) {
      const auto [rest, step] = kernel_[axis].divide(tap);
      const int side = 2 * step + 1 - kernel_[axis].value();
      if (side != 0) summary |= (side > 0 ? 2U : 1U) << bit;
      tap = rest;
    }
    return summary;
  }

  /// `rank` is the row's position in spatial order. A summary of 0 sorts last in its chunk, so a
  /// stable sort leaves the rows past the count at the end.
  HOTLAYERS_HOST_DEVICE uint32_t key(int rank, uint32_t summary) const {
    // In Gray-code order, consecutive summaries differ in one bit. The two leading bits stay as
    // they are, and the order is reversed, so a chunk starts on its dearest tiles and ends on its
    // cheapest. That shortens the tail of a persistent kernel.
    const uint32_t tail_mask = (1U << (summary_bits_ - 2)) - 1;
    uint32_t tail = summary & tail_mask;
    for (int shift = 1; shift < 32; shift *= 2) tail ^= tail >> shift;
    const uint32_t order = (summary & ~tail_mask) | tail;
    const auto chunk = static_cast<uint32_t>(first_chunk + chunk_rows_.divide(rank).quotient);
    return chunk << kMaxSummaryBits | (~order & ((1U << summary_bits_) - 1));
  }

  /// With one tap, there is none to skip.
  bool sorts() const { return taps_.value() > 1; }
  bool sorts_on_device() const { return sorts() && chunk_rows_.value() > kMaxLocalRows; }
  int chunks() const { return chunks_; }
  int summary_bits() const { return summary_bits_; }

  /// Maps that share a sort number their chunks one after another.
  int first_chunk = 0;

 private:
  std::array<Divisor, kAxes> kernel_;
  Divisor taps_;
  /// Taps share these bits in equal runs.
  int detail_bits_;
  int summary_bits_;
  int chunks_;
  Divisor chunk_rows_;
};

}  // namespace hotlayers::sparse
