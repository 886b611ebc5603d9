#pragma once

#include <array>

#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/recurrence.h"

namespace hotlayers::lstm_detail {

/// How one axis of a matrix of ours lies in the caller's tensor. Index i stands for the pair
/// (i / period, i % period), and a pair that the tensor lacks is padding.
struct Axis {
  int size, period;
  int majors, minors;
  int64_t major_stride, minor_stride;
  /// A minor index that the tensor skips.
  int gap = period;

  HOTLAYERS_HOST_DEVICE bool has_minor(int minor) const { return minor < minors && minor != gap; }
  /// Whether the tensor has a whole vector from there on, with nothing in between.
  HOTLAYERS_HOST_DEVICE bool has_vector(int major, int minor) const {
    const int end = minor + kVectorWidth;
    return major < majors && minor_stride == 1 && end <= minors && end <= gap;
  }
  HOTLAYERS_HOST_DEVICE int64_t offset_of(int major, int minor) const {
    return major * major_stride + (minor > gap ? minor - 1 : minor) * minor_stride;
  }

  /// `groups` groups of `extent` elements, each padded to a multiple of kVectorWidth.
  static Axis padded(int extent, int64_t stride, int groups = 1) {
    const int period = round_up(extent, kVectorWidth);
    return {groups * period, period, groups, extent, extent * stride, stride};
  }
  /// From [gates][units] to [padded units][sums]. The tensor lacks the sum `gap`, if we have it.
  static Axis gates(int units, int64_t stride, int sums, int gap) {
    return {sums * round_up(units, kVectorWidth), sums, units, sums, stride, units * stride, gap};
  }
  /// All axes of `view` but the last, of two or three, as one.
  static Axis leading(const ConstTensorView& view) {
    const auto majors = static_cast<int>(view.shape[0]);
    if (view.shape.size() == 2) return plain(majors, view.strides[0]);
    const auto minors = static_cast<int>(view.shape[1]);
    return {majors * minors, minors, majors, minors, view.strides[0], view.strides[1]};
  }
  static Axis plain(int size, int64_t stride) { return {size, 1, size, 1, stride, 0}; }
};

/// Memory of the input's type, or of the type that it is summed in. Null reads as zeros.
struct Buffer {
  void* data;
  bool wide = false;

  static Buffer of(const Problem& problem, const ConstTensorView& view) {
    return {const_cast<void*>(view.data), view.dtype != problem.dtype};
  }
};

/// A copy between the caller's tensor and a padded row-major matrix of ours.
struct Transfer {
  Buffer ours, theirs;
  Axis rows, columns;
  int64_t row_stride = columns.size;
  /// Where any are given, rows are pairs of a time or a layer, and a sequence. Those past a length
  /// are written as zeros. With ranks, our sequences are in that order, and have no such rows.
  Lengths lengths{};

  struct Row {
    /// Negative if we have none.
    int ours;
    bool is_past_length;
  };

  HOTLAYERS_HOST_DEVICE Row locate(int major, int minor) const {
    const int sequence = lengths.ranks == nullptr ? minor : lengths.ranks[minor];
    const bool is_past = lengths.of_sequences != nullptr &&
                         major + lengths.skipped >= lengths.of_sequences[sequence];
    if (lengths.first_rows == nullptr) return {major * rows.period + sequence, is_past};
    return {is_past ? -1 : lengths.first_rows[major] - lengths.skipped_rows + sequence, is_past};
  }
};

/// Several copies in one launch.
class Transfers {
 public:
  enum class Way { kIn, kOut };

  explicit Transfers(Way way) : way_(way) {}

  void add(const Transfer& transfer) {
    ends_.at(size_) = count() + int64_t{transfer.rows.size} * transfer.columns.size / kVectorWidth;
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
  static constexpr int kMost = 15;

  template <class Ours, class Theirs>
  HOTLAYERS_HOST_DEVICE void copy(const Transfer& transfer, int64_t index) const {
    const Axis rows = transfer.rows;
    const Axis columns = transfer.columns;
    // Neighbouring threads follow the axis along which the caller's elements lie side by side.
    const bool is_transposed = rows.minor_stride == 1 && columns.minor_stride != 1;
    const int period = is_transposed ? rows.size : columns.size / kVectorWidth;
    const auto outer = static_cast<int>(index / period);
    const auto inner = static_cast<int>(index - int64_t{outer} * period);
    const int row = is_transposed ? inner : outer;
    const int column = (is_transposed ? outer : inner) * kVectorWidth;
    const int row_major = row / rows.period;
    const int row_minor = row % rows.period;
    const auto [our_row, is_past_length] = transfer.locate(row_major, row_minor);
    const int64_t ours = our_row * transfer.row_stride + column;

    AlignedVector<Ours> values{};
    if (way_ == Way::kOut && !is_past_length && transfer.ours.data != nullptr) {
      values = AlignedVector<Ours>::at(transfer.ours.data, ours);
    }
    const bool has_theirs =
        row_major < rows.majors && rows.has_minor(row_minor) && transfer.theirs.data != nullptr;
    if (has_theirs && (way_ == Way::kOut || !is_past_length)) {
      Theirs* theirs =
          static_cast<Theirs*>(transfer.theirs.data) + rows.offset_of(row_major, row_minor);
      copy_in_row(theirs, columns, column, values);
    }
    if (way_ == Way::kIn && our_row >= 0)
      AlignedVector<Ours>::at(transfer.ours.data, ours) = values;
  }

  /// Between `values` and the caller's row from `column` on, in one access if they lie together.
  template <class Ours, class Theirs>
  HOTLAYERS_HOST_DEVICE void copy_in_row(Theirs* theirs, const Axis& columns, int column,
                                         AlignedVector<Ours>& values) const {
    int major = column / columns.period;
    int minor = column % columns.period;
    const int64_t first = columns.offset_of(major, minor);
    if (columns.has_vector(major, minor) && reinterpret_cast<uintptr_t>(theirs + first) % 16 == 0) {
      auto& vector = AlignedVector<Theirs>::at(theirs, first);
      if (way_ == Way::kIn) values = AlignedVector<Theirs>(vector).template as<Ours>();
      if (way_ == Way::kOut) vector = values.template as<Theirs>();
    } else {
      for (int i = 0; i < kVectorWidth; ++i) {
        if (major < columns.majors && columns.has_minor(minor)) {
          Theirs& element = theirs[columns.offset_of(major, minor)];
          if (way_ == Way::kIn) values[i] = static_cast<Ours>(element);
          if (way_ == Way::kOut) element = static_cast<Theirs>(values[i]);
        }
        if (++minor == columns.period) minor = 0, ++major;
      }
    }
  }

  Way way_;
  int size_ = 0;
  std::array<int64_t, kMost> ends_{};
  std::array<Transfer, kMost> transfers_{};
};

}  // namespace hotlayers::lstm_detail
