// The forward pass of a large batch. A cluster takes two tiles of sequences through time, and works
// on one while the other's hidden state travels. Each warpgroup keeps the weights of 16 units in
// shared memory, multiplies a tile with wgmma, and updates the cells where their sums lie. It
// writes their hidden state into its own block's next buffer, and copies that part to the others.
//
// Both operands lie as [16 bytes of the depth][row], so a warpgroup's part is one run of bytes.
// As in ClusterExchange, two buffers a tile are enough.

// For a product of 24 columns.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cooperative_groups.h>

#include "gpu/barrier.cuh"
#include "gpu/runtime.cuh"
#include "gpu/wgmma.cuh"
#include "ops/lstm/cells.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {
namespace {

constexpr int kWarpgroupThreads = gpu::kWarpgroupWarps * gpu::kWarpSize;

template <class T, CellKind kKind, int kColumns>
class WideTeam {
  using Cells = ForwardCells<gpu::SixteenBitMath<T>, kKind, 1>;
  /// A thread has one unit of every eighth sequence of a tile.
  static constexpr int kCells = kColumns / 8;
  static constexpr int kPartBytes = kWarpgroupUnits * kColumns * sizeof(T);

 public:
  __device__ WideTeam(const Recurrence& layer, const WidePlan& plan, std::byte* shared)
      : layer_(layer),
        plan_(plan),
        shared_(shared),
        warpgroup_(gpu::warp_index() / gpu::kWarpgroupWarps),
        first_unit_(blockIdx.x % plan.blocks * plan.units + warpgroup_ * kWarpgroupUnits),
        direction_(blockIdx.x / plan.blocks % layer.directions),
        first_sequence_(blockIdx.x / plan.blocks / layer.directions * kWideTiles * kColumns),
        receiver_(pinned((blockIdx.x + distance()) % plan.blocks)) {}

