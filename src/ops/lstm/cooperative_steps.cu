// All the steps of a few sequences in one cooperative launch, for a layer that no team can hold.
// The whole grid shares out each product, and meets at a barrier before the next. A block keeps as
// many of its weights in shared memory as fit, and reads the others from L2 at every step.
//
// A block's warps share out a task's depth, load the operand straight into their fragments, and add
// up their sums in shared memory. Each thread then has two units of one sequence.

#include <cooperative_groups.h>

#include "ops/lstm/numerics.cuh"
#include "ops/lstm/step_prefetch.cuh"
#include "ops/lstm/stepwise.h"
#include "ops/lstm/tile_sums.cuh"

namespace hotlayers::lstm_detail {
namespace {

constexpr int kPairs = kWarpUnits / kPair;

struct Task {
  int direction, first_unit, part;
  /// The trips of the block's earlier tasks.
  int trips_before;

  __device__ int unit() const { return first_unit + threadIdx.x % kPairs * kPair; }
};

/// A block's share of one product. A unit has `kSums` sums, and weights for all but the `kGap`.
template <class Math, int kSums, int kTiles, int kGap = kSums>
class BlockProduct {
  static constexpr int kRows = kGap < kSums ? kSums - 1 : kSums;

 public:
  using Sums = TileSums<Math, kSums, kTiles>;

  /// Each thread copies the weights that it will read itself, so no barrier has to follow.
  __device__ BlockProduct(const Tiling& tiling, const Recurrence& layer, const void* weights,
                          std::byte* shared)
      : tiling_(tiling),
        layer_(layer),
        weights_(static_cast<const uint4*>(weights)),
        shared_(shared) {
    for_each_task([&](const Task& task) {
      const int trips = min(tiling.trips, tiling.held - task.trips_before);
      for (int trip = gpu::warp_index(); trip < trips; trip += kProductWarps) {
        const Weights loaded = load_weights(task, trip);
#pragma unroll
        for (int i = 0; i < kPair * kRows; ++i) held(task, trip, i) = loaded[i];
      }
    });
  }

  template <class Body>
  __device__ void for_each_task(const Body& body) const {
    const int tiles = ceil_div(tiling_.units, kWarpUnits);
#pragma unroll 1
    for (int index = blockIdx.x, before = 0; index < tiling_.tasks;
         index += gridDim.x, before += tiling_.trips) {
      const int tile = index / tiling_.parts, direction = tile < tiles ? 0 : 1;
      body(Task{direction, (tile - direction * tiles) * kWarpUnits, index - tile * tiling_.parts,
                before});
    }
  }

  /// This warp's sums for the places from `first` on. Past the `live` ones, lanes repeat the last.
  __device__ Sums multiply(const Task& task, const void* operand, int first, int live) const {
    const uint4* columns[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int place = min(first + tile * kMaxColumns + group(), live - 1);
      columns[tile] = static_cast<const uint4*>(operand) +
                      layer_.in_states(place, task.direction, tiling_.packets, 0);
    }
    Sums sums;
#pragma unroll 1
    for (int next = gpu::warp_index(); next < tiling_.trips; next += kBatch * kProductWarps) {
      gpu::Vector<uint4, kTiles> operands[kBatch];
      Weights weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int trip = next + i * kProductWarps, packet = packet_of(task, trip);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          operands[i][tile] = packet < 0 ? uint4{} : __ldcg(columns[tile] + packet);
        }
        weights[i] = weights_of(task, trip);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (next + i * kProductWarps >= tiling_.trips) break;
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          sums.add(row < kGap ? row : row + 1, weights[i][row], weights[i][kRows + row],
                   operands[i]);
        }
      }
    }
    return sums;
  }

  /// The whole block calls it. A thread without a column gets those of another.
  __device__ gpu::Vector<typename Sums::Sums, kPair> add_up(const Sums& sums) const {
    auto* partials = reinterpret_cast<typename Sums::Partial*>(shared_);
    __syncthreads();
    sums.share(partials);
    gpu::Vector<typename Sums::Sums, kPair> totals{};
    if (threadIdx.x / kPairs >= Sums::kColumns) return totals;
#pragma unroll
    for (int i = 0; i < kPair; ++i) {
      totals[i] = Sums::total(partials, kProductWarps, threadIdx.x / kPairs,
                              threadIdx.x % kPairs + i * kPairs);
    }
    return totals;
  }

 private:
  /// The trips whose loads are in flight together, for as many as a thread has registers.
  static constexpr int kBatch =
      (kRows == 1 ? 5 : 3) - (std::is_same_v<Math, gpu::Float32Math> ? 1 : 0);
  /// A product's rows g and g + 8 are the units 2g and 2g + 1.
  using Weights = gpu::Vector<uint4, kPair * kRows>;

  __device__ static int group() { return gpu::lane_index() / 4; }

  /// This lane's, which is negative past the task's depth.
  __device__ int packet_of(const Task& task, int trip) const {
    const int packet = (task.part * tiling_.trips + trip) * 4 + threadIdx.x % 4;
    return trip < tiling_.trips && packet < tiling_.packets ? packet : -1;
  }

  __device__ Weights load_weights(const Task& task, int trip) const {
    const int unit = task.first_unit + group() * kPair, packet = packet_of(task, trip);
    const uint4* from = weights_ +
                        int64_t{task.direction * tiling_.units + unit} * kRows * tiling_.packets +
                        packet;
    Weights weights{};
    if (packet < 0 || unit >= tiling_.units) return weights;
#pragma unroll
    for (int i = 0; i < kPair * kRows; ++i) weights[i] = __ldcg(from + i * tiling_.packets);
    return weights;
  }

  __device__ uint4& held(const Task& task, int trip, int i) const {
    auto* mine = reinterpret_cast<uint4*>(shared_ + tiling_.held_at) + gpu::lane_index();
    return mine[((task.trips_before + trip) * kPair * kRows + i) * gpu::kWarpSize];
  }

  __device__ Weights weights_of(const Task& task, int trip) const {
    if (trip >= min(tiling_.trips, tiling_.held - task.trips_before))
      return load_weights(task, trip);
    Weights weights;
#pragma unroll
    for (int i = 0; i < kPair * kRows; ++i) weights[i] = held(task, trip, i);
    return weights;
  }

  const Tiling& tiling_;
  const Recurrence& layer_;
  const uint4* weights_;
  std::byte* shared_;
};

