#include <cooperative_groups.h>

#include "gpu/barrier.cuh"
#include "ops/lstm/time_loop.h"
#include "ops/lstm/warp_loop.cuh"

namespace hotlayers::lstm_detail {
namespace {

/// A team of a cluster, for twice the depth. A warp has eight units, and two tiles of two gates.
/// Its packets go straight into every block's shared memory, as ClusterExchange's do.
template <class Math, CellKind, int kCells>
class ClusterTeam {
  using T = typename Math::Element;
  static constexpr int kTrips = kMaxWarpSlices;

 public:
  static constexpr int kUnitsOfWarp = kWarpUnits / 2, kMostUnits = kProductWarps * kUnitsOfWarp;
  static constexpr int kColumns = 4 * kCells, kLaneUnits = 1, kLaneColumns = kCells;

  struct Shared {
    /// Steps take the two in turn. Each packet's columns lie together, so that a warp's stores to
    /// a block are dense. See `packet_of` for their order.
    uint4 vectors[2][4 * kTrips][kColumns];
    /// A warp's results, on their way into packets.
    T outgoing[kProductWarps][kColumns][kUnitsOfWarp];
    gpu::Barrier arrived[2];
  };

  __device__ static int unit() { return threadIdx.x / 4; }
  __device__ static int column() { return threadIdx.x % 4 * kCells; }

  __device__ ClusterTeam(const Recurrence& layer, const Plan& plan, const BlockShare& share,
                         Shared& shared)
      : shared_(shared), step_bytes_(plan.blocks * plan.units * share.columns * sizeof(T)) {
    const int own = share.first_unit + unit();
#pragma unroll
    for (int i = 0; i < 2 * kTrips; ++i) {
      const int tile = i % 2, trip = i / 2;
      weights_[i].load(layer, share.direction, trip, {own, 2 * tile}, {own, 2 * tile + 1});
    }
    const int sent_column = threadIdx.x % kPackets / kColumnPackets;
    const int first =
        (share.first_unit + threadIdx.x / gpu::kWarpSize * kUnitsOfWarp) * sizeof(T) / 16;
    destination_ = packet_of(first + threadIdx.x % kColumnPackets, sent_column);
    source_ = packet_of(threadIdx.x % 4, gpu::lane_index() * kColumns / gpu::kWarpSize);
    blocks_ = pinned(sent_column < share.columns ? plan.blocks : 0);

    clear_vectors(shared.vectors);
    if (threadIdx.x < 2) shared.arrived[threadIdx.x].init(1);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cooperative_groups::this_cluster().sync();
  }

  __device__ gpu::Vector<Gates<float>, kCells> multiply(int step) const {
    const uint4* packets = source_ + step % 2 * kBufferPackets;
    drain(step);
    // Each tile has two sums, as a product must wait for the one before it in its sum.
    float c[2][2][4] = {};
#pragma unroll
    for (int trip = 0; trip < kTrips; ++trip) {
      const uint4 b = packets[4 * trip * kColumns];
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        weights_[2 * trip + tile].add(c[tile][0], 0, b);
        weights_[2 * trip + tile].add(c[tile][1], 1, b);
      }
    }
    const auto sum = [&](int tile, int i) { return c[tile][0][i] + c[tile][1][i]; };
    gpu::Vector<Gates<float>, kCells> sums;
#pragma unroll
    for (int i = 0; i < kCells; ++i) sums[i] = {sum(0, i), sum(0, 2 + i), sum(1, i), sum(1, 2 + i)};
    return sums;
  }

  __device__ void send(int step, const gpu::Vector<gpu::Vector<T, 1>, kCells>& hidden) const {
    const int lane = gpu::lane_index();
    auto& outgoing = shared_.outgoing[threadIdx.x / gpu::kWarpSize];
#pragma unroll
    for (int i = 0; i < kCells; ++i) outgoing[column() + i][lane / 4] = hidden[i][0];
    __syncwarp();
    const uint4 packet =
        gpu::map_words(reinterpret_cast<const uint4*>(outgoing)[lane % kPackets], as_operand<Math>);
    __syncwarp();
    // The lanes that have the same packet share out the blocks.
#pragma unroll
    for (int first = 0; first < kMostBlocks; first += gpu::kWarpSize / kPackets) {
      const int block = first + lane / kPackets;
      if (block >= blocks_) continue;
      shared_.arrived[step % 2].store_in_block(block, destination_ + step % 2 * kBufferPackets,
                                               packet);
    }
  }

  __device__ static void flush() {}

  __device__ void drain(int step) const {
    if (threadIdx.x == 0) shared_.arrived[step % 2].arrive_after_bytes(step_bytes_);
    shared_.arrived[step % 2].wait(step / 2);
  }

 private:
  static constexpr int kColumnPackets = kUnitsOfWarp * sizeof(T) / 16;
  static constexpr int kPackets = kColumns * kColumnPackets;
  static constexpr int kBufferPackets = 4 * kTrips * kColumns;
  /// They have at least 32 units each.
  static constexpr int kMostBlocks = 64 * kTrips / sizeof(T) / 32;
  /// A barrier's rounds are told apart by a step's place in its chunk.
  static_assert(kChunkSteps % 4 == 0);

  /// In the first buffer. The swizzle puts the packets that a warp reads at once in different
  /// banks.
  __device__ uint4* packet_of(int packet, int column) const {
    return &shared_.vectors[0][packet][column ^ packet % 4 * kCells];
  }

  Shared& shared_;
  int step_bytes_;
  /// The blocks to send to, which is 0 for a lane whose column has no sequence.
  int blocks_;
  uint4 *source_, *destination_;
  TripWeights<Math> weights_[2 * kTrips];
};

}  // namespace

void recur_in_cluster_warps(const Context& context, const Wave& wave, const Plan& plan) {
  launch_warp_loop<ClusterTeam>(context, wave, plan);
}

}  // namespace hotlayers::lstm_detail
