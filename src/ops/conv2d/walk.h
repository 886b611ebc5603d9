#pragma once

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "core/divisor.h"
#include "ops/conv2d/problem.h"

namespace hotlayers::conv {

/// Which source pixel each tap brings to each target pixel.
///
/// The input gradient of a strided convolution falls into *phases*: targets that lie a stride apart
/// use the same few taps, and see the source with a stride of 1. Other passes have one phase. A
/// *slot* is one position of the window in one phase, counted over all lines of all images.
///
/// With a stride of 1, neighbouring taps see the same pixels from neighbouring slots, so one copy
/// can serve a row of taps. For that, each line ends in a *gap* of slots that have no target, and
/// whose sources are the padding between two lines.
class Walk {
 public:
  static constexpr int kNone = -1;

  struct Line {
    static constexpr int kUnused = INT_MIN;

    int sources, targets;
    int phases;
    /// How far the source moves from one position to the next.
    int step;
    int first_tap, tap_spacing;
    Divisor kernel, positions;

    Line(const Axis& axis, bool transposed)
        : sources(transposed ? axis.output : axis.input),
          targets(transposed ? axis.input : axis.output),
          phases(transposed ? axis.stride : 1),
          step(transposed ? 1 : axis.stride),
          first_tap(transposed ? axis.padding : -axis.padding),
          tap_spacing(transposed ? -axis.dilation : axis.dilation),
          kernel(axis.kernel),
          positions(ceil_div(targets, phases)) {}

    /// The tap's source for position 0, or kUnused.
    HOTLAYERS_HOST_DEVICE int offset(int phase, int tap) const {
      const int distance = phase + first_tap + tap * tap_spacing;
      if (phases == 1) return distance;
      return distance % phases == 0 ? distance / phases : kUnused;
    }

    /// The slots that a gap needs. One line's padding also serves the end of the line before.
    int gap() const {
      const int far = offset(0, kernel.value() - 1);
      const int first = std::min(first_tap, far);
      const int span = std::abs(far - first_tap);
      return std::clamp(std::max(span + first, sources - first - targets), 0, span);
    }
  };

  struct Pair {
    int y, x;
  };

  struct Position {
    int image, y, x;
  };

  int images;
  Line y, x;
  int gap;

  explicit Walk(const Problem& problem, bool has_gaps = false)
      : images(problem.images),
        y(problem.y, problem.is_transposed()),
        x(problem.x, problem.is_transposed()),
        gap(has_gaps ? x.gap() : 0) {
    if (has_gaps) x.positions = Divisor(x.targets + gap);
  }

  HOTLAYERS_HOST_DEVICE int taps() const { return y.kernel.value() * x.kernel.value(); }
  HOTLAYERS_HOST_DEVICE int phases() const { return y.phases * x.phases; }
  /// The slots of one phase, up to the last line's gap.
  HOTLAYERS_HOST_DEVICE int slots() const {
    return images * y.positions.value() * x.positions.value() - gap;
  }

  /// How many of the slots before this one have a target, where there is one phase.
  HOTLAYERS_HOST_DEVICE int targets_before(int slot) const {
    const auto [line, column] = x.positions.divide(slot);
    return line * x.targets + std::min(column, x.targets);
  }

  HOTLAYERS_HOST_DEVICE Pair phase(int index) const { return {index / x.phases, index % x.phases}; }

  HOTLAYERS_HOST_DEVICE Position position(int slot) const {
    const auto [line, column] = x.positions.divide(slot);
    const auto [image, row] = y.positions.divide(line);
    return {image, row, column};
  }

  HOTLAYERS_HOST_DEVICE Pair offset(Pair phase, int tap) const {
    const auto [row, column] = x.kernel.divide(tap);
    return {y.offset(phase.y, row), x.offset(phase.x, column)};
  }

  HOTLAYERS_HOST_DEVICE static bool is_used(Pair offset) {
    return offset.y != Line::kUnused && offset.x != Line::kUnused;
  }

  /// A pixel's number, or kNone for padding and unused taps.
  HOTLAYERS_HOST_DEVICE int source(Position at, Pair offset) const {
    return pixel(at.image, at.y * y.step + offset.y, y.sources, at.x * x.step + offset.x,
                 x.sources);
  }

  /// Gives kNone for gaps, and for the slots that round a phase up.
  HOTLAYERS_HOST_DEVICE int target(Position at, Pair phase) const {
    return pixel(at.image, at.y * y.phases + phase.y, y.targets, at.x * x.phases + phase.x,
                 x.targets);
  }

 private:
  HOTLAYERS_HOST_DEVICE int pixel(int image, int row, int height, int column, int width) const {
    const bool exists = image < images && row >= 0 && row < height && column >= 0 && column < width;
    return exists ? (image * height + row) * width + column : kNone;
  }
};

}  // namespace hotlayers::conv
