#pragma once

#include <cuda_pipeline_primitives.h>

#include <concepts>
#include <cstddef>
#include <cstdint>

namespace hotlayers::gpu {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same value, for a hot loop. It goes through a shuffle, or the assembler would compute it
/// anew in every turn. A whole warp calls it.
template <std::integral Integer>
__device__ Integer held_in_register(Integer value) {
  return __shfl_sync(0xFFFFFFFF, value, threadIdx.x);
}

/// Likewise for a warp's pointer to shared memory, which would take a slow special register.
template <class T>
__device__ T* held_in_register(T* shared) {
  return static_cast<T*>(
      __cvta_shared_to_generic(__shfl_sync(0xFFFFFFFF, shared_address(shared), 0)));
}

/// Copies 16 bytes past the L1 cache.
__device__ inline void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
}

/// Copies 16 bytes past the L1 cache, or 8 through it, or writes zeros without touching `from`.
template <int kBytes = 16>
__device__ void copy_or_zero_async(uint32_t to, const void* from, bool zero) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred zero; setp.ne.b32 zero, %2, 0;\n"
        "  cp.async.cg.shared.global [%0], [%1], 16, zero; }" ::"r"(to),
        "l"(from), "r"(static_cast<int>(zero)));
  } else {
    static_assert(kBytes == 8);
    asm volatile(
        "{ .reg .pred zero; setp.ne.b32 zero, %2, 0;\n"
        "  cp.async.ca.shared.global [%0], [%1], 8, zero; }" ::"r"(to),
        "l"(from), "r"(static_cast<int>(zero)));
  }
}

/// Copies up to 16 of the bytes that are `left`, and fills the 16 up with zeros.
__device__ inline void copy_part_async(uint32_t to, const void* from, int left) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(min(max(left, 0), 16)));
}

/// Waits until at most this many of the thread's committed groups are in flight. Unlike CUDA's own,
/// it keeps the compiler from moving reads across it, so no barrier has to follow.
template <int kGroups>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

/// The block's threads copy `bytes`, a multiple of 16, as one committed group.
template <int kThreads>
__device__ void copy_block_async(std::byte* to, const std::byte* from, int bytes) {
  for (int at = 0; at < bytes; at += kThreads * 16) {
    const int mine = at + threadIdx.x * 16;
    if (mine < bytes) __pipeline_memcpy_async(to + mine, from + mine, 16);
  }
  __pipeline_commit();
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace hotlayers::gpu