  __device__ void run() const {
    prepare_memory();
    const int steps = layer_.steps_of_team(first_sequence_);
    const Cells model(layer_, direction_, unit());
    Tile tiles[kWideTiles] = {Tile(model), Tile(model)};
#pragma unroll
    for (int index = 0; index < kWideTiles; ++index) {
#pragma unroll
      for (int i = 0; i < kCells; ++i) {
        auto& [cells, place, state] = tiles[index].own[i];
        const int sequence = first_sequence_ + index * kColumns + column(i);
        place = cells.place_of(0, sequence, cells.length_of(sequence));
        cells.fetch(place);
        write(2 * index, i, cells.start(place, state));
      }
      send(2 * index);
    }
    if (is_last_warpgroup()) pass_tensor_cores();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int index = 0; index < kWideTiles; ++index) take_turn(tiles[index], index, step, steps);
    }
    if (warpgroup_ == 0) await_tensor_cores();
    // Copies out of this block's memory may still be under way.
    cooperative_groups::this_cluster().sync();
  }

 private:
  struct Tile {
    struct Own {
      Cells cells;
      Place place{};
      typename Cells::State state{};
    };

    /// Copies of one model share the registers of all that does not change.
    __device__ explicit Tile(const Cells& model)
        : Tile(model, std::make_index_sequence<kCells>{}) {}
    template <size_t... kIndex>
    __device__ Tile(const Cells& model, std::index_sequence<kIndex...>)
        : own{(void(kIndex), Own{model})...} {}

    Own own[kCells];
  };

  /// In the product's result, a lane has rows g and g + 8, and columns 2t and 2t + 1. Each two
  /// values of g have a unit's gates, and trade halves, so that each has all four for one column.
  __device__ static int unit_of_row(int row) { return row / 16 * 4 + row % 8 / 2; }
  __device__ static int gate_of_row(int row) { return row % 2 * 2 + row / 8 % 2; }
  __device__ static bool is_odd() { return gpu::lane_index() / 4 % 2 != 0; }
  __device__ static int column(int i) { return 8 * i + gpu::lane_index() % 4 * 2 + is_odd(); }
  __device__ int unit() const {
    return first_unit_ + unit_of_row(threadIdx.x % kWarpgroupThreads / gpu::kWarpSize * 16 +
                                     gpu::lane_index() / 4);
  }

  __device__ static Gates<float> trade(const float (&c)[4]) {
    const float first = __shfl_xor_sync(gpu::kFullWarp, is_odd() ? c[0] : c[1], 4);
    const float second = __shfl_xor_sync(gpu::kFullWarp, is_odd() ? c[2] : c[3], 4);
    return is_odd() ? Gates<float>{first, second, c[1], c[3]}
                    : Gates<float>{c[0], c[2], first, second};
  }

  __device__ gpu::Barrier& barrier(int buffer) const {
    return reinterpret_cast<gpu::Barrier*>(shared_)[buffer];
  }
  __device__ std::byte* vectors(int buffer) const {
    return shared_ + WidePlan::kBarrierBytes + buffer * plan_.buffer_bytes;
  }
  __device__ std::byte* weights() const {
    return shared_ + plan_.weights_at + warpgroup_ * plan_.depth * gpu::kWgmmaRows * sizeof(T);
  }

  __device__ void prepare_memory() const {
    const int units = layer_.padded_units();
    // Two lanes load a sector.
    for (int i = threadIdx.x % kWarpgroupThreads; i < plan_.depth / 8 * gpu::kWgmmaRows;
         i += kWarpgroupThreads) {
      const int row = i / 2 % gpu::kWgmmaRows, packet = i / (2 * gpu::kWgmmaRows) * 2 + i % 2;
      const int unit = first_unit_ + unit_of_row(row);
      const T* from = static_cast<const T*>(layer_.weights) + 8 * packet +
                      ((direction_ * units + unit) * kGates + gate_of_row(row)) * units;
      gpu::copy_or_zero_async(
          gpu::shared_address(weights()) + (packet * gpu::kWgmmaRows + row) * 16, from,
          unit >= units || 8 * packet >= units);
    }
    __pipeline_commit();
    // The padding of the vectors meets zero weights, so it only has to be finite.
    for (int at = WidePlan::kBarrierBytes + threadIdx.x * 16; at < plan_.weights_at;
         at += blockDim.x * 16) {
      *reinterpret_cast<uint4*>(shared_ + at) = {};
    }
    if (threadIdx.x < 2 * kWideTiles) barrier(threadIdx.x).init(plan_.units / kWarpgroupUnits);
    gpu::wait_for_copies<0>();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cooperative_groups::this_cluster().sync();
  }

  __device__ void write(int buffer, int i, const typename Cells::Message& hidden) const {
    const int at = (unit() / 8 * kColumns + column(i)) * 16 + unit() % 8 * sizeof(T);
    *reinterpret_cast<T*>(vectors(buffer) + at) = hidden[0];
  }

  /// How many blocks further on this thread sends. The warps share them out, since each issues its
  /// copies one by one.
  __device__ static int distance() {
    return gpu::lane_index() * gpu::kWarpgroupWarps +
           threadIdx.x % kWarpgroupThreads / gpu::kWarpSize;
  }

  /// Each warpgroup arrives for its own part, and for one part of every other block.
  __device__ void send(int buffer) const {
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup_), "n"(kWarpgroupThreads) : "memory");
    if (distance() == 0) {
      barrier(buffer).arrive_after_bytes((plan_.blocks - 1) * kPartBytes);
    } else if (distance() < plan_.blocks) {
      barrier(buffer).copy_to_block(
          receiver_, vectors(buffer) + first_unit_ / kWarpgroupUnits * kPartBytes, kPartBytes);
    }
    __syncwarp();
  }

  /// The warpgroups multiply one after another. Side by side, they would all come to their cells at
  /// once, and leave the tensor cores idle.
  __device__ void await_tensor_cores() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + kMaxWarpgroups + warpgroup_),
                 "n"(2 * kWarpgroupThreads));
  }
  __device__ void pass_tensor_cores() const {
    const int next = is_last_warpgroup() ? 0 : warpgroup_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + kMaxWarpgroups + next), "n"(2 * kWarpgroupThreads));
  }
  __device__ bool is_last_warpgroup() const {
    return (warpgroup_ + 1) * kWarpgroupUnits == plan_.units;
  }

  __device__ __forceinline__ void start_product(float (&sums)[kCells][4], int buffer) const {
    uint64_t a = gpu::plain_tile_descriptor(gpu::shared_address(weights()), gpu::kWgmmaRows);
    uint64_t b = gpu::plain_tile_descriptor(gpu::shared_address(vectors(buffer)), kColumns);
    gpu::pin_registers(sums);
#pragma unroll 1
    for (int done = 0; done < plan_.depth; done += WidePlan::kDepthStep) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int at = 0; at < WidePlan::kDepthStep * sizeof(T); at += gpu::kWgmmaBytes) {
        gpu::wgmma<T>(sums, a, b);
        a = gpu::advance_descriptor(a, gpu::kWgmmaRows * gpu::kWgmmaBytes);
        b = gpu::advance_descriptor(b, kColumns * gpu::kWgmmaBytes);
      }
      cute::warpgroup_commit_batch();
    }
  }

  __device__ __forceinline__ void take_turn(Tile& tile, int index, int step, int steps) const {
    const int buffer = 2 * index + step % 2;
    Place next[kCells];
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      auto& [cells, place, state] = tile.own[i];
      next[i] = cells.place_of(min(step + 1, steps - 1), place.sequence, place.length);
      cells.prepare(place, state);
    }
