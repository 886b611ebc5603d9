#pragma once

#include <hotlayers/sparse_map.h>

#include <array>
#include <cstdint>

#include "core/check.h"
#include "core/common.h"
#include "core/gather_table.h"
#include "core/sites.h"

// The geometry's arithmetic, shared by both backends.

namespace hotlayers::sparse {

/// One axis of a window: input = output * stride - padding + tap * dilation. A transposed window
/// has the two the other way round.
struct WindowAxis {
  int kernel = 1, stride = 1, padding = 0, dilation = 1;
  /// An input meets every `tap_period`-th tap, at outputs that lie `output_period` apart.
  int tap_period = 1, output_period = 1;

  /// The most outputs that one input reaches.
  HOTLAYERS_HOST_DEVICE int reach() const { return (kernel - 1) / tap_period + 1; }
};

/// A checked SparseGeometry.
struct Window {
  Grid input, output;
  std::array<WindowAxis, kAxes> axes;
  int rank = 0;
  int taps = 0;
  /// The most outputs that one input reaches.
  int reach = 0;
  bool submanifold = false, transposed = false;

  Window(const Check& check, const SparseGeometry& geometry);

  /// The tap at which a row reads itself, or -1.
  HOTLAYERS_HOST_DEVICE int own_tap() const { return submanifold ? taps / 2 : -1; }

  /// Calls `found(tap, input row or kNone)` for each tap, in order, of output `row` at `site`.
  template <class Key, class Found>
  HOTLAYERS_HOST_DEVICE void search(const SortedKeys<Key>& sorted, const Site& site, int row,
                                    const Found& found) const {
    const int own = own_tap();
    int tap = 0;
    const auto next = [&](int source) {
      found(tap, tap == own ? row : source);
      ++tap;
    };
    const auto batch = static_cast<Key>(site.batch);
    if (transposed) {
      search_transposed<0>(sorted, site, output.contains(site), batch, next);
    } else {
      search_axis<0>(sorted, site, output.contains(site), batch, next);
    }
  }

  /// Calls `found(i, key)` for each i below `reach`, with the key of an output whose window covers
  /// `site`, or else with `output.cells`.
  template <class Found>
  HOTLAYERS_HOST_DEVICE void reach_outputs(const Site& site, const Found& found) const {
    // Per axis: the highest output that the site meets, and how many it meets from there down.
    Point highest{};
    std::array<int, kAxes> met{};
    const bool inside = input.contains(site);
    for (int axis = 0; axis < kAxes && inside; ++axis) {
      const WindowAxis& along = axes[axis];
      if (transposed) {
        highest[axis] = site.point[axis] * along.stride - along.padding +
                        int64_t{along.kernel - 1} * along.dilation;
        met[axis] = along.kernel;
        continue;
      }
      for (int tap = 0; tap < along.tap_period && tap < along.kernel; ++tap) {
        const int64_t scaled = site.point[axis] + along.padding - int64_t{tap} * along.dilation;
        if (scaled % along.stride != 0) continue;
        highest[axis] = scaled / along.stride;
        met[axis] = (along.kernel - tap - 1) / along.tap_period + 1;
      }
    }
    std::array<int, kAxes> step{};
    for (int i = 0; i < reach; ++i) {
      Site reached{.batch = site.batch};
      for (int axis = 0; axis < kAxes; ++axis) {
        const int64_t coordinate = highest[axis] - int64_t{step[axis]} * axes[axis].output_period;
        reached.point[axis] = step[axis] < met[axis] ? coordinate : -1;
      }
      found(i, output.key(reached));
      bool carry = true;
      for (int axis = kLastAxis; axis >= 0; --axis) {
        step[axis] += carry ? 1 : 0;
        carry = int64_t{step[axis]} * axes[axis].tap_period >= axes[axis].kernel;
        if (carry) step[axis] = 0;
      }
    }
  }

 private:
  /// `prefix` is the key as far as the axes before this one make it. Coordinates are unsigned, so
  /// one comparison tests both edges of the grid.
  template <int kAxis, class Key, class Found>
  HOTLAYERS_HOST_DEVICE void search_axis(const SortedKeys<Key>& sorted, const Site& site,
                                         bool inside, Key prefix, const Found& found) const {
    const WindowAxis along = axes[kAxis];
    const auto extent = static_cast<uint32_t>(input.extent[kAxis]);
    const Key origin = prefix * extent;
    uint32_t coordinate = static_cast<uint32_t>(site.point[kAxis]) * along.stride - along.padding;
    if constexpr (kAxis < kLastAxis) {
      for (int step = 0; step < along.kernel; ++step, coordinate += along.dilation) {
        search_axis<kAxis + 1>(sorted, site, inside && coordinate < extent, origin + coordinate,
                               found);
      }
    } else {
      // Keys ascend along the last axis, so the next tap's is nearly always here or one further.
      unsigned at = sorted.lower_bound(origin + (coordinate < extent ? coordinate : 0));
      Key here = sorted.key_at(at);
      for (int step = 0; step < along.kernel; ++step, coordinate += along.dilation) {
        const bool exists = inside && coordinate < extent;
        const Key key = origin + coordinate;
        if (exists && here < key) here = sorted.key_at(++at);
        if (exists && here < key) here = sorted.key_at(at = sorted.lower_bound(key));
        found(exists && here == key ? sorted.rows[at] : GatherTable::kNone);
      }
    }
  }

  /// Here the stride rules out most taps, so each of the others gets a search of its own.
  template <int kAxis, class Key, class Found>
  HOTLAYERS_HOST_DEVICE void search_transposed(const SortedKeys<Key>& sorted, const Site& site,
                                               bool inside, Key prefix, const Found& found) const {
    const WindowAxis along = axes[kAxis];
    const auto extent = static_cast<uint32_t>(input.extent[kAxis]);
    int64_t scaled = inside ? site.point[kAxis] + along.padding : -1;
    for (int step = 0; step < along.kernel; ++step, scaled -= along.dilation) {
      const uint32_t coordinate = static_cast<uint32_t>(scaled) / along.stride;
      const bool exists = int64_t{coordinate} * along.stride == scaled && coordinate < extent;
      const Key key = prefix * extent + coordinate;
      if constexpr (kAxis < kLastAxis) {
        search_transposed<kAxis + 1>(sorted, site, exists, key, found);
      } else {
        const unsigned at = exists ? sorted.lower_bound(key) : 0;
        found(exists && sorted.key_at(at) == key ? sorted.rows[at] : GatherTable::kNone);
      }
    }
  }
};

}  // namespace hotlayers::sparse
