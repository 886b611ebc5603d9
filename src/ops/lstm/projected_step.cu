// The steps of a projected layer whose weights do not stay on the chip. Each product here is one
// kernel, which also finishes what it has multiplied. A block takes 16 units of a few tiles of
// sequences. Its warps share out the depth, load both operands from L2 straight into their
// fragments, and add up their sums in shared memory.

#include "ops/lstm/numerics.cuh"
#include "ops/lstm/tile_sums.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {
namespace {

/// The product with the hidden state, and then the cells.
struct Recur : LstmStep<1> {
  /// A unit's rows of weights, and a block's tiles.
  static constexpr int kRows = kGates, kTiles = 4;

  HOTLAYERS_HOST_DEVICE int width() const { return layer.padded_units(); }
  __device__ int depth() const { return layer.padded_outputs(); }
  __device__ const void* weights() const { return layer.weights; }
  __device__ const void* operand() const { return buffers.operand; }

  template <class T>
  __device__ void take(const Item<1>& item, const gpu::Vector<float, kRows>& sums) const {
    finish<GpuNumerics<T>>(item, {{{sums[0], sums[1], sums[2], sums[3]}}});
  }
};

struct Project : Step {
  static constexpr int kRows = 1, kTiles = 2;

  HOTLAYERS_HOST_DEVICE int width() const { return layer.padded_outputs(); }
  __device__ int depth() const { return layer.padded_units(); }
  __device__ const void* weights() const { return layer.projection; }
  __device__ const void* operand() const { return buffers.projection_operand; }

  template <class T>
  __device__ void take(const Item<1>& item, const gpu::Vector<float, kRows>& sums) const {
    emit<T>(item, AlignedVector<float, 1>{sums[0]});
  }
};

/// The output's gradient goes back through the projection, and then through the cells.
struct Unproject : LstmGradStep<1> {
  static constexpr int kRows = 1, kTiles = 4;

  HOTLAYERS_HOST_DEVICE int width() const { return layer.padded_units(); }
  __device__ int depth() const { return layer.padded_outputs(); }
  __device__ const void* weights() const { return layer.projection; }
  __device__ const void* operand() const { return buffers.projection_operand; }

  template <class T>
  __device__ void take(const Item<1>& item, const gpu::Vector<float, kRows>& sums) const {
    finish<GpuNumerics<T>>(item, AlignedVector<float, 1>{sums[0]});
  }
};

template <class Math, class Work>
using SumsOf = TileSums<Math, Work::kRows, Work::kTiles>;

template <class Math, class Work>
__global__ void __launch_bounds__(kProductThreads, 1)
    multiply_and_finish(const __grid_constant__ Work work) {
  using T = typename Math::Element;
  using Sums = SumsOf<Math, Work>;
  constexpr int kRows = Work::kRows, kTiles = Work::kTiles;
  extern __shared__ __align__(16) std::byte memory[];
  const int first_unit = blockIdx.x * kWarpUnits;
  const int first_sequence = blockIdx.y * Sums::kColumns;
  const int direction = blockIdx.z, group = gpu::lane_index() / 4, member = gpu::lane_index() % 4;
  const int packets = work.depth() * sizeof(T) / 16;
  // Past the last unit or sequence, lanes repeat it.
  const auto weights_of = [&](int unit) {
    const int64_t row = direction * work.width() + min(first_unit + unit, work.width() - 1);
    return static_cast<const uint4*>(work.weights()) + row * kRows * packets;
  };
  const auto operand_of = [&](int column) {
    const int sequence = min(first_sequence + column, work.sequences - 1);
    const int64_t row = direction * work.layer.batch + sequence;
    return static_cast<const uint4*>(work.operand()) + row * packets;
  };
  gpu::await_earlier_kernels();

  Sums sums;
#pragma unroll(8 / kRows)
  for (int first = gpu::warp_index() * 4; first < packets; first += kProductWarps * 4) {
    const auto load = [&](const uint4* row) {
      return first + member < packets ? __ldcg(row + first + member) : uint4{};
    };
    gpu::Vector<uint4, kTiles> columns;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) columns[tile] = load(operand_of(tile * 8 + group));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums.add(row, load(weights_of(group) + row * packets),
               load(weights_of(group + 8) + row * packets), columns);
    }
  }

  sums.finish(reinterpret_cast<typename Sums::Partial*>(memory), kProductWarps,
              work.sequences - first_sequence, work.width() - first_unit,
              [&](int column, int unit, const typename Sums::Sums& totals) {
                const auto item = work.template item_from<1>(direction, first_sequence + column,
                                                             first_unit + unit, work.width());
                work.template take<T>(item, totals);
              });
}

template <class Work>
void launch(const Context& context, const Work& work) {
  const dim3 grid(ceil_div(work.width(), kWarpUnits),
                  ceil_div(work.sequences, Work::kTiles * kMaxColumns), work.layer.directions);
  gpu::dispatch_math(work.layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (!std::is_same_v<Math, gpu::Float64Math>) {
      constexpr int kBytes = kProductWarps * sizeof(typename SumsOf<Math, Work>::Partial);
      const gpu::LaunchShape shape{grid, kProductThreads, kBytes, context.stream};
      gpu::launch(multiply_and_finish<Math, Work>,
                  shape.with_dependent_launch(gpu::supports_dependent_launch(context)), work);
    }
  });
}

}  // namespace

void projected_step(const Context& context, const Step& step) {
  launch(context, Recur{step});
  launch(context, Project{step});
}

void projected_grad_step(const Context& context, const Step& step) {
  launch(context, Unproject{step});
}

}  // namespace hotlayers::lstm_detail
