// A single step's products and cells in one launch, for a large batch. A block takes 32 units of
// 128 sequences, and its warps share each trip of 64 bytes along the depth through shared memory.
// The weights get there through registers, where they are rounded to the input's type, so they may
// be wide or unaligned. The next trip loads while this one is multiplied.

#include "gpu/async_copy.cuh"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/single_step.h"
#include "ops/lstm/tile_sums.cuh"

namespace hotlayers::lstm_detail {
namespace {

/// A trip of 16 rows. Each half holds packet t of row g at 4g + t, as lane (g, t) multiplies it.
using Panel = uint4[2][gpu::kWarpSize];

/// A warp loads one panel of each operand. Its weights are one gate of 16 units.
struct Stage {
  Panel weights[kProductWarps], rows[kProductWarps];
};

/// A warp's panel of weights, on its way through registers. Past its last row it repeats that one.
template <class T, class Stored, bool kIsAligned>
class WeightPanel {
  static constexpr int kWidth = kIsAligned ? kPacket<T> : 1;
  static constexpr int kRowLanes = kTripDepth<T> / kWidth, kRowsAtOnce = gpu::kWarpSize / kRowLanes;
  static constexpr int kLoads = kWarpUnits / kRowsAtOnce;
  using Piece = gpu::Vector<Stored, kWidth>;

 public:
  __device__ WeightPanel(const Matrix& weights, int first_row, int last_row)
      : weights_(weights),
        first_(static_cast<const Stored*>(weights.buffer.data) + first_row * weights.stride),
        last_(last_row - first_row) {}

  __device__ void load(int trip) {
    const int k = trip * kTripDepth<T> + gpu::lane_index() % kRowLanes * kWidth;
    is_inside_ = k < weights_.columns;
    if (!is_inside_) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t row = min(i * kRowsAtOnce + gpu::lane_index() / kRowLanes, last_);
      pieces_[i].load(first_ + k + row * weights_.stride);
    }
  }

  __device__ void store(Panel& panel) const {
    auto* to = reinterpret_cast<gpu::Vector<T, kWidth>*>(panel) + gpu::lane_index();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Piece piece = is_inside_ ? pieces_[i].get() : Piece{};
      if constexpr (std::is_same_v<T, Stored>) {
        to[i * gpu::kWarpSize] = piece;
      } else {
        to[i * gpu::kWarpSize] = gpu::convert<T>(piece);
      }
    }
  }

 private:
  const Matrix& weights_;
  const Stored* first_;
  int last_;
  bool is_inside_;
  gpu::Fetched<Piece> pieces_[kLoads];
};

template <class Math>
class StagedStep {
  using T = typename Math::Element;
  using Sums = TileSums<Math, kGates, step_tiles(false)>;
  static_assert(kStagedUnits == 2 * kWarpUnits && kStagedSequences == kGates * Sums::kColumns);

 public:
  union Shared {
    Stage stages[2];
    typename Sums::Partial partials[kProductWarps];
  };

  /// Neighbouring blocks take the same units, and so find their weights in L2.
  __device__ StagedStep(const SingleCells& work, Shared& shared)
      : work_(work),
        shared_(shared),
        first_unit_(blockIdx.x / ceil_div(work.batch, kStagedSequences) * kStagedUnits),
        first_sequence_(blockIdx.x % ceil_div(work.batch, kStagedSequences) * kStagedSequences) {}

  __device__ void run() {
#pragma unroll 1
    for (const Factors& factors : work_.factors) {
      if (factors.rows.columns == 0) continue;
      using Real = gpu::Accumulator<T>;
      const bool is_aligned = factors.weights.is_aligned;
      if (!std::is_same_v<T, Real> && factors.weights.buffer.wide) {
        is_aligned ? add<WeightPanel<T, Real, true>>(factors)
                   : add<WeightPanel<T, Real, false>>(factors);
      } else {
        is_aligned ? add<WeightPanel<T, T, true>>(factors) : add<WeightPanel<T, T, false>>(factors);
      }
    }

    __syncthreads();
    sums_.share(shared_.partials);
    finish();
  }

