#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "gpu/async_copy.cuh"

namespace hotlayers::gpu {

/// A barrier for this many of a block's threads, in whole warps. Only one such set may use it.
template <int kThreads>
__device__ void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// An mbarrier in shared memory, for sm_90.
class Barrier {
 public:
  __device__ void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// Arrives once this thread's earlier cp.async copies have landed.
  __device__ void arrive_after_copies() {
#if CCCL_VERSION >= 2008000
    cuda::ptx::cp_async_mbarrier_arrive_noinc(&state_);
#else
    asm volatile("cp.async.mbarrier.arrive.noinc.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
#endif
  }

  /// Arrives once asynchronous writes of this many bytes have landed. They may have begun already.
  __device__ void arrive_after_bytes(uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &state_, bytes);
  }

  /// Writes to another block of the cluster, where `to` is in this one. The bytes count on that
  /// block's copy of this barrier.
  __device__ void store_in_block(uint32_t block, const void* to, uint4 words) const {
    asm volatile(
        "{ .reg .b32 to, barrier;\n"
        "  mapa.shared::cluster.u32 to, %0, %2;\n"
        "  mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32\n"
        "      [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(shared_address(to)),
        "r"(shared_address(&state_)), "r"(block), "r"(words.x), "r"(words.y), "r"(words.z),
        "r"(words.w)
        : "memory");
  }

  /// Starts a bulk copy into shared memory, and arrives once it has landed.
  __device__ void arrive_after_bulk_copy(void* to, const void* from, uint32_t bytes) {
    using namespace cuda::ptx;
    arrive_after_bytes(bytes);
    cp_async_bulk(space_cluster, space_global, to, from, bytes, &state_);
  }

  /// Waits until the barrier has completed `round` + 1 times. Only the parity is compared, so the
  /// caller must know that the round before has completed. Round -1 has, from the start.
  __device__ void wait(uint32_t round) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, round % 2)) {
    }
  }

 private:
  uint64_t state_;
};

}  // namespace hotlayers::gpu
