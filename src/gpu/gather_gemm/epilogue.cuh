#pragma once

#include "gpu/gather_gemm/operands.h"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"

namespace hotlayers::gpu {

/// A warp's share of an output tile, of which a lane holds `kRows` rows.
template <class T, class Layout, int kRows, int kColumns>
struct WarpResult {
  using Sum = Accumulator<T>;
  static constexpr int kLaneColumns = kColumns / Layout::kLanes;

  /// The results of the tensor-core instructions, four to a lane.
  Sum sums[kRows / 2][kLaneColumns / 2][4] = {};
  /// The output row of each of this lane's rows. Negative ones are not stored.
  int destinations[kRows];

  /// `share` numbers this warp's rows among all that hold the same columns.
  __device__ __forceinline__ void finish(const Epilogue& epilogue, int column_tile, int64_t share) {
#pragma unroll
    for (int span = 0; span < kColumns / kSpan; ++span) {
      const int column = column_tile * kColumns + span * kSpan + Layout::lane_in_span() * kRun;
      if (epilogue.scale_and_shift != nullptr) scale_and_shift(epilogue, span, column);
      if (column < epilogue.columns) {
        if (epilogue.residual != nullptr) add_residual(epilogue, span, column);
        if (epilogue.relu) relu(span);
        store(epilogue, span, column);
      }
      if (epilogue.partial_sums != nullptr) store_partial_sums(epilogue, span, column, share);
    }
  }

 private:
  static constexpr int kRun = Layout::run(kColumns);
  static constexpr int kSpan = Layout::kLanes * kRun;
  using Run = Vector<T, kRun>;

  __device__ __forceinline__ Sum& at(int row, int span, int i) {
    return Layout::at(sums, row, span * kRun + i);
  }

  __device__ __forceinline__ void scale_and_shift(const Epilogue& epilogue, int span, int column) {
    const Sum* scales = static_cast<const Sum*>(epilogue.scale_and_shift) + column;
    const auto scale = Vector<Sum, kRun>::load(scales);
    const auto shift = Vector<Sum, kRun>::load(scales + epilogue.padded_columns);
#pragma unroll
    for (int i = 0; i < kRows * kRun; ++i) {
      Sum& value = at(i / kRun, span, i % kRun);
      value = value * scale[i % kRun] + shift[i % kRun];
    }
  }

  __device__ __forceinline__ void add_residual(const Epilogue& epilogue, int span, int column) {
    const T* residual = static_cast<const T*>(epilogue.residual) + column;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // Empty slots read row 0, so that no branch keeps the loads from overlapping.
      const int64_t source = max(destinations[row], 0);
      const Run run = Run::load(residual + source * epilogue.residual_stride);
#pragma unroll
      for (int i = 0; i < kRun; ++i) at(row, span, i) += static_cast<Sum>(run[i]);
    }
  }

  __device__ __forceinline__ void relu(int span) {
#pragma unroll
    for (int i = 0; i < kRows * kRun; ++i) {
      Sum& value = at(i / kRun, span, i % kRun);
      value = value < 0 ? 0 : value;  // Unlike max, this keeps a NaN.
    }
  }

  __device__ __forceinline__ void store(const Epilogue& epilogue, int span, int column) {
    T* output = static_cast<T*>(epilogue.output) + column;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Run run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = static_cast<T>(at(row, span, i));
      if (destinations[row] >= 0) {
        run.store(output + int64_t{destinations[row]} * epilogue.output_stride);
      }
    }
  }

  __device__ __forceinline__ void store_partial_sums(const Epilogue& epilogue, int span, int column,
                                                     int64_t share) {
    Sum* partial =
        static_cast<Sum*>(epilogue.partial_sums) + 2 * share * epilogue.padded_columns + column;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      Sum total = 0, squares = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        // As stored: batch norm must see the statistics of the values that it will read.
        const Sum value = static_cast<Sum>(static_cast<T>(at(row, span, i)));
        if (destinations[row] < 0) continue;
        total += value;
        squares += value * value;
      }
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        if ((distance & Layout::kRowLaneBits) == 0) continue;
        total += __shfl_xor_sync(kFullWarp, total, distance);
        squares += __shfl_xor_sync(kFullWarp, squares, distance);
      }
      if ((lane_index() & Layout::kRowLaneBits) == 0) {
        partial[i] = total;
        partial[epilogue.padded_columns + i] = squares;
      }
    }
  }
};

}  // namespace hotlayers::gpu