 private:
  /// Neighbouring threads take neighbouring units, so that their accesses are dense.
  __device__ void finish() const {
    constexpr int kLanes = kStagedUnits / kStepWidth;
    const int unit = threadIdx.x % kLanes * kStepWidth;
    if (first_unit_ + unit >= work_.padded_width()) return;
    const int columns = min(work_.batch - first_sequence_, kStagedSequences);
#pragma unroll 1
    for (int column = threadIdx.x / kLanes; column < columns; column += kProductThreads / kLanes) {
      const auto& partial = shared_.partials[unit / kWarpUnits * kGates + column / Sums::kColumns];
      std::array<AlignedVector<float, kStepWidth>, kGates> sums;
#pragma unroll
      for (int i = 0; i < kStepWidth; ++i) {
        const auto own = partial[column % Sums::kColumns][unit % kWarpUnits + i];
#pragma unroll
        for (int gate = 0; gate < kGates; ++gate) sums[gate][i] = own[gate];
      }
      work_.finish<GpuNumerics<T>>(first_sequence_ + column, first_unit_ + unit, sums);
    }
  }

  template <class Weights>
  __device__ __forceinline__ void add(const Factors& factors) {
    const int warp = gpu::warp_index();
    const int gate_row = factors.gate_of(warp % kGates) * work_.width;
    const int unit = min(first_unit_ + warp / kGates * kWarpUnits, work_.width - 1);
    Weights weights(factors.weights, gate_row + unit, gate_row + work_.width - 1);
    const auto fetch = [&](int trip) {
      weights.load(trip);
      fetch_rows(factors.rows, trip, shared_.stages[stage_].rows[warp]);
    };

    const int trips = ceil_div(factors.rows.columns, kTripDepth<T>);
    fetch(0);
#pragma unroll 1
    for (int trip = 0; trip < trips; ++trip) {
      Stage& stage = shared_.stages[stage_];
      weights.store(stage.weights[warp]);
      gpu::wait_for_copies<0>();
      __syncthreads();
      stage_ ^= 1;
      if (trip + 1 < trips) fetch(trip + 1);
      multiply(stage, warp, factors.gap);
    }
  }

  __device__ void fetch_rows(const Matrix& rows, int trip, Panel& panel) const {
    const int lane = gpu::lane_index(), k = trip * kTripDepth<T> + lane % 4 * kPacket<T>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int sequence = first_sequence_ + gpu::warp_index() * 16 + half * 8 + lane / 4;
      gpu::copy_or_zero_async(gpu::shared_address(&panel[half][lane]),
                              static_cast<const T*>(rows.buffer.data) + sequence * rows.stride + k,
                              sequence >= work_.batch || k >= rows.columns);
    }
    __pipeline_commit();
  }

  __device__ __forceinline__ void multiply(const Stage& stage, int warp, int gap) {
    const int lane = gpu::lane_index();
    gpu::Vector<uint4, Sums::kColumns / 8> columns;
#pragma unroll
    for (int tile = 0; tile < Sums::kColumns / 8; ++tile) {
      columns[tile] = stage.rows[warp % kGates * 2 + tile / 2][tile % 2][lane];
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const Panel& weights = stage.weights[warp / kGates * kGates + gate];
      if (gate != gap) sums_.add(gate, weights[0][lane], weights[1][lane], columns);
    }
  }

  const SingleCells& work_;
  Shared& shared_;
  int first_unit_, first_sequence_;
  int stage_ = 0;
  Sums sums_;
};

template <class Math>
__global__ void __launch_bounds__(kProductThreads, 2)
    staged_single_step(const __grid_constant__ SingleCells work) {
  extern __shared__ __align__(16) std::byte memory[];
  gpu::await_earlier_kernels();
  StagedStep<Math>(work, *reinterpret_cast<typename StagedStep<Math>::Shared*>(memory)).run();
}

}  // namespace

void staged_step(const Context& context, DType dtype, const SingleCells& work) {
  gpu::dispatch_math(dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (sizeof(typename Math::Element) == 2 || std::is_same_v<Math, gpu::Tf32Math>) {
      const gpu::LaunchShape shape{
          ceil_div(work.width, kStagedUnits) * ceil_div(work.batch, kStagedSequences),
          kProductThreads, sizeof(typename StagedStep<Math>::Shared), context.stream};
      gpu::launch(staged_single_step<Math>,
                  shape.with_dependent_launch(gpu::supports_dependent_launch(context)), work);
    }
  });
}

}  // namespace hotlayers::lstm_detail
