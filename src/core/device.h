#pragma once

#include <hotlayers/context.h>

#include <array>
#include <string>

namespace hotlayers {

/// What the choice of a kernel depends on.
struct DeviceFacts {
  static constexpr int kMaxClusterSize = 16;

  std::string name;
  /// 90 for sm_90.
  int architecture = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  /// By their size, with one block on each multiprocessor. Known on sm_90 only.
  std::array<int, kMaxClusterSize + 1> resident_clusters{};
};

inline bool uses_hopper_path(const DeviceFacts& device, bool portable) {
  return device.architecture == 90 && !portable;
}

/// Defined by the CUDA backend. Throws DeviceError for a device that cannot run it.
const DeviceFacts& device_facts(int index);

}  // namespace hotlayers
