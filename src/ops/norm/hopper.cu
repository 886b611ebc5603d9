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
  static constexpr bool kDependentLaunch = true;

  __device__ explicit ClusterExchange(const Scratch&) {}

  __device__ void begin() const {
    if (threadIdx.x == 0) buffer_of(0).arrived.init(1), buffer_of(1).arrived.init(1);
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    cooperative_groups::this_cluster().sync();
  }

  __device__ float2 sum(uint32_t round, float2 value) const {
    Buffer& buffer = buffer_of(round);
    if (threadIdx.x < gridDim.x) {
      buffer.arrived.store_in_block(threadIdx.x, &buffer.sums[blockIdx.x],
                                    {__float_as_uint(value.x), __float_as_uint(value.y)});
    }
    if (threadIdx.x == 0) buffer.arrived.arrive_after_bytes(gridDim.x * sizeof(uint4));
    buffer.arrived.wait(round / 2);

    const int block = threadIdx.x % DeviceFacts::kMaxClusterSize;
    const uint4 bits = block < gridDim.x ? buffer.sums[block] : uint4{};
    return sum_lanes<DeviceFacts::kMaxClusterSize>(
        {__uint_as_float(bits.x), __uint_as_float(bits.y)});
  }

 private:
  __device__ static Buffer& buffer_of(uint32_t round) {
    __shared__ Buffer buffers[2];
    return buffers[round % 2];
  }
};

}  // namespace

template <class Pass>
void launch_hopper(const Context& context, const Pass& task, const Config& config,
                   const Scratch& scratch) {
  launch_resident<ClusterExchange>(context, task, config, scratch,
                                   {.cluster = config.is_clustered() ? config.blocks : 0});
}

template void launch_hopper(const Context&, const Forward&, const Config&, const Scratch&);
template void launch_hopper(const Context&, const Backward&, const Config&, const Scratch&);

}  // namespace hotlayers::norms