template <class Math, Pass kPass, int kTiles, int kGap>
class CooperativeLoop {
  static constexpr bool kForward = kPass == Pass::kForward;
  static constexpr int kColumns = kTiles * kMaxColumns;
  using Numerics = PersistentNumerics<Math>;
  using Pair = AlignedVector<float, kPair>;

 public:
  __device__ CooperativeLoop(const Step& first, const CooperativePlan& plan, std::byte* shared)
      : layer_(first.layer),
        plan_(plan),
        buffers_(first.buffers),
        whole_(plan.whole, layer_, kForward ? layer_.weights : layer_.projection, shared),
        split_(plan.split, layer_, kForward ? layer_.projection : layer_.weights, shared) {
    for (int place = threadIdx.x; place < layer_.batch; ++place) {
      longest_ = max(longest_, layer_.length_of(layer_.sequence_at(place)));
    }
  }

  __device__ void run_forward() {
#pragma unroll 1
    for (int index = 0; index < layer_.steps; ++index, buffers_ = buffers_.next()) {
      const Step step = begin(index);
      multiply_whole(CellStep<kPair>{step}, buffers_.previous);
      if (layer_.projects) {
        multiply_split(buffers_.projection_operand);
        for_each_item(ProjectionStep<kPair>{step}, 0);
      }
      synchronize();
    }
  }

  __device__ void run_backward() {
#pragma unroll 1
    for (int index = layer_.steps - 1; index >= 0; --index) {
      const Step step = begin(index);
      if (layer_.projects) {
        for_each_item(ProjectionGradStep<kPair>{step}, 1);
        synchronize();
        multiply_whole(CellGradStep<kPair>{step}, buffers_.projection_operand);
      } else {
        for_each_item(CellGradStep<kPair>{step}, 1);
      }
      multiply_split(buffers_.operand);
    }
    for_each_item(InitialGradStep<kPair>{begin(0)}, 0);
  }

 private:
  __device__ Step begin(int index) {
    live_ = __syncthreads_count(longest_ > index);
    return {layer_, buffers_, index, layer_.is_packed ? live_ : layer_.batch};
  }

  /// Steps that are all padding pass nothing from one block to another.
  __device__ void synchronize() const {
    if (live_ > 0) cooperative_groups::this_grid().sync();
  }

  template <class Cells>
  __device__ void multiply_whole(const Cells& cells, const void* operand) const {
    whole_.for_each_task([&](const Task& task) {
#pragma unroll 1
      for (int first = 0; first < cells.sequences; first += kColumns) {
        const int end = min(first + kColumns, cells.sequences),
                  place = first + threadIdx.x / kPairs;
        // A thread without cells loads those of another, so that no load is behind a branch.
        const Item item = cells.item_at(task.direction, min(place, end - 1),
                                        min(task.unit(), cells.width() - kPair), cells.width());
        const bool exists = place < end && task.unit() < cells.width();
        if (exists && !item.is_active()) cells.template clear<Numerics>(item);
        if (first >= live_) continue;
        prefetch_rows<typename Math::Element>(layer_, kPass, item);
        const auto sums = whole_.multiply(task, operand, first, live_);
        const auto inputs = cells.template load<Numerics>(item);
        if constexpr (kForward) {
          const auto biases = cells.template biases_of<float>(task.direction, item.unit);
          const auto totals = cuda::std::bit_cast<decltype(biases)>(whole_.add_up(sums));
          if (exists && item.is_active())
            cells.template finish<Numerics>(item, inputs, totals, biases);
        } else {
          const auto totals = cuda::std::bit_cast<Pair>(whole_.add_up(sums));
          if (exists && item.is_active()) cells.template finish<Numerics>(item, inputs, totals);
        }
      }
    });
  }

