#include <cooperative_groups.h>

#include "gpu/barrier.cuh"
#include "ops/lstm/persistent.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {
namespace {

/// Each packet goes straight into every block's shared memory, and counts itself on a barrier
/// there, so a step costs one trip across the cluster and no cluster-wide barrier.
///
/// Two buffers a tile are enough: nobody can send step n + 2 before it has this block's step n + 1,
/// which leaves after step n has been read. A block receives all that is sent to it before it ends.
class ClusterExchange {
 public:
  struct Route {
    int to, buffer;
    /// The blocks to send to, which is 0 for a thread without a column.
    int blocks;
  };

  __device__ ClusterExchange(const Plan& plan, const Launch&, std::byte* shared)
      : plan_(plan), shared_(shared) {
    if (threadIdx.x < 2 * plan.tiles) barrier(threadIdx.x).init(1);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cooperative_groups::this_cluster().sync();
  }

  __device__ Route route(Turn turn, int column, int at) const {
    return {vector_at(plan_, buffer_of(turn), column) + (at & -16), buffer_of(turn),
            column < plan_.columns ? plan_.blocks : 0};
  }

  template <class Piece>
  __device__ void send(const Route& route, int skip, const Piece& piece) const {
    constexpr int kLanes = 16 / sizeof(Piece);
    const uint4 packet = gather_packet(piece);
    // The lanes that share a packet share out the blocks.
#pragma unroll 1
    for (int block = threadIdx.x % kLanes; block < route.blocks; block += kLanes) {
      barrier(route.buffer).store_in_block(block, shared_ + route.to + skip, packet);
    }
  }

  __device__ void flush(Turn) const {}

  __device__ void receive(Turn turn) const {
    gpu::Barrier& arrived = barrier(buffer_of(turn));
    if (threadIdx.x == 0) arrived.arrive_after_bytes(plan_.columns * plan_.vector_bytes);
    arrived.wait(static_cast<uint32_t>(turn.step) / 2);
  }

  __device__ static int buffer_of(Turn turn) { return 2 * turn.tile + (turn.step & 1); }

 private:
  __device__ gpu::Barrier& barrier(int buffer) const {
    return reinterpret_cast<gpu::Barrier*>(shared_)[buffer];
  }

  const Plan& plan_;
  std::byte* shared_;
};

}  // namespace

void recur_in_clusters(const Context& context, const Wave& wave, const Plan& plan) {
  const auto launch =
      plan.trades_registers ? launch_teams<ClusterExchange, true> : launch_teams<ClusterExchange>;
  launch(context, wave, plan, plan.teams, {}, {.cluster = plan.blocks});
}

}  // namespace hotlayers::lstm_detail
