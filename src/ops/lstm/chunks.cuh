#pragma once

#include "gpu/async_copy.cuh"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/lstm/cell.h"
#include "ops/lstm/team.cuh"

namespace hotlayers::lstm_detail {

inline constexpr int kChunkSteps = 8;

/// What a block of a team without tiles has of a layer.
struct BlockShare {
  int direction, first_unit;
  /// The team has so many `columns`, which are the sequences from this place on.
  int first_place, columns;

  __device__ BlockShare(const Recurrence& layer, const Plan& plan)
      : direction(blockIdx.x / plan.blocks % layer.directions),
        first_unit(blockIdx.x % plan.blocks * plan.units),
        first_place(blockIdx.x / plan.blocks / layer.directions * plan.columns),
        columns(min(plan.columns, layer.batch - first_place)) {}

  /// It is past the batch for any further column.
  __device__ int sequence_of(const Recurrence& layer, int column) const {
    return column < columns ? layer.sequence_at(first_place + column) : layer.batch;
  }
};

/// Moves a block's rows between global and shared memory, a *chunk* of steps at a time, so that a
/// step itself needs no address in global memory. Each thread moves eight units of one step of one
/// or two sequences. All the warps wait meanwhile, so what that needs of the layer is kept in
/// registers.
template <class T, class Team>
class Chunks {
  static constexpr int kUnits = Team::kMostUnits, kColumns = Team::kColumns;
  /// The threads that move the same units of one step.
  static constexpr int kGroups = gpu::kWarpSize / Team::kUnitsOfWarp;

  /// The padding puts neighbouring sequences in different banks.
  struct GatesRow {
    Gates<T> units[kUnits];
    std::byte padding[128 / kColumns];
  };
  struct ResultsRow {
    T hidden[kUnits], previous[kUnits];
    std::byte padding[32];
  };

 public:
  struct alignas(16) Storage {
    /// Chunks take the two in turn. In training a step replaces its input's share with its sums.
    GatesRow gates[2][kChunkSteps][kColumns];
    ResultsRow results[kChunkSteps][kColumns];
  };

  /// Commits copies of the first two chunks' gates.
  __device__ Chunks(const Recurrence& layer, const BlockShare& share, Storage& storage)
      : lanes_(blockDim.x / (kGroups * kChunkSteps)),
        lane_(threadIdx.x % lanes_),
        step_(threadIdx.x / lanes_ / kGroups),
        parts_(pinned(ceil_div(
            max((layer.padded_units() - share.first_unit) / kVectorWidth * kParts - lane_, 0),
            lanes_))),
        units_(pinned(layer.padded_units() - share.first_unit - unit())),
        outputs_(pinned(layer.sequences.units - share.first_unit - unit())),
        reversed_(pinned<int>(layer.is_reversed(share.direction))),
        rows_per_position_(pinned(layer.rows_per_position())),
        first_rows_(pinned(layer.lengths.first_rows)),
        gates_(layer, layer.gates, share.direction,
               share.first_unit + lane_ * 16 / sizeof(Gates<T>)),
        cells_(layer, layer.cells, share.direction, share.first_unit + unit()),
        position_stride_(pinned(layer.sequences.position_stride)),
        unit_stride_(pinned(layer.sequences.unit_stride)) {
    const int first_column = threadIdx.x / lanes_ % kGroups * kOwnColumns;
    staged_ = reinterpret_cast<uint4*>(&storage.gates[0][step_][first_column]) + lane_;
    results_ = &storage.results[step_][first_column];
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      Column& column = columns_[i];
      column.sequence = share.sequence_of(layer, first_column + i);
      column.length = pinned(column.sequence < layer.batch ? layer.length_of(column.sequence) : -1);
      column.output = pinned(&layer.sequences.at<T>(origin_of(layer), column.sequence,
                                                    share.direction, share.first_unit + unit()));
#pragma unroll
      for (int chunk = 0; chunk < 3; ++chunk) column.positions[chunk] = position_of(column, chunk);
    }
    fetch(0, 0);
    fetch(1, 1);
  }