  /// Waits for the operand, and leaves the sums of each part for all the blocks to read.
  __device__ void multiply_split(const void* operand) const {
    synchronize();
    split_.for_each_task([&](const Task& task) {
#pragma unroll 1
      for (int first = 0; first < live_; first += kColumns) {
        const auto totals = split_.add_up(split_.multiply(task, operand, first, live_));
        const int place = first + threadIdx.x / kPairs;
        if (place >= min(first + kColumns, live_) || task.unit() >= plan_.split.units) continue;
        totals.store(part(task.part) + layer_.in_states(place, task.direction,
                                                        layer_.padded_outputs(),
                                                        kGates * task.unit()));
      }
    });
    synchronize();
  }

  __device__ float* part(int index) const {
    const int64_t size = int64_t{layer_.directions} * layer_.batch * layer_.padded_outputs();
    return static_cast<float*>(buffers_.sums) + index * size;
  }

  /// Gives each item the sum of its parts, which the step `ahead` of this one has left.
  template <class Work>
  __device__ void for_each_item(const Work& work, int ahead) const {
    // Neighbouring warps lie in different blocks, so that few items still take all of them.
    const int first =
        (gpu::warp_index() * gridDim.x + blockIdx.x) * gpu::kWarpSize + gpu::lane_index();
#pragma unroll 1
    for (int64_t index = first; index < work.count(); index += gridDim.x * kProductThreads) {
      const Item item = work.item_of(index);
      if (!item.is_active()) {
        work.template clear<Numerics>(item);
        continue;
      }
      const int parts = item.later_steps >= ahead ? plan_.split.parts : 0;
      float2 sums[kMostParts];
#pragma unroll
      for (int i = 0; i < kMostParts; ++i) {
        sums[i] =
            i < parts ? __ldcg(reinterpret_cast<float2*>(part(i) + item.in_buffers)) : float2{};
      }
      const auto total = [&] {
        Pair total{};
#pragma unroll
        for (const float2& each : sums) total = total + Pair{each.x, each.y};
        return total;
      };
      if constexpr (std::is_same_v<Work, CellGradStep<kPair>>) {
        const auto inputs = work.template load<Numerics>(item);
        work.template finish<Numerics>(item, inputs, total());
      } else {
        work.template finish<Numerics>(item, total());
      }
    }
  }

  const Recurrence& layer_;
  const CooperativePlan& plan_;
  StepBuffers buffers_;
  BlockProduct<Math, kForward ? kGates : 1, kTiles, kGap> whole_;
  BlockProduct<Math, kGates, kTiles> split_;
  /// The most steps of any sequence from this thread's place on.
  int longest_ = 0;
  /// The places up to the last one whose sequence has the current step.
  int live_ = 0;
};

template <class Math, Pass kPass, int kTiles, int kGap = kGates>
__global__ void __launch_bounds__(kProductThreads, 1)
    recur_cooperatively(const __grid_constant__ Step first,
                        const __grid_constant__ CooperativePlan plan) {
  extern __shared__ __align__(16) std::byte memory[];
  CooperativeLoop<Math, kPass, kTiles, kGap> loop(first, plan, memory);
  if constexpr (kPass == Pass::kForward) {
    loop.run_forward();
  } else {
    loop.run_backward();
  }
}

}  // namespace

void cooperative_steps(const Context& context, const Step& first, Pass pass,
                       const CooperativePlan& plan) {
  const gpu::LaunchShape shape{
      dim3(plan.blocks), kProductThreads, plan.shared_bytes, context.stream, 0, true};
  gpu::dispatch_math(first.layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    if constexpr (!std::is_same_v<Math, gpu::Float64Math>) {
      gpu::dispatch_config<kCooperativeColumns>(plan.columns, [&]<size_t kIndex>() {
        constexpr int kTiles = kCooperativeColumns[kIndex] / kMaxColumns;
        constexpr int kGap = recurrent_gap(CellKind::kGru);
        const auto forward = first.layer.is_gru
                                 ? recur_cooperatively<Math, Pass::kForward, kTiles, kGap>
                                 : recur_cooperatively<Math, Pass::kForward, kTiles>;
        gpu::launch(
            pass == Pass::kForward ? forward : recur_cooperatively<Math, Pass::kBackward, kTiles>,
            shape, first, plan);
      });
    }
  });
}

}  // namespace hotlayers::lstm_detail
