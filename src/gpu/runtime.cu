#include <hotlayers/error.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "core/device.h"
#include "gpu/runtime.cuh"

namespace hotlayers {

const DeviceFacts& device_facts(int index) {
  static std::mutex mutex;
  static std::map<int, DeviceFacts> known;
  const std::scoped_lock lock(mutex);
  if (const auto entry = known.find(index); entry != known.end()) return entry->second;

  cudaDeviceProp properties;
  gpu::check(cudaGetDeviceProperties(&properties, index));
  const DeviceFacts facts{properties.name, properties.major * 10 + properties.minor,
                          properties.multiProcessorCount,
                          static_cast<int>(properties.sharedMemPerBlockOptin)};
  if (facts.architecture < 80) {
    throw DeviceError(concat("hotlayers: ", facts.name, " is sm_", facts.architecture,
                             ", expected sm_80 (Ampere) or newer"));
  }
  return known.emplace(index, facts).first->second;
}

namespace gpu {
namespace {

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

Event make_event() {
  cudaEvent_t event;
  check(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would fail too.
  throw DeviceError(concat("hotlayers: CUDA reported: ", cudaGetErrorString(status)));
}

void allow_large_shared_memory(const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> allowed;
  int device;
  check(cudaGetDevice(&device));
  const std::scoped_lock lock(mutex);
  if (allowed.contains({device, kernel})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int bytes = device_facts(device).shared_bytes_per_block - attributes.sharedSizeBytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed.insert({device, kernel});
}

DeviceGuard::DeviceGuard(const Context& context) : device_(context.device.index) {
  device_facts(device_);  // Refuses a card that is too old.
  check(cudaGetDevice(&previous_));
  if (device_ != previous_) check(cudaSetDevice(device_));
}

DeviceGuard::~DeviceGuard() {
  if (device_ != previous_) cudaSetDevice(previous_);
}

OperatorScope::OperatorScope(const Context& context, const char* name) : guard_(context) {
  nvtxRangePushA(name);
}

OperatorScope::~OperatorScope() { nvtxRangePop(); }

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(context.stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

float time_microseconds(const Context& context, const std::function<void()>& enqueue) {
  constexpr int kRuns = 4;
  const Event start = make_event(), stop = make_event();
  float least = std::numeric_limits<float>::infinity();
  for (int run = 0; run < kRuns; ++run) {
    enqueue();  // Keeps the device busy while the timed run is enqueued.
    check(cudaEventRecord(start.get(), context.stream));
    enqueue();
    check(cudaEventRecord(stop.get(), context.stream));
    check(cudaEventSynchronize(stop.get()));
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
    least = std::min(least, 1000 * milliseconds);
  }
  return least;
}

}  // namespace gpu
}  // namespace hotlayers
