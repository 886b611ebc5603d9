// A step of many sequences in one launch: a wgmma product whose epilogue is the cells, so the sums
// never reach device memory. A block takes a tile of sequences and units, and each warpgroup 64 of
// those sequences. Two blocks share a multiprocessor, so that one multiplies while the other waits
// for its rows. A tile whose sequences have all ended multiplies nothing.

#include "gpu/runtime.cuh"
#include "gpu/tensor_map.cuh"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/step_prefetch.cuh"
#include "ops/lstm/stepwise.h"

namespace hotlayers::lstm_detail {
namespace {

constexpr int kPair = 2;

struct Operands {
  /// [places, directions, depth], and [directions x units, gates, depth].
  gpu::MatrixMap previous, weights;
  int depth;
};

/// A unit has `kRows` rows of weights: one in the backward pass, and else its cell's gates.
template <class Math, int kRows, int kColumns, int kUnits>
class FusedStep {
  using T = typename Math::Element;
  using Numerics = PersistentNumerics<Math>;
  using Pair = AlignedVector<float, kPair>;
  static constexpr Pass kPass = kRows == 1 ? Pass::kBackward : Pass::kForward;
  static constexpr int kGap = recurrent_gap(kRows == kGates ? CellKind::kLstm : CellKind::kGru);
  static constexpr int kWidth = kRows * kUnits, kStageDepth = gpu::kPanelRowBytes / sizeof(T);

  struct alignas(1024) Stage {
    T previous[kColumns][kStageDepth], weights[kRows][kUnits][kStageDepth];
  };
  static constexpr int kStages = (100 << 10) / sizeof(Stage);

 public:
  static constexpr int kThreads = kColumns / gpu::kWgmmaRows * gpu::kWarpgroupWarps * gpu::kWarpSize;

  struct Shared {
    union {
      Stage stages[kStages];
      /// The padding puts neighbouring sequences in different banks.
      float sums[kColumns][kWidth + 8];
    };
    /// Each column's first.
    Item items[kColumns];
    gpu::Barrier landed[kStages];
  };

  /// Neighbouring blocks take the same sequences, whose rows then lie together.
  __device__ FusedStep(const Step& step, const Operands& operands, Shared& shared)
      : step_(step),
        operands_(operands),
        shared_(shared),
        first_unit_(blockIdx.x % ceil_div(step.layer.padded_units(), kUnits) * kUnits),
        first_place_(blockIdx.x / ceil_div(step.layer.padded_units(), kUnits) * kColumns),
        columns_(min(step.sequences - first_place_, kColumns)) {}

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
    if (threadIdx.x < kStages) shared_.landed[threadIdx.x].init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    const bool multiplies = __syncthreads_or(later_steps >= ahead);
    const bool is_live = __syncthreads_or(later_steps >= 0);
    gpu::await_earlier_kernels();

    if (multiplies) multiply();
    if (unit() >= step_.layer.padded_units()) return;
    if constexpr (kPass == Pass::kForward) {
      update(CellStep<kPair>{step_}, is_live);
    } else if (!is_extra) {
      update(CellGradStep<kPair>{step_}, is_live);
    } else {
      for (int column = first_column(); column < columns_; column += kColumnsAtOnce) {
        const Item item = item_of(column);
        if (item.is_active()) InitialGradStep<kPair>{step_}.finish<Numerics>(item, sum_of(column, 0));
      }
    }
  }

 private:
  static constexpr int kLanes = kUnits / kPair, kColumnsAtOnce = kThreads / kLanes;
  /// The items whose loads are in flight together.
  static constexpr int kBatch = 4;

  __device__ int unit() const { return first_unit_ + threadIdx.x % kLanes * kPair; }
  __device__ static int first_column() { return threadIdx.x / kLanes; }
  __device__ Item item_of(int column) const { return shared_.items[column].shifted(unit()); }
  __device__ Pair sum_of(int column, int row) const {
    return Pair::at(shared_.sums[column], row * kUnits + threadIdx.x % kLanes * kPair);
  }

  __device__ void fetch(int trip) const {
    if (threadIdx.x != 0 || trip * kStageDepth >= operands_.depth) return;
    Stage& stage = shared_.stages[trip % kStages];
    gpu::Barrier& landed = shared_.landed[trip % kStages];
    landed.arrive_after_bytes(sizeof(Stage));
    operands_.previous.load(stage.previous, landed, first_place_, blockIdx.y, trip * kStageDepth);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      operands_.weights.load(stage.weights[row], landed,
                             blockIdx.y * step_.layer.padded_units() + first_unit_,
                             row < kGap ? row : row + 1, trip * kStageDepth);
    }
  }

