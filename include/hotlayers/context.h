#pragma once

#include <hotlayers/export.h>
#include <hotlayers/tensor.h>

#include <cstddef>
#include <span>
#include <string>

struct CUstream_st;

namespace hotlayers {

/// Where and how an operator runs.
///
/// On a GPU an operator only enqueues work on `stream`. It neither allocates nor synchronises, so
/// it can be captured in a CUDA graph. On the CPU it has finished when it returns.
struct Context {
  Device device;
  /// A cudaStream_t.
  CUstream_st* stream = nullptr;
  /// Scratch memory on `device`, of the size that the operator's `*_workspace` function gives.
  /// Calls on one stream may share it.
  std::span<std::byte> workspace;
  /// Lets float32 products round their operands to TF32.
  bool allow_tf32 = false;
  /// Keeps to the kernels that every card from sm_80 on can run.
  bool portable = false;
  /// Sparse convolution times its candidate kernels on the first call of each kind of problem, and
  /// remembers the winner. That call synchronises. During stream capture nothing is timed.
  bool autotune = false;
};

/// The version, and the backends in this build.
HOTLAYERS_API std::string describe_build();

/// The context's device, and the family of kernels that runs on it.
HOTLAYERS_API std::string describe_device(const Context& context);

}  // namespace hotlayers