  /// Writes what a chunk's steps have left, and commits a copy of the second next chunk's gates.
  __device__ void finish(int chunk) {
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      const Column& column = columns_[i];
      const int position = column.positions[0];
      if (position < 0) continue;
      store_output(column, position, Values::load(results_[i].hidden + unit()));
      if (!cells_.exists()) continue;
      store_reserve(column, position, Values::load(results_[i].previous + unit()),
                    [&](int part) { return staged(chunk, i)[part * lanes_]; });
    }
    fetch(chunk, 2);
#pragma unroll
    for (Column& column : columns_) {
      column.positions = {column.positions[1], column.positions[2], position_of(column, chunk + 3)};
    }
  }

  /// The reserve is cleared too, so that all its bits are the same on every run.
  __device__ void clear_padding(int steps) const {
#pragma unroll
    for (const Column& column : columns_) {
      if (column.length < 0) continue;
#pragma unroll 1
      for (int time = column.length + step_; time < steps; time += kChunkSteps) {
        store_output(column, time, {});
        if (cells_.exists()) store_reserve(column, time, {}, [](int) { return uint4{}; });
      }
    }
  }

 private:
  using Values = gpu::Vector<T, kVectorWidth>;
  static constexpr int kOwnColumns = kColumns / kGroups;
  /// The packets of 16 bytes in the gates of a thread's units. The threads of a row take its
  /// packets in turn.
  static constexpr int kParts = kVectorWidth * sizeof(Gates<T>) / 16;

  struct Column {
    /// The length is negative past the batch.
    int sequence, length;
    T* output;
    /// Those of this thread's step in the current chunk and the next two. Negative past the length.
    cuda::std::array<int, 3> positions;
  };

  __device__ int unit() const { return lane_ * kVectorWidth; }

  __device__ int position_of(const Column& column, int chunk) const {
    const int step = chunk * kChunkSteps + step_;
    const int time = reversed_ ? column.length - 1 - step : step;
    if (step >= column.length) return -1;
    return first_rows_ == nullptr ? time : __ldg(first_rows_ + time);
  }
  __device__ uint32_t row_of(const Column& column, int position) const {
    return position * rows_per_position_ + column.sequence;
  }
  __device__ uint4* staged(int chunk, int i) const {
    return staged_ + (chunk % 2 * kChunkSteps * kColumns + i) * (sizeof(GatesRow) / 16);
  }

  /// Takes the place of `chunk`. What the layer lacks comes as zeros.
  __device__ void fetch(int chunk, int ahead) const {
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      const int position = columns_[i].positions[ahead];
      const auto* from = reinterpret_cast<uint4*>(gates_[row_of(columns_[i], position)]);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        gpu::copy_or_zero_async(gpu::shared_address(staged(chunk, i) + part * lanes_),
                                from + part * lanes_, position < 0 || part >= parts_);
      }
    }
    __pipeline_commit();
  }

  __device__ void store_output(const Column& column, uint32_t position, const Values hidden) const {
    T* to = in_global(column.output + position * position_stride_);
    const bool is_aligned = reinterpret_cast<uintptr_t>(to) % 16 == 0;
    if (outputs_ >= kVectorWidth && unit_stride_ == 1 && is_aligned) return hidden.store(to);
#pragma unroll
    for (int j = 0; j < kVectorWidth; ++j, to += unit_stride_) {
      if (j < outputs_) *to = hidden[j];
    }
  }

  template <class Packets>
  __device__ void store_reserve(const Column& column, int position, const Values previous,
                                const Packets& packet_of) const {
    const uint32_t row = row_of(column, position);
    uint4 sums[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) sums[part] = packet_of(part);
    if (units_ > 0) previous.store(cells_[row]);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part < parts_) reinterpret_cast<uint4*>(gates_[row])[part * lanes_] = sums[part];
    }
  }

  /// The threads that share a row, and this one's place among them.
  int lanes_, lane_;
  int step_;
  /// Of those that the layer has, from this thread's first on.
  int parts_, units_, outputs_;
  int reversed_, rows_per_position_;
  const int32_t* first_rows_;
  InRows<Gates<T>> gates_;
  InRows<T> cells_;
  int64_t position_stride_, unit_stride_;
  uint4* staged_;
  const ResultsRow* results_;
  Column columns_[kOwnColumns];
};

}  // namespace hotlayers::lstm_detail
