// A step of many sequences in one launch: a wgmma product whose epilogue is the cells, so the sums
// never reach device memory. A block takes a tile of sequences and units, and each warpgroup 64 of
// those sequences. Two blocks share a multiprocessor, so that one multiplies while the other waits
// for its rows. A tile whose sequences have all ended multiplies nothing.
//
// Where the tiles are too few to fill the card, the blocks of a cluster split the depth of one.
// Each then adds up the sums of a share of its sequences, and updates their cells.

#include <cooperative_groups.h>

#include "gpu/runtime.cuh"
#include "gpu/tensor_map.cuh"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/step_prefetch.cuh"
#include "ops/lstm/stepwise.h"

namespace hotlayers::lstm_detail {
namespace {

struct Operands {
  /// [places, directions, depth], and [directions x units, gates, depth].
  gpu::MatrixMap previous, weights;
  /// Those of one block along the depth.
  int trips;
};

/// A unit has `kRows` rows of weights: one in the backward pass, and else its cell's gates.
template <class Math, int kRows, int kColumns, int kUnits, int kSplits>
class FusedStep {
  using T = typename Math::Element;
  using Numerics = PersistentNumerics<Math>;
  using Pair = AlignedVector<float, kPair>;
  static constexpr Pass kPass = kRows == 1 ? Pass::kBackward : Pass::kForward;
  static constexpr int kWidth = kRows * kUnits, kStageDepth = gpu::kPanelRowBytes / sizeof(T);

  struct alignas(1024) Stage {
    T previous[kColumns][kStageDepth], weights[kRows][kUnits][kStageDepth];
  };
  static constexpr int kStages = (100 << 10) / sizeof(Stage);

 public:
  static constexpr int kThreads =
      kColumns / gpu::kWgmmaRows * gpu::kWarpgroupWarps * gpu::kWarpSize;

  struct Shared {
    union {
      Stage stages[kStages];
      /// This block's share of the columns, from each block of the cluster. The padding puts
      /// neighbouring sequences in different banks.
      float sums[kColumns][kWidth + 8];
    };
    /// Each column's first.
    Item items[kColumns];
    gpu::Barrier landed[kStages];
  };

  /// Neighbouring clusters take the same sequences, whose rows then lie together.
  __device__ FusedStep(const Step& step, const Operands& operands, Shared& shared)
      : step_(step), operands_(operands), shared_(shared), split_(blockIdx.x % kSplits) {
    const int tile = blockIdx.x / kSplits, tiles = ceil_div(step.layer.padded_units(), kUnits);
    first_unit_ = tile % tiles * kUnits;
    first_place_ = tile / tiles * kColumns;
    columns_ = min(step.sequences - first_place_, kColumns);
  }

  /// The backward pass ends with a launch that `is_extra`, for the initial state's gradient.
  __device__ void run(bool is_extra) {
    // A backward step multiplies what the step after it has left.
    const int ahead = kPass == Pass::kBackward && !is_extra ? 1 : 0;
    int later_steps = -1;
    if (threadIdx.x < kColumns) {
      const int place = first_place_ + min(int(threadIdx.x), columns_ - 1);
      shared_.items[threadIdx.x] = step_.item_at(blockIdx.y, place, 0, step_.layer.padded_units());
      later_steps = shared_.items[threadIdx.x].later_steps;
    }
    const bool multiplies = __syncthreads_or(later_steps >= ahead);
    if (threadIdx.x == 0) {
      for (gpu::Barrier& landed : shared_.landed) landed.init(1);
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    }
    const bool is_live = __syncthreads_or(later_steps >= 0);
    gpu::await_earlier_kernels();

    if (multiplies) multiply();
    if (unit() >= step_.layer.padded_units()) return;
    if constexpr (kPass == Pass::kForward) {
      update(CellStep<kPair>{step_}, is_live);
    } else if (!is_extra) {
      update(CellGradStep<kPair>{step_}, is_live);
    } else {
      for (int column = first_column(); column < end_column(); column += kColumnsAtOnce) {
        const Item item = item_of(column);
        if (item.is_active())
          InitialGradStep<kPair>{step_}.finish<Numerics>(item, sum_of(column, 0));
      }
    }
  }

 private:
  static constexpr int kLanes = kUnits / kPair, kColumnsAtOnce = kThreads / kLanes;
  /// The columns whose cells each block has.
  static constexpr int kShare = kColumns / kSplits;
  /// The items whose loads are in flight together.
  static constexpr int kBatch = std::min(4, kShare / kColumnsAtOnce);

