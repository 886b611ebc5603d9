#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/cpu_scale_and_shift.h"
#include "core/cpu_types.h"
#include "core/gather_table.h"
#include "core/matrix.h"
#include "ops/sparse_conv/cpu_product.h"
#include "ops/sparse_conv/task.h"

// The CPU's convolution in any type. A thread takes a tile of slots and a block of columns, and
// adds up their taps in order, so the result does not depend on the number of threads. It packs
// each tap's weights only when it needs them, since a packed copy of them all would take longer to
// make than a small scan takes to convolve.

namespace hotlayers::sparse {

/// The pairs of some consecutive slots, by tap.
class Tile {
 public:
  struct Pair {
    /// Counted from the tile's first.
    int slot;
    int source;
  };

  Tile(const GatherTable& table, int first, int end) : first_(first), slots_(end - first) {
    size_t count = 0;
    for (int tap = 0; tap < table.taps; ++tap) {
      pairs_.resize(count + slots_);
      // Which slots have a source is unpredictable, so this loop has no branch.
      for (int slot = first; slot < end; ++slot) {
        const int source = table.read_source(slot, tap);
        pairs_[count] = {slot - first, source};
        count += source == GatherTable::kNone ? 0 : 1;
      }
      starts_.push_back(count);
    }
  }

  int first() const { return first_; }
  int slots() const { return slots_; }
  std::span<const Pair> pairs(int tap) const {
    return {pairs_.data() + starts_[tap], pairs_.data() + starts_[tap + 1]};
  }

 private:
  int first_, slots_;
  std::vector<Pair> pairs_;
  std::vector<size_t> starts_{0};
};

/// Multiplies the features by a weight of `weight_shape`. See by_group.
template <class Sum>
class TiledProduct {
 public:
  using Product = RowProduct<Sum>;

  /// Some of a group's outputs.
  struct Block {
    int64_t group, first, columns;
  };

  /// The weights of one tap, for a block and some of its group's inputs.
  struct Slice {
    int tap;
    Block block;
    int64_t first_input, depth;

    template <class Weight>
    Matrix<const Weight> of(const ConstTensorView& weight) const {
      const Dims& strides = weight.strides;
      const int64_t first = tap * strides[0] + block.group * strides[1] + first_input * strides[2] +
                            block.first * strides[3];
      return {static_cast<const Weight*>(weight.data) + first, depth, block.columns, strides[2],
              strides[3]};
    }
  };

  TiledProduct(const SparseMap& map, Matrix<const Sum> features, const Dims& weight_shape)
      : table_(map),
        features_(features),
        groups_(weight_shape[1]),
        group_inputs_(weight_shape[2]),
        group_outputs_(weight_shape[3]) {}

  /// `pack(product, slice)` gives the product its weights, and `finish(row, first_column, sums)`
  /// takes some of an output row's sums.
  template <class Pack, class Finish>
  void run(const Pack& pack, const Finish& finish) const {
    const int count = table_.slots_in_use();
    const int64_t tiles = ceil_div(int64_t{count}, kMaxTileSlots);
    // Tiles are of about equal size, and so are blocks, so that threads finish together.
    const int64_t blocks = ceil_div(group_outputs_, kMaxColumns);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t i = 0; i < tiles; ++i) {
      for (int64_t j = 0; j < blocks; ++j) {
        const Tile tile(table_, static_cast<int>(count * i / tiles),
                        static_cast<int>(count * (i + 1) / tiles));
        const int64_t width = round_up(ceil_div(group_outputs_, blocks), Product::kPanelColumns);
        for (int64_t group = 0; group < groups_; ++group) {
          const Block block{group, j * width, std::min(width, group_outputs_ - j * width)};
          const cpu::DenseMatrix<Sum> sums = multiply(tile, block, pack);
          for (int slot = 0; slot < tile.slots(); ++slot) {
            finish(table_.read_destination(tile.first() + slot),
                   group * group_outputs_ + block.first,
                   std::span<const Sum>(&sums(slot, 0), block.columns));
          }
        }
      }
    }
  }

 private:
  // With these, a tile's sums and its packed weights stay in a core's L2 cache.
  static constexpr int kMaxTileSlots = 1024;
  static constexpr int64_t kMaxColumns = 64;
  static constexpr int64_t kMaxDepth = 256;
  static_assert(kMaxColumns % Product::kPanelColumns == 0);

  template <class Pack>
  cpu::DenseMatrix<Sum> multiply(const Tile& tile, const Block& block, const Pack& pack) const {
    cpu::DenseMatrix<Sum> sums =
        cpu::DenseMatrix<Sum>::Zero(tile.slots(), round_up(block.columns, Product::kPanelColumns));
    Product product(std::min(group_inputs_, kMaxDepth), block.columns);
    std::vector<typename Product::Row> rows(tile.slots());
    for (int tap = 0; tap < table_.taps; ++tap) {
      const std::span<const Tile::Pair> pairs = tile.pairs(tap);
      for (int64_t input = 0; input < group_inputs_ && !pairs.empty(); input += kMaxDepth) {
        const int64_t column = block.group * group_inputs_ + input;
        for (size_t i = 0; i < pairs.size(); ++i) {
          rows[i] = {&features_(pairs[i].source, column), &sums(pairs[i].slot, 0)};
        }
        const int64_t depth = std::min(kMaxDepth, group_inputs_ - input);
        pack(product, Slice{tap, block, input, depth});
        product.add_to({rows.data(), pairs.size()}, depth, features_.column_stride);
      }
    }
    return sums;
  }

  GatherTable table_;
  Matrix<const Sum> features_;
  int64_t groups_, group_inputs_, group_outputs_;
};

/// A row is read once for each tap, so narrow features are widened beforehand, into `memory`.
template <class Sum, class T>
Matrix<const Sum> widen(const Matrix<const T>& features, cpu::DenseMatrix<Sum>& memory) {
  if constexpr (std::is_same_v<T, Sum>) {
    return features;
  } else {
    const int64_t rows = features.rows;
    const int64_t columns = features.columns;
    memory.resize(rows, columns);
    cpu::fill(
        Matrix<Sum>(memory.data(), rows, columns, columns, 1),
        [&](int64_t row, int64_t column) { return static_cast<float>(features(row, column)); });
    return {memory.data(), rows, columns, columns, 1};
  }
}

}  // namespace hotlayers::sparse
