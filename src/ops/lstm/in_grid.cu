#include <cuda_awbarrier_primitives.h>

#include <cuda/atomic>

#include "ops/lstm/persistent.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {
namespace {

/// Packets pass through a ring of slots in L2. A slot holds kEmpty until its packet arrives, so a
/// receiver polls the data itself, and needs no separate flag. So a step costs one write and one
/// read, and no barrier across the grid.
///
/// A sender empties its place half a ring ahead. Every block has left that slot, since none lags
/// by more than two steps. A fence every few turns, on both sides, orders the emptying
/// before the reads that come half a ring later.
class GridExchange {
  /// A NaN in every type, as is the word below it.
  static constexpr uint32_t kEmpty = 0xFFFFFFFF;
  static constexpr int kFenceInterval = 7;
  /// The packets that a thread has registers to read at once.
  static constexpr int kBatch = 4;
  static_assert(2 * kMaxTiles <= kRingSlots / 2 && 2 * kFenceInterval < kRingSlots / 2);

 public:
  struct Route {
    /// Offsets into the ring. `to` is negative for a thread without a packet.
    int to, emptied;
  };

  __device__ GridExchange(const Plan& plan, const Launch& launch, std::byte* shared)
      : plan_(plan),
        ring_(launch.ring + int64_t{team_in_launch()} * kRingSlots * slot_bytes()),
        shared_(shared) {
    if (threadIdx.x == 0) __mbarrier_init(barrier(), kProductThreads);
    __syncthreads();
  }

  __device__ Route route(Turn turn, int column, int at) const {
    const int in_slot = column * plan_.vector_bytes + at;
    return {column < plan_.columns && at % 16 == 0 ? slot_at(turn.count(plan_)) + in_slot : -1,
            slot_at(turn.count(plan_) + kRingSlots / 2) + in_slot};
  }

  template <class Piece>
  __device__ void send(const Route& route, int skip, const Piece& piece) const {
    const uint4 packet = gather_packet(piece);
    if (route.to < 0) return;
    store(ring_ + (route.to + skip),
          gpu::map_words(packet, [](uint32_t word) { return min(word, kEmpty - 1); }));
    store(ring_ + (route.emptied + skip), {kEmpty, kEmpty, kEmpty, kEmpty});
  }

  __device__ void flush(Turn turn) const { fence_at_times(turn); }

  __device__ void receive(Turn turn) const {
    fence_at_times(turn);
    // The warps take the columns in turn, and those that have the same one share it out.
    const int column_bits = 32 - __clz(plan_.columns - 1);
    const int warp = threadIdx.x / gpu::kWarpSize;
    const int column = warp & ((1 << column_bits) - 1);
    if (column < plan_.columns) {
      collect(shared_ + vector_at(plan_, 0, column),
              ring_ + (slot_at(turn.count(plan_)) + column * plan_.vector_bytes),
              (warp >> column_bits) * gpu::kWarpSize + gpu::lane_index(),
              kProductThreads >> column_bits);
    }
    // A second named barrier would do, but racecheck mistakes it for the one where the roles meet.
    const auto token = __mbarrier_arrive(barrier());
    while (!__mbarrier_test_wait(barrier(), token)) {
    }
  }

  __device__ static int buffer_of(Turn) { return 0; }

 private:
  /// Copies a vector as it arrives.
  __device__ void collect(std::byte* to, const std::byte* from, int thread, int threads) const {
    const int stride = threads * 16;
#pragma unroll 1
    for (int at = thread * 16; at < plan_.vector_bytes;) {
      uint4 packets[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (at + i * stride < plan_.vector_bytes) packets[i] = load(from + (at + i * stride));
      }
      uint32_t highest = 0;
#pragma unroll
      for (const uint4& packet : packets) {
        highest = max(max(highest, max(packet.x, packet.y)), max(packet.z, packet.w));
      }
      if (highest == kEmpty) continue;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, at += stride) {
        if (at < plan_.vector_bytes) *reinterpret_cast<uint4*>(to + at) = packets[i];
      }
    }
  }

  __device__ void fence_at_times(Turn turn) const {
    if (turn.count(plan_) % kFenceInterval != 0) return;
    cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
  }

  __device__ int team_in_launch() const {
    return (blockIdx.y * gridDim.x + blockIdx.x) / plan_.blocks;
  }
  __device__ __mbarrier_t* barrier() const { return reinterpret_cast<__mbarrier_t*>(shared_); }
  __device__ int slot_bytes() const { return plan_.columns * plan_.vector_bytes; }
  __device__ int slot_at(uint32_t turn) const { return turn % kRingSlots * slot_bytes(); }

  __device__ static void store(std::byte* to, uint4 words) {
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w));
  }

  __device__ static uint4 load(const std::byte* from) {
    uint4 words;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
    return words;
  }

  const Plan& plan_;
  std::byte* ring_;
  std::byte* shared_;
};

}  // namespace

void recur_in_grid(const Context& context, const Wave& wave, const Plan& plan, std::byte* ring) {
  for (int first = 0; first < plan.teams; first += plan.resident_teams) {
    gpu::check(cudaMemsetAsync(ring, 0xFF, plan.ring_bytes(), context.stream));
    launch_teams<GridExchange>(context, wave, plan,
                               std::min(plan.resident_teams, plan.teams - first), {first, ring},
                               {.cooperative = true});
  }
}

}  // namespace hotlayers::lstm_detail