#pragma unroll
    for (int i = 0; i < kCells; ++i) tile.own[i].cells.fetch(next[i]);

    float sums[kCells][4] = {};
    barrier(buffer).wait(step / 2);
    await_tensor_cores();
    start_product(sums, buffer);
    pass_tensor_cores();
    cute::warpgroup_wait<0>();
    gpu::pin_registers(sums);
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      write(buffer ^ 1, i, tile.own[i].cells.update(tile.own[i].place, {trade(sums[i])}));
    }
    if (step + 1 < steps) send(buffer ^ 1);
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      auto& [cells, place, state] = tile.own[i];
      cells.store(place, state);
      place = next[i];
    }
  }

  const Recurrence& layer_;
  const WidePlan& plan_;
  std::byte* shared_;
  int warpgroup_, first_unit_, direction_, first_sequence_, receiver_;
};

template <class T, CellKind kKind, int kColumns>
__global__ void __launch_bounds__(kMaxWarpgroups* kWarpgroupThreads, 1)
    recur_wide(const __grid_constant__ Recurrence layer, const __grid_constant__ WidePlan plan) {
  extern __shared__ __align__(128) std::byte memory[];
  WideTeam<T, kKind, kColumns>(layer, plan, gpu::held_in_register(memory)).run();
}

template <class T>
void launch(const Context& context, const Recurrence& layer, const WidePlan& plan) {
  gpu::dispatch_config<kWideColumns>(plan.columns, [&]<size_t kIndex>() {
    constexpr int kColumns = kWideColumns[kIndex];
    gpu::launch(layer.is_gru ? recur_wide<T, CellKind::kGru, kColumns>
                             : recur_wide<T, CellKind::kLstm, kColumns>,
                {.grid = dim3(plan.teams * plan.blocks),
                 .block = dim3(plan.units / kWarpgroupUnits * kWarpgroupThreads),
                 .shared_bytes = static_cast<int>(plan.shared_bytes()),
                 .stream = context.stream,
                 .cluster = plan.blocks},
                layer, plan);
  });
}

}  // namespace

void recur_in_wide_clusters(const Context& context, const Recurrence& layer, const WidePlan& plan) {
  layer.dtype == DType::kFloat16 ? launch<__half>(context, layer, plan)
                                 : launch<__nv_bfloat16>(context, layer, plan);
}

}  // namespace hotlayers::lstm_detail
