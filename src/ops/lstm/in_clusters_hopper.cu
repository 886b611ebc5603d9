#include <cooperative_groups.h>

#include "gpu/barrier.cuh"
#include "ops/lstm/persistent.cuh"
#include "ops/lstm/time_loop.h"

namespace hotlayers::recurrent {
namespace {

/// Each packet goes straight into every block's shared memory, and counts itself on a barrier
/// there, so a step costs one trip across the cluster and no cluster-wide barrier.
///
/// Two buffers a tile are enough: nobody can send step n + 2 before it has this block's step n + 1,
/// which leaves after step n has been read. A block receives all that is sent to it before it ends.
class ClusterExchange {
 public:
  __device__ ClusterExchange(const Plan& plan, const Launch&, std::byte* shared)
      : plan_(plan),
        barriers_(reinterpret_cast<gpu::Barrier*>(shared)),
        vectors_(shared + plan.vectors_at) {
    if (threadIdx.x < 2 * plan.tiles) barriers_[threadIdx.x].init(1);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cooperative_groups::this_cluster().sync();
  }

  template <class Message>
  __device__ void send(int step, int tile, int column, int unit, const Message& message) const {
    constexpr int kLanes = 16 / sizeof(Message);
    const uint4 packet = gather_packet(message);
    if (column >= plan_.columns) return;
    const int buffer = buffer_of(step, tile);
    const std::byte* to = vectors_of(buffer) + column * plan_.vector_stride + unit / kLanes * 16;
    // The lanes that share a packet share out the blocks.
#pragma unroll 1
    for (int block = unit % kLanes; block < plan_.blocks; block += kLanes) {
      barriers_[buffer].store_in_block(block, to, packet);
    }
  }

  __device__ void flush(int, int) const {}

  __device__ const std::byte* receive(int step, int tile) const {
    const int buffer = buffer_of(step, tile);
    if (threadIdx.x == kThreads - 1) {
      barriers_[buffer].arrive_after_bytes(plan_.columns * plan_.vector_bytes);
    }
    barriers_[buffer].wait(step / 2);
    return vectors_of(buffer);
  }

 private:
  __device__ static int buffer_of(int step, int tile) { return 2 * tile + (step & 1); }
  __device__ std::byte* vectors_of(int buffer) const {
    return vectors_ + buffer * plan_.columns * plan_.vector_stride;
  }

  const Plan& plan_;
  gpu::Barrier* barriers_;
  std::byte* vectors_;
};

}  // namespace

void recur_in_clusters(const Context& context, const Recurrence& layer, const Plan& plan) {
  launch_teams<ClusterExchange>(context, layer, plan, plan.teams, {}, {.cluster = plan.blocks});
}

}  // namespace hotlayers::recurrent
