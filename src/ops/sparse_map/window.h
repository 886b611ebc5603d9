#pragma once

#include <hotlayers/sparse_map.h>

#include <array>
#include <cstdint>

#include "core/check.h"
#include "core/common.h"
#include "core/gather_table.h"

// The geometry's arithmetic, shared by both backends.
//
// A site's key is its position in the row-major batch of grids, so sorting keys sorts sites by
// (batch, z, y, x). Neighbours are then found by binary search, in memory linear in the rows.

namespace hotlayers::sparse {

/// Grids with fewer axes are padded in front with axes of extent 1.
inline constexpr int kAxes = 4;
inline constexpr int kLastAxis = kAxes - 1;

using Point = std::array<int64_t, kAxes>;

struct Site {
  int64_t batch = 0;
  Point point{};
};

struct Grid {
  int64_t batch_size = 0;
  Point extent{};
  /// One past the last key. It marks rows without a cell, which thus sort to the end.
  int64_t cells = 0;

  HOTLAYERS_HOST_DEVICE bool contains(const Site& site) const {
    bool inside = site.batch >= 0 && site.batch < batch_size;
    for (int axis = 0; axis < kAxes; ++axis) {
      inside &= static_cast<uint64_t>(site.point[axis]) < static_cast<uint64_t>(extent[axis]);
    }
    return inside;
  }

  HOTLAYERS_HOST_DEVICE int64_t key(const Site& site) const {
    if (!contains(site)) return cells;
    int64_t key = site.batch;
    for (int axis = 0; axis < kAxes; ++axis) key = key * extent[axis] + site.point[axis];
    return key;
  }

  template <class Key>
  HOTLAYERS_HOST_DEVICE Site site(Key key) const {
    Site site;
    for (int axis = kLastAxis; axis >= 0; --axis) {
      site.point[axis] = static_cast<int64_t>(key % static_cast<Key>(extent[axis]));
      key /= static_cast<Key>(extent[axis]);
    }
    site.batch = static_cast<int64_t>(key);
    return site;
  }
};

/// A matrix of indices, int32 or int64, as sites.
class SiteList {
 public:
  explicit SiteList(const SparseSites& sites)
      : data_(const_cast<void*>(sites.indices.data)),
        count_(sites.count),
        row_stride_(sites.indices.strides[0]),
        column_stride_(sites.indices.strides[1]),
        capacity_(static_cast<int>(sites.indices.shape[0])),
        first_axis_(kAxes + 1 - static_cast<int>(sites.indices.shape[1])),
        wide_(sites.indices.dtype == DType::kInt64) {}

  HOTLAYERS_HOST_DEVICE int capacity() const { return capacity_; }
  HOTLAYERS_HOST_DEVICE int count() const {
    if (count_ == nullptr || *count_ > capacity_) return capacity_;
    return *count_ < 0 ? 0 : *count_;
  }

  HOTLAYERS_HOST_DEVICE Site load(int row) const {
    Site site{.batch = get(row, 0)};
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis >= first_axis_) site.point[axis] = get(row, 1 + axis - first_axis_);
    }
    return site;
  }

  HOTLAYERS_HOST_DEVICE void store(int row, const Site& site) const {
    set(row, 0, site.batch);
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis >= first_axis_) set(row, 1 + axis - first_axis_, site.point[axis]);
    }
  }

 private:
  HOTLAYERS_HOST_DEVICE int64_t get(int row, int column) const {
    const int64_t at = row * row_stride_ + column * column_stride_;
    return wide_ ? static_cast<int64_t*>(data_)[at] : static_cast<int32_t*>(data_)[at];
  }
  HOTLAYERS_HOST_DEVICE void set(int row, int column, int64_t value) const {
    const int64_t at = row * row_stride_ + column * column_stride_;
    if (wide_) {
      static_cast<int64_t*>(data_)[at] = value;
    } else {
      static_cast<int32_t*>(data_)[at] = static_cast<int32_t>(value);
    }
  }

  void* data_;
  const int32_t* count_;
  int64_t row_stride_, column_stride_;
  int capacity_;
  int first_axis_;
  bool wide_;
};

/// The input's keys in ascending order, and the row of each. Equal keys keep their rows' order.
template <class Key>
struct SortedKeys {
  const Key* keys;
  const int32_t* rows;
  unsigned size;

  /// The first position whose key is not below `key`. It searches the whole range without a branch,
  /// so that the searches of a warp share their loads.
  HOTLAYERS_HOST_DEVICE unsigned lower_bound(Key key) const {
    unsigned first = 0;
    for (unsigned span = size + 1; span > 1; span -= span / 2) {
      const unsigned middle = first + span / 2;
      first = keys[middle - 1] < key ? middle : first;
    }
    return first;
  }

  /// Past the end, a key above every cell's.
  HOTLAYERS_HOST_DEVICE Key key_at(unsigned position) const {
    return position < size ? keys[position] : ~Key{0};
  }
};

/// One axis of a window: input = output * stride - padding + tap * dilation.
struct WindowAxis {
  int kernel = 1, stride = 1, padding = 0, dilation = 1;
  /// An input meets every `tap_period`-th tap, at outputs that lie `output_period` apart.
  int tap_period = 1, output_period = 1;

  /// The most outputs that one input reaches.
  HOTLAYERS_HOST_DEVICE int reach() const { return ceil_div(int64_t{kernel}, tap_period); }
};

/// A checked SparseGeometry.
struct Window {
  Grid input, output;
  std::array<WindowAxis, kAxes> axes;
  int rank = 0;
  int taps = 0;
  /// The most outputs that one input reaches.
  int reach = 0;
  bool submanifold = false;

  Window(const Check& check, const SparseGeometry& geometry);

  /// Calls `found(tap, input row or kNone)` for each tap, in order, of output `row` at `site`.
  template <class Key, class Found>
  HOTLAYERS_HOST_DEVICE void search(const SortedKeys<Key>& sorted, const Site& site, int row,
                                    const Found& found) const {
    const int centre = submanifold ? taps / 2 : -1;
    int tap = 0;
    search_axis<0>(sorted, site, output.contains(site), static_cast<Key>(site.batch),
                   [&](int source) {
                     found(tap, tap == centre ? row : source);
                     ++tap;
                   });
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
      for (int tap = 0; tap < along.tap_period && tap < along.kernel; ++tap) {
        const int64_t scaled = site.point[axis] + along.padding - int64_t{tap} * along.dilation;
        if (scaled % along.stride != 0) continue;
        highest[axis] = scaled / along.stride;
        met[axis] = ceil_div(int64_t{along.kernel - tap}, along.tap_period);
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
};

}  // namespace hotlayers::sparse
