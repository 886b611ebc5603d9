#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace hotlayers::gpu {

/// An mbarrier in shared memory, for sm_90.
class Barrier {
 public:
  __device__ void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// Arrives once this thread's earlier cp.async copies have landed.
  __device__ void arrive_after_copies() { cuda::ptx::cp_async_mbarrier_arrive_noinc(&state_); }

  /// Starts a bulk copy into shared memory, and arrives once it has landed.
  __device__ void arrive_after_bulk_copy(void* to, const void* from, uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &state_, bytes);
    cp_async_bulk(space_cluster, space_global, to, from, bytes, &state_);
  }

  /// Waits until the barrier has completed `round` + 1 times. Only the parity is compared, so the
  /// caller must know that the round before has completed.
  __device__ void wait(uint32_t round) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, round % 2)) {
    }
  }

 private:
  uint64_t state_;
};

}  // namespace hotlayers::gpu
