#pragma once

namespace hotlayers::gpu {

/// On sm_90a, the warpgroups of a block trade registers, which the launch dealt equally.
template <int kRegisters, int kBlockThreads>
__device__ void set_registers() {
  if constexpr (kRegisters * kBlockThreads > 65536) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

}  // namespace hotlayers::gpu
