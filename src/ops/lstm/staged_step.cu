// A single step's products and cells in one launch, for a large batch. A block takes 32 units of
// 128 sequences, and its warps share each trip of 64 bytes along the depth through shared memory.
// The weights get there through registers, where they are rounded to the input's type, so they may
// be wide or unaligned. The next trip loads while this one is multiplied.

#include <cute/arch/copy_sm75.hpp>

#include "gpu/async_copy.cuh"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/single_step.h"
#include "ops/lstm/team.cuh"
#include "ops/lstm/tile_sums.cuh"

namespace hotlayers::lstm_detail {
namespace {

/// A trip of 16 rows.
struct Panel {
  uint4 packets[kWarpUnits * 4];

  /// The swizzle puts the same packet of eight rows in different banks.
  __device__ uint4* at(int row, int packet) { return packets + 4 * row + (packet ^ row / 2 % 4); }

  /// Each lane names a packet, and gets a word of each eight lanes' matrix, as a product takes it.
  __device__ uint4 load_matrices(int row, int packet) {
    uint4 words;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(at(row, packet)),
                                  words.x, words.y, words.z, words.w);
    return words;
  }
};

/// A warp loads one panel of each operand. Its weights are one gate of 16 units.
struct Stage {
  Panel weights[kProductWarps], rows[kProductWarps];
};

/// A warp's panel of weights, on its way through registers.
template <class T, class Stored, bool kIsAligned>
class WeightPanel {
  static constexpr int kWidth = kIsAligned ? kPacket<T> : 1;
  static constexpr int kRowLanes = kTripDepth<T> / kWidth, kRowsAtOnce = gpu::kWarpSize / kRowLanes;
  static constexpr int kLoads = kWarpUnits / kRowsAtOnce;
  using Piece = gpu::Vector<Stored, kWidth>;

 public:
  /// It reads so many `rows`. The others give sums that nobody uses.
  __device__ WeightPanel(const Matrix& weights, int first_row, int rows)
      : from_(pinned(static_cast<const Stored*>(weights.buffer.data) +
                     (first_row + row()) * weights.stride + column())),
        stride_(kRowsAtOnce * weights.stride),
        rows_(pinned(rows - int(row()))),
        left_(pinned(weights.columns - int(column()) + kTripDepth<T>)) {}

  /// Takes the next trip.
  __device__ void load() {
    left_ -= kTripDepth<T>;
    const int rows = left_ > 0 ? rows_ : 0;
    const Stored* from = from_;
#pragma unroll
    for (int i = 0; i < kLoads; ++i, from = pinned(from + stride_)) {
      if (i * kRowsAtOnce < rows) pieces_[i].load(in_global(from));
    }
    from_ += kTripDepth<T>;
  }

  __device__ void store(Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Piece piece = left_ > 0 ? pieces_[i].get() : Piece{};
      T* to = reinterpret_cast<T*>(panel.at(i * kRowsAtOnce + row(), column() / kPacket<T>)) +
              column() % kPacket<T>;
      if constexpr (std::is_same_v<T, Stored>) {
        piece.store(to);
      } else {
        gpu::convert<T>(piece).store(to);
      }
    }
  }

 private:
  __device__ static unsigned row() { return threadIdx.x % gpu::kWarpSize / kRowLanes; }
  __device__ static unsigned column() { return threadIdx.x % kRowLanes * kWidth; }

  const Stored* from_;
  int64_t stride_;
  /// Both count from this lane's own.
  int rows_, left_;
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
    const int lane = gpu::lane_index();
    const int unit = first_unit_ + warp / kGates * kWarpUnits;
    Weights weights(factors.weights, gate_of(warp % kGates, factors.gap) * work_.width + unit,
                    work_.width - unit);

    const Matrix& rows = factors.rows;
    const int sequence = first_sequence_ + warp * kWarpUnits + lane / 4, k = lane % 4 * kPacket<T>;
    const T* first = pinned(static_cast<const T*>(rows.buffer.data) + sequence * rows.stride + k);
    const auto fetch = [&](int trip) {
      weights.load();
      const int at = trip * kTripDepth<T>;
#pragma unroll
      for (int row = 0; row < kWarpUnits; row += 8) {
        gpu::copy_or_zero_async(
            gpu::shared_address(shared_.stages[stage_].rows[warp].at(row + lane / 4, lane % 4)),
            first + row * rows.stride + at,
            sequence + row >= work_.batch || at + k >= rows.columns);
      }
      __pipeline_commit();
    };

    const int trips = ceil_div(rows.columns, kTripDepth<T>);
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

  __device__ __forceinline__ void multiply(Stage& stage, int warp, int gap) {
    const int lane = gpu::lane_index();
    gpu::Vector<uint4, Sums::kColumns / 8> columns;
#pragma unroll
    for (int tile = 0; tile < Sums::kColumns / 8; ++tile) {
      columns[tile] =
          stage.rows[warp % kGates * 2 + tile / 2].load_matrices(tile % 2 * 8 + lane % 8, lane / 8);
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      Panel& weights = stage.weights[warp / kGates * kGates + gate];
      const uint4 a = weights.load_matrices(lane % 16, lane / 16);
      const uint4 b = weights.load_matrices(lane % 16, 2 + lane / 16);
      if (gate != gap) sums_.add(gate, {a.x, a.z, b.x, b.z}, {a.y, a.w, b.y, b.w}, columns);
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
