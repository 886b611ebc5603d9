#pragma once

namespace hotlayers::gpu {

/// A hardware barrier for some of a block's warps. `id` is 1 to 15, as __syncthreads has 0, and
/// `threads` counts those that arrive and those that wait.
struct NamedBarrier {
  int id, threads;

  __device__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
  }
  __device__ void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  }
};

}  // namespace hotlayers::gpu
