// One step of a few sequences in one launch. A warp takes one unit of up to four sequences. Its
// lanes share out the depth of that unit's rows of both weights, add up their sums, and each of the
// first four then updates one sequence's cell.

#include "gpu/runtime.cuh"
#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/single_step.h"
#include "ops/lstm/tuning.h"

namespace hotlayers::lstm_detail {
namespace {

/// A warp takes this much of the depth in one trip.
constexpr int kTripDepth = gpu::kWarpSize * kVectorWidth;

/// A lane's elements of one trip along a row, rounded to T. The first is at `k`. The others follow
/// it if the row is aligned, and else lie a warp apart, so that each load is still dense.
template <class T, class Stored, bool kAligned, class Real = gpu::Accumulator<T>>
__device__ AlignedVector<Real> load_trip(void* matrix, int row, int depth, int k) {
  const int64_t first = int64_t{row} * depth + k;
  AlignedVector<Stored> stored{};
  if constexpr (kAligned) {
    stored = AlignedVector<Stored>::at(matrix, first);
  } else {
    const Stored* from = static_cast<Stored*>(matrix) + first;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if (k + i * gpu::kWarpSize < depth) stored[i] = from[i * gpu::kWarpSize];
    }
  }
  return stored.template as<T>().template as<Real>();
}

/// Gives lane i the unit's products with row `first + i`.
template <class T, CellKind kKind, class Row, class Weight, bool kAligned,
          class Real = gpu::Accumulator<T>>
__device__ std::array<Real, kGates> multiply(const SingleStep& step, const Factors& factors,
                                             int first, int unit) {
  const int depth = factors.depth;
  Real sums[kWarpSequences][gates_of(kKind)] = {};
  for (int k = gpu::lane_index() * (kAligned ? kVectorWidth : 1); k < depth; k += kTripDepth) {
    AlignedVector<Real> values[kWarpSequences];
#pragma unroll
    for (int i = 0; i < kWarpSequences; ++i) {
      // Rows past the batch repeat its last, so that no branch keeps the loads from overlapping.
      values[i] =
          load_trip<T, Row, kAligned>(factors.rows.data, min(first + i, step.batch - 1), depth, k);
    }
#pragma unroll
    for (int gate = 0; gate < gates_of(kKind); ++gate) {
      const auto weight =
          load_trip<T, Weight, kAligned>(factors.weights.data, gate * step.units + unit, depth, k);
#pragma unroll
      for (int i = 0; i < kWarpSequences * kVectorWidth; ++i) {
        sums[i / kVectorWidth][gate] +=
            values[i / kVectorWidth][i % kVectorWidth] * weight[i % kVectorWidth];
      }
    }
  }

  std::array<Real, kGates> own{};
#pragma unroll
  for (int i = 0; i < kWarpSequences * gates_of(kKind); ++i) {
    Real sum = sums[i % kWarpSequences][i / kWarpSequences];
#pragma unroll
    for (int distance = gpu::kWarpSize / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(gpu::kFullWarp, sum, distance);
    }
    if (gpu::lane_index() == i % kWarpSequences) own[i / kWarpSequences] = sum;
  }
  return own;
}

/// Calls `body` with a zero of the type that the buffer holds.
template <class T, class Body>
__device__ auto with_type_of(const Buffer& buffer, const Body& body) {
  using Real = gpu::Accumulator<T>;
  return !std::is_same_v<T, Real> && buffer.wide ? body(Real{}) : body(T{});
}

template <class T, CellKind kKind>
__device__ auto multiply_any(const SingleStep& step, const Factors& factors, int first, int unit) {
  return with_type_of<T>(factors.rows, [&]<class Row>(Row) {
    return with_type_of<T>(factors.weights, [&]<class Weight>(Weight) {
      return factors.are_aligned
                 ? multiply<T, kKind, Row, Weight, true>(step, factors, first, unit)
                 : multiply<T, kKind, Row, Weight, false>(step, factors, first, unit);
    });
  });
}

template <class T, CellKind kKind>
__global__ void single_step(const __grid_constant__ SingleStep step) {
  // Neighbouring warps take the same unit, and so find its weights in L1.
  const int unit_warps = ceil_div(step.batch, kWarpSequences);
  const int warp = gpu::thread_index() / gpu::kWarpSize;
  const int unit = warp / unit_warps, first = warp % unit_warps * kWarpSequences;
  if (unit >= step.units) return;
  const auto of_input = multiply_any<T, kKind>(step, step.input, first, unit);
  const auto of_hidden = multiply_any<T, kKind>(step, step.hidden, first, unit);
  const int sequence = first + gpu::lane_index();
  if (gpu::lane_index() >= kWarpSequences || sequence >= step.batch) return;
  step.finish<kKind, GpuNumerics<T>>(sequence, unit, of_input, of_hidden);
}

}  // namespace

void step_in_warps(const Context& context, const Problem& problem, const SingleStep& step) {
  const int64_t warps = int64_t{step.units} * ceil_div(step.batch, kWarpSequences);
  gpu::dispatch_float(problem.dtype, [&]<class T>(T) {
    gpu::launch_for_each(
        problem.is_gru ? single_step<T, CellKind::kGru> : single_step<T, CellKind::kLstm>,
        warps * gpu::kWarpSize, context.stream, step);
  });
}

}  // namespace hotlayers::lstm_detail