  __device__ int unit() const { return first_unit_ + threadIdx.x % kLanes * kPair; }
  __device__ int first_column() const { return split_ * kShare + threadIdx.x / kLanes; }
  __device__ int end_column() const { return min((split_ + 1) * kShare, columns_); }
  __device__ Item item_of(int column) const { return shared_.items[column].shifted(unit()); }

  __device__ Pair sum_of(int column, int row) const {
    Pair total{};
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      const int from = column + (split - split_) * kShare;
      total = total + Pair::at(shared_.sums[from], row * kUnits + threadIdx.x % kLanes * kPair);
    }
    return total;
  }

  __device__ void fetch(int trip) const {
    if (trip >= operands_.trips) return;
    Stage& stage = shared_.stages[trip % kStages];
    gpu::Barrier& landed = shared_.landed[trip % kStages];
    const int depth = (split_ * operands_.trips + trip) * kStageDepth;
    landed.arrive_after_bytes(sizeof(Stage));
    operands_.previous.load(stage.previous, landed, first_place_, blockIdx.y, depth);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      operands_.weights.load(stage.weights[row], landed,
                             blockIdx.y * step_.layer.padded_units() + first_unit_, row, depth);
    }
  }

  __device__ void multiply() const {
    if (threadIdx.x < kStages) fetch(threadIdx.x);
    if (unit() < step_.layer.padded_units() && threadIdx.x % 4 == 0) {
      for (int column = first_column(); column < end_column(); column += kColumnsAtOnce) {
        prefetch_rows<T>(step_.layer, kPass, item_of(column));
      }
    }

    const int first_row = gpu::warp_index() / gpu::kWarpgroupWarps * gpu::kWgmmaRows;
    float c[kWidth / 8][4] = {};
    gpu::pin_registers(c);
#pragma unroll 1
    for (int trip = 0; trip < operands_.trips; ++trip) {
      const Stage& stage = shared_.stages[trip % kStages];
      const uint64_t a =
          gpu::swizzled_tile_descriptor(gpu::shared_address(stage.previous[first_row]));
      const uint64_t b = gpu::swizzled_tile_descriptor(gpu::shared_address(stage.weights));
      shared_.landed[trip % kStages].wait(trip / kStages);
      cute::warpgroup_arrive();
#pragma unroll
      for (int at = 0; at < gpu::kPanelRowBytes; at += gpu::kWgmmaBytes) {
        gpu::wgmma<T>(c, gpu::advance_descriptor(a, at), gpu::advance_descriptor(b, at));
      }
      cute::warpgroup_commit_batch();
      // Once every warp is done with the trip before, its stage is free.
      cute::warpgroup_wait<1>();
      __syncthreads();
      if (trip > 0 && threadIdx.x == 0) fetch(trip - 1 + kStages);
    }
    cute::warpgroup_wait<0>();
    gpu::pin_registers(c);
    share_out(c);
  }

  /// Leaves each column's sums in the shared memory of the block that updates its cells.
  __device__ void share_out(const float (&c)[kWidth / 8][4]) const {
    const auto cluster = cooperative_groups::this_cluster();
    const auto synchronize = [&] { kSplits > 1 ? cluster.sync() : __syncthreads(); };
    synchronize();
    const int lane = gpu::lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = 16 * gpu::warp_index() + 8 * half + lane / 4;
      if (column >= columns_) continue;
      auto* to =
          reinterpret_cast<float2*>(shared_.sums[split_ * kShare + column % kShare]) + lane % 4;
      if constexpr (kSplits > 1) to = cluster.map_shared_rank(to, column / kShare);
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) to[4 * i] = {c[i][2 * half], c[i][2 * half + 1]};
    }
    synchronize();
  }

  template <class Cells>
  __device__ void update(const Cells& cells, bool is_live) const {
    const int end = end_column();
    if (!is_live) {
      for (int column = first_column(); column < end; column += kColumnsAtOnce) {
        cells.template clear<Numerics>(item_of(column));
      }
      return;
    }
    AlignedVector<Gates<float>, kPair> biases;
    if constexpr (kPass == Pass::kForward)
      biases = cells.template biases_of<float>(blockIdx.y, unit());
#pragma unroll 1
    for (int first = first_column(); first < end; first += kBatch * kColumnsAtOnce) {
      decltype(cells.template load<Numerics>({})) inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        inputs[i] =
            cells.template load<Numerics>(item_of(min(first + i * kColumnsAtOnce, end - 1)));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kColumnsAtOnce;
        if (column >= end) break;
        const Item item = item_of(column);
        if (!item.is_active()) {
          cells.template clear<Numerics>(item);
        } else if constexpr (kPass == Pass::kForward) {
          cells.template finish<Numerics>(item, inputs[i], gates_of(column), biases);
        } else {
          cells.template finish<Numerics>(item, inputs[i],
                                          item.later_steps > 0 ? sum_of(column, 0) : Pair{});
        }
      }
    }
  }

  __device__ AlignedVector<Gates<float>, kPair> gates_of(int column) const {
    constexpr int kGap = recurrent_gap(kRows == kGates ? CellKind::kLstm : CellKind::kGru);
    Pair gates[kGates] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) gates[row < kGap ? row : row + 1] = sum_of(column, row);
    AlignedVector<Gates<float>, kPair> by_unit;
