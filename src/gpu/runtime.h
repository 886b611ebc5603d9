#pragma once

#include <hotlayers/context.h>

#include <functional>

// The CUDA runtime, as host code without CUDA's headers sees it.

namespace hotlayers::gpu {

/// Makes the context's device current, and restores the caller's afterwards.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Context& context);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int device_;
  int previous_ = 0;
};

/// A DeviceGuard, and a range that names the operator in a profile.
class OperatorScope {
 public:
  OperatorScope(const Context& context, const char* name);
  OperatorScope(const OperatorScope&) = delete;
  OperatorScope& operator=(const OperatorScope&) = delete;
  ~OperatorScope();

 private:
  DeviceGuard guard_;
};

bool is_capturing(const Context& context);

/// The least time that `enqueue`'s work takes in a few runs. It synchronises.
float time_microseconds(const Context& context, const std::function<void()>& enqueue);

}  // namespace hotlayers::gpu
