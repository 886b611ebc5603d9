#include <cooperative_groups.h>

#include "gpu/barrier.cuh"
#include "ops/norm/resident.cuh"

namespace hotlayers::norms {
namespace {

/// A block's sums go straight into every block's shared memory, and count themselves on a barrier
/// there. A barrier across the cluster would also wait for the last row's stores.
class ClusterExchange {
  struct Buffer {
    uint4 sums[DeviceFacts::kMaxClusterSize];
    gpu::Barrier arrived;
  };

 public:
  __device__ ClusterExchange(const Config& config, const Scratch&) : config_(config) {}

  __device__ void begin() const {
    if (threadIdx.x < 2) buffer_of(threadIdx.x).arrived.init(1);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cooperative_groups::this_cluster().sync();
  }

  __device__ float2 sum(uint32_t round, float2 value) const {
    Buffer& buffer = buffer_of(round);
    if (threadIdx.x < config_.blocks) {
      buffer.arrived.store_in_block(threadIdx.x, &buffer.sums[__clusterRelativeBlockRank()],
                                    {__float_as_uint(value.x), __float_as_uint(value.y)});
    }
    if (threadIdx.x == 0) buffer.arrived.arrive_after_bytes(config_.blocks * sizeof(uint4));
    buffer.arrived.wait(round / 2);

    const int lanes = 1 << (32 - __clz(config_.blocks - 1));
    const int block = threadIdx.x & (lanes - 1);
    const uint4 bits = block < config_.blocks ? buffer.sums[block] : uint4{};
    return sum_lanes({__uint_as_float(bits.x), __uint_as_float(bits.y)}, lanes);
  }

 private:
  __device__ static Buffer& buffer_of(uint32_t round) {
    __shared__ Buffer buffers[2];
    return buffers[round % 2];
  }

  const Config& config_;
};

}  // namespace

template <class Pass>
void run_in_clusters(const Context& context, const Pass& problem, const Config& config,
                     const Scratch& scratch) {
  launch_resident<ClusterExchange>(context, problem, config, scratch, {.cluster = config.blocks});
}

template void run_in_clusters(const Context&, const Forward&, const Config&, const Scratch&);
template void run_in_clusters(const Context&, const Backward&, const Config&, const Scratch&);

}  // namespace hotlayers::norms
