#pragma once

#include <array>

#include "ops/lstm/run.h"

namespace hotlayers::recurrent {

/// How one axis of a matrix of ours lies in the caller's tensor. Index i stands for the pair
/// (i / period, i % period), and a pair that the tensor lacks is padding.
struct Axis {
  int size, period;
  int majors, minors;
  int64_t major_stride, minor_stride;

  /// `groups` runs of `extent` elements each, each padded to a multiple of kRun.
  static Axis padded(int extent, int64_t stride, int groups = 1) {
    const int period = round_up(extent, kRun);
    return {groups * period, period, groups, extent, extent * stride, stride};
  }
  /// From [4][units] to [padded units][4].
  static Axis gates(int units, int64_t stride) {
    return {kGates * round_up(units, kRun), kGates, units, kGates, stride, units * stride};
  }
  /// The first two axes of `view` as one.
  static Axis leading(const ConstTensorView& view) {
    const auto majors = static_cast<int>(view.shape[0]);
    const auto minors = static_cast<int>(view.shape[1]);
    return {majors * minors, minors, majors, minors, view.strides[0], view.strides[1]};
  }
  static Axis single() { return {1, 1, 1, 1, 0, 0}; }
};

/// Memory of the input's type, or of the type that it is summed in. Null reads as zeros.
struct Buffer {
  void* data;
  bool wide = false;
};

/// A copy between the caller's tensor and a padded row-major matrix of ours.
struct Transfer {
  Buffer ours, theirs;
  Axis rows, columns;
  int64_t row_stride = columns.size;
  /// If given, rows are (time, sequence) pairs, and those past a length are padding.
  const int32_t* lengths = nullptr;
};

/// Several copies in one launch.
class Transfers {
 public:
  enum class Way { kIn, kOut };

  explicit Transfers(Way way) : way_(way) {}

  void add(const Transfer& transfer) {
    ends_.at(size_) = count() + int64_t{transfer.rows.size} * transfer.columns.size / kRun;
    transfers_.at(size_++) = transfer;
  }

  int64_t count() const { return size_ == 0 ? 0 : ends_[size_ - 1]; }

  template <class Numerics>
  HOTLAYERS_HOST_DEVICE void run(int64_t index) const {
    using T = typename Numerics::Element;
    using Real = typename Numerics::Real;
    int which = 0;
    while (index >= ends_[which]) ++which;
    const Transfer& transfer = transfers_[which];
    if (which > 0) index -= ends_[which - 1];
    if (transfer.ours.wide) {
      transfer.theirs.wide ? copy<Real, Real>(transfer, index) : copy<Real, T>(transfer, index);
    } else {
      transfer.theirs.wide ? copy<T, Real>(transfer, index) : copy<T, T>(transfer, index);
    }
  }

 private:
  static constexpr int kMost = 14;

  template <class Ours, class Theirs>
  HOTLAYERS_HOST_DEVICE void copy(const Transfer& transfer, int64_t index) const {
    const Axis rows = transfer.rows;
    const Axis columns = transfer.columns;
    const auto row = static_cast<int>(index / (columns.size / kRun));
    const auto column = static_cast<int>(index * kRun - int64_t{row} * columns.size);
    const int row_major = row / rows.period;
    const int row_minor = row % rows.period;
    const int majors = transfer.lengths == nullptr ? rows.majors : transfer.lengths[row_minor];
    const int64_t ours = row * transfer.row_stride + column;

    Run<Ours> values{};
    if (way_ == Way::kOut && transfer.ours.data != nullptr) {
      values = Run<Ours>::at(transfer.ours.data, ours);
    }
    if (row_major < majors && row_minor < rows.minors && transfer.theirs.data != nullptr) {
      Theirs* theirs = static_cast<Theirs*>(transfer.theirs.data) + row_major * rows.major_stride +
                       row_minor * rows.minor_stride;
      int major = column / columns.period;
      int minor = column % columns.period;
      for (int i = 0; i < kRun; ++i) {
        if (major < columns.majors && minor < columns.minors) {
          Theirs& element = theirs[major * columns.major_stride + minor * columns.minor_stride];
          if (way_ == Way::kIn) values[i] = static_cast<Ours>(element);
          if (way_ == Way::kOut) element = static_cast<Theirs>(values[i]);
        }
        if (++minor == columns.period) minor = 0, ++major;
      }
    }
    if (way_ == Way::kIn) Run<Ours>::at(transfer.ours.data, ours) = values;
  }

  Way way_;
  int size_ = 0;
  std::array<int64_t, kMost> ends_{};
  std::array<Transfer, kMost> transfers_{};
};

}  // namespace hotlayers::recurrent