  /// Leaves the sums in shared memory.
  __device__ void multiply() const {
    for (int trip = 0; trip < kStages; ++trip) fetch(trip);
    if (unit() < step_.layer.padded_units() && threadIdx.x % 4 == 0) {
      for (int column = first_column(); column < columns_; column += kColumnsAtOnce) {
        prefetch_rows<T>(step_.layer, kPass, item_of(column));
      }
    }

    const int warp = gpu::warp_index();
    const int first_row = warp / gpu::kWarpgroupWarps * gpu::kWgmmaRows;
    float c[kWidth / 8][4] = {};
    gpu::pin_registers(c);
#pragma unroll 1
    for (int trip = 0; trip * kStageDepth < operands_.depth; ++trip) {
      const Stage& stage = shared_.stages[trip % kStages];
      const uint64_t a = gpu::swizzled_tile_descriptor(gpu::shared_address(stage.previous[first_row]));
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
      if (trip > 0) fetch(trip - 1 + kStages);
    }
    cute::warpgroup_wait<0>();
    gpu::pin_registers(c);

    __syncthreads();
    const int lane = gpu::lane_index();
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      Pair::at(shared_.sums[16 * warp + i % 2 * 8 + lane / 4], i / 2 * 8 + lane % 4 * kPair) = {
          c[i / 2][i % 2 * 2], c[i / 2][i % 2 * 2 + 1]};
    }
    __syncthreads();
  }

  template <class Cells>
  __device__ void update(const Cells& cells, bool is_live) const {
    if (!is_live) {
      for (int column = first_column(); column < columns_; column += kColumnsAtOnce) {
        cells.template clear<Numerics>(item_of(column));
      }
      return;
    }
    AlignedVector<Gates<float>, kPair> biases;
    if constexpr (kPass == Pass::kForward) biases = cells.template biases_of<float>(blockIdx.y, unit());
#pragma unroll 1
    for (int first = first_column(); first < columns_; first += kBatch * kColumnsAtOnce) {
      decltype(cells.template load<Numerics>({})) inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        inputs[i] = cells.template load<Numerics>(item_of(first + i * kColumnsAtOnce));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kColumnsAtOnce;
        if (column >= columns_) break;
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
    Pair gates[kGates] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) gates[row < kGap ? row : row + 1] = sum_of(column, row);
    return {{{gates[0][0], gates[1][0], gates[2][0], gates[3][0]},
             {gates[0][1], gates[1][1], gates[2][1], gates[3][1]}}};
  }

  const Step& step_;
  const Operands& operands_;
  Shared& shared_;
  int first_unit_, first_place_, columns_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, 2)
    fused_step(const __grid_constant__ Step step, const __grid_constant__ Operands operands,
               bool is_extra) {
  extern __shared__ __align__(1024) std::byte memory[];
  Block(step, operands, *reinterpret_cast<typename Block::Shared*>(memory)).run(is_extra);
}

template <class Math, int kRows, int kColumns, int kUnits>
void launch_steps(const Context& context, Step step) {
  using Block = FusedStep<Math, kRows, kColumns, kUnits>;
  constexpr bool kForward = kRows > 1;
  const Recurrence& layer = step.layer;
  const int units = layer.padded_units(), depth = kForward ? units : kGates * units;
  const gpu::MatrixMap weights({layer.weights, layer.dtype, context.device,
                                {layer.directions * units, kForward ? kGates : 1, depth}},
                               kUnits);
  const auto operands_with = [&](void* previous) {
    ConstTensorView view(previous, layer.dtype, context.device, {layer.batch, layer.directions, depth});
    view.strides = {depth, int64_t{layer.batch} * depth, 1};
    return Operands{gpu::MatrixMap(view, kColumns), weights, depth};
  };
  const std::array operands{operands_with(step.buffers.previous), operands_with(step.buffers.operand)};

  const int launches = layer.steps + (kForward ? 0 : 1);
  for (int done = 0; done < launches; ++done, step.buffers = step.buffers.next()) {
    step.step = kForward ? done : std::max(layer.steps - 1 - done, 0);
    step.sequences = layer.sequences_at(step.step);
    const dim3 grid(ceil_div(units, kUnits) * ceil_div(step.sequences, kColumns), layer.directions);
    const gpu::LaunchShape shape{grid, Block::kThreads, sizeof(typename Block::Shared), context.stream};
    // Blocks read the lengths before they wait, so the first launch must come after their writer.
    gpu::launch(fused_step<Block>, shape.with_dependent_launch(done > 0), step, operands[done % 2],
                done == layer.steps);
  }
}

template <class Math, int kRows, const auto& kTiles>
void launch_tile(const Context& context, const Step& first, FusedTile tile) {
  gpu::dispatch_config<kTiles>(tile, [&]<size_t kIndex>() {
    launch_steps<Math, kRows, kTiles[kIndex].columns, kTiles[kIndex].units>(context, first);
  });
}

}  // namespace

void fused_steps(const Context& context, const Step& first, Pass pass, FusedTile tile) {
  gpu::dispatch_math(first.layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (sizeof(typename Math::Element) == 2 || std::is_same_v<Math, gpu::Tf32Math>) {
      if (pass == Pass::kBackward) return launch_tile<Math, 1, kBackwardTiles>(context, first, tile);
      first.layer.is_gru
          ? launch_tile<Math, gates_of(CellKind::kGru), kForwardTiles>(context, first, tile)
          : launch_tile<Math, kGates, kForwardTiles>(context, first, tile);
    }
  });
}

}  // namespace hotlayers::lstm_detail
