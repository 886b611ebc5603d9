#pragma once

namespace hotlayers::gpu {

/// Waits for `threads` of the block, which may be in different code. __syncthreads has barrier 0.
template <int kBarrier>
__device__ void sync_threads(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

}  // namespace hotlayers::gpu