#pragma unroll
    for (int i = 0; i < kPair; ++i)
      by_unit[i] = {gates[0][i], gates[1][i], gates[2][i], gates[3][i]};
    return by_unit;
  }

  const Step& step_;
  const Operands& operands_;
  Shared& shared_;
  /// This block's rank in its cluster.
  int split_;
  int first_unit_, first_place_, columns_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, 2)
    fused_step(const __grid_constant__ Step step, const __grid_constant__ Operands operands,
               bool is_extra) {
  extern __shared__ __align__(1024) std::byte memory[];
  Block(step, operands, *reinterpret_cast<typename Block::Shared*>(memory)).run(is_extra);
}

template <class Math, int kRows, int kColumns, int kUnits, int kSplits>
void launch_steps(const Context& context, Step step) {
  using Block = FusedStep<Math, kRows, kColumns, kUnits, kSplits>;
  constexpr bool kForward = kRows > 1;
  const Recurrence& layer = step.layer;
  const int units = layer.padded_units(), depth = kForward ? units : layer.recurrent_gates();
  const gpu::MatrixMap weights(
      {layer.weights, layer.dtype, context.device, {layer.directions * units, kRows, depth}},
      kUnits);
  const int trips = ceil_div(depth * size_of(layer.dtype), kSplits * gpu::kPanelRowBytes);
  const auto operands_with = [&](void* previous) {
    ConstTensorView view(previous, layer.dtype, context.device,
                         {layer.batch, layer.directions, depth});
    view.strides = {depth, int64_t{layer.batch} * depth, 1};
    return Operands{gpu::MatrixMap(view, kColumns), weights, trips};
  };
  const std::array operands{operands_with(step.buffers.previous),
                            operands_with(step.buffers.operand)};

  const int launches = layer.steps + (kForward ? 0 : 1);
  for (int done = 0; done < launches; ++done, step.buffers = step.buffers.next()) {
    step.step = kForward ? done : std::max(layer.steps - 1 - done, 0);
    step.sequences = layer.sequences_at(step.step);
    const dim3 grid(kSplits * ceil_div(units, kUnits) * ceil_div(step.sequences, kColumns),
                    layer.directions);
    const gpu::LaunchShape shape{grid, Block::kThreads, sizeof(typename Block::Shared),
                                 context.stream, kSplits > 1 ? kSplits : 0};
    // Blocks read the lengths before they wait, so the first launch must come after their writer.
    gpu::launch(fused_step<Block>, shape.with_dependent_launch(done > 0), step, operands[done % 2],
                done == layer.steps);
  }
}

template <class Math, int kRows, const auto& kTiles>
void launch_tile(const Context& context, const Step& first, FusedTile tile) {
  gpu::dispatch_config<kTiles>(tile, [&]<size_t kIndex>() {
    constexpr FusedTile kTile = kTiles[kIndex];
    launch_steps<Math, kRows, kTile.columns, kTile.units, kTile.splits>(context, first);
  });
}

}  // namespace

void fused_steps(const Context& context, const Step& first, Pass pass, FusedTile tile) {
  gpu::dispatch_math(first.layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (sizeof(typename Math::Element) == 2 || std::is_same_v<Math, gpu::Tf32Math>) {
      if (pass == Pass::kBackward)
        return launch_tile<Math, 1, kBackwardTiles>(context, first, tile);
      first.layer.is_gru
          ? launch_tile<Math, gates_of(CellKind::kGru), kForwardTiles>(context, first, tile)
          : launch_tile<Math, kGates, kForwardTiles>(context, first, tile);
    }
  });
}

}  // namespace hotlayers::lstm_detail
