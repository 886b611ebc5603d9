#include "ops/lstm/persistent.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::recurrent {
namespace {

/// Packets pass through a ring of slots in L2, and are their own flags: a receiver reads until no
/// word is kEmpty. So a step costs one write and one read, and no barrier across the grid.
///
/// A sender empties its place half a ring ahead. Every block has left that slot, since none lags
/// by more than two steps of tiles. A fence every few tiles, on both sides, orders the emptying
/// before the reads that come half a ring later.
class GridExchange {
  /// A NaN in every type, as is the word below it.
  static constexpr uint32_t kEmpty = 0xFFFFFFFF;
  static constexpr int kFenceInterval = 7;
  static_assert(2 * kMaxTiles <= kRingSlots / 2 && 2 * kFenceInterval < kRingSlots / 2);

 public:
  __device__ GridExchange(const Plan& plan, const Launch& launch, std::byte* shared)
      : plan_(plan),
        ring_(launch.ring + int64_t{blockIdx.x / plan.blocks} * kRingSlots * slot_bytes()),
        vectors_(shared + plan.vectors_at) {
    __syncthreads();
  }

  template <class Message>
  __device__ void send(int step, int tile, int column, int unit, const Message& message) const {
    constexpr int kLanes = 16 / sizeof(Message);
    const uint4 packet = gather_packet(message);
    if (column >= plan_.columns || unit % kLanes != 0) return;
    const int at = column * plan_.vector_bytes + unit * sizeof(Message);
    const uint32_t turn = turn_of(step, tile);
    store(slot(turn) + at,
          gpu::map_words(packet, [](uint32_t word) { return min(word, kEmpty - 1); }));
    store(slot(turn + kRingSlots / 2) + at, {kEmpty, kEmpty, kEmpty, kEmpty});
  }

  __device__ void flush(int step, int tile) const {
    if (turn_of(step, tile) % kFenceInterval == 0) __threadfence();
  }

  __device__ const std::byte* receive(int step, int tile) const {
    const std::byte* from = slot(turn_of(step, tile));
    for (int at = threadIdx.x * 16; at < plan_.vector_bytes; at += kThreads * 16) {
      uint4 packets[kMaxColumns] = {};
      for (uint32_t highest = kEmpty; highest == kEmpty;) {
#pragma unroll
        for (int column = 0; column < kMaxColumns; ++column) {
          if (column < plan_.columns)
            packets[column] = load(from + column * plan_.vector_bytes + at);
        }
        highest = 0;
#pragma unroll
        for (const uint4& packet : packets) {
          highest = max(max(highest, max(packet.x, packet.y)), max(packet.z, packet.w));
        }
      }
#pragma unroll
      for (int column = 0; column < kMaxColumns; ++column) {
        if (column >= plan_.columns) continue;
        *reinterpret_cast<uint4*>(vectors_ + column * plan_.vector_stride + at) = packets[column];
      }
    }
    __syncthreads();
    return vectors_;
  }

 private:
  __device__ uint32_t turn_of(uint32_t step, int tile) const { return step * plan_.tiles + tile; }
  __device__ int slot_bytes() const { return plan_.columns * plan_.vector_bytes; }
  __device__ std::byte* slot(uint32_t turn) const {
    return ring_ + turn % kRingSlots * slot_bytes();
  }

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
  std::byte* vectors_;
};

}  // namespace

void recur_in_grid(const Context& context, const Recurrence& layer, const Plan& plan,
                   std::byte* ring) {
  for (int first = 0; first < plan.teams; first += plan.resident_teams) {
    gpu::check(cudaMemsetAsync(ring, 0xFF, plan.ring_bytes(), context.stream));
    launch_teams<GridExchange>(context, layer, plan,
                               std::min(plan.resident_teams, plan.teams - first), {first, ring},
                               {.cooperative = true});
  }
}

}  // namespace hotlayers::recurrent
