#include "views.h"

#include <dlfcn.h>
#include <hotlayers/error.h>
#include <torch/csrc/stable/ops.h>

#include <string>

namespace hotlayers::bindings {
namespace {

constexpr int64_t kAllowTf32 = 1;
constexpr int64_t kPortable = 2;
constexpr int64_t kAutotune = 4;

DType dtype_of(const char* name, const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Double:
      return DType::kFloat64;
    case ScalarType::Int:
      return DType::kInt32;
    case ScalarType::Long:
      return DType::kInt64;
    default:
      throw InvalidArgument(std::string(name) + " is of type " + toString(tensor.scalar_type()) +
                            ", expected float16, bfloat16, float32 or float64 for values, and "
                            "int32 or int64 for indices");
  }
}

Device device_of(const char* name, const Tensor& tensor) {
  if (tensor.is_cuda()) return Device::cuda(tensor.get_device_index());
  if (tensor.is_cpu()) return Device::cpu();
  throw InvalidArgument(std::string(name) + " is on another kind of device, expected cpu or cuda");
}

CUstream_st* current_stream(int device) {
  // A CPU-only torch lacks this function, so a plain reference would stop the library loading.
  using Getter = AOTITorchError (*)(int32_t, void**);
  static auto* const getter = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (getter == nullptr || getter(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw DeviceError("hotlayers: this torch has no CUDA stream to give");
  }
  return static_cast<CUstream_st*>(stream);
}

Dims dims_of(torch::headeronly::IntHeaderOnlyArrayRef values) {
  return Dims(std::span(values.data(), values.size()));
}

}  // namespace

TensorView view_of(const char* name, const Tensor& tensor) {
  const Device device = device_of(name, tensor);
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(name, tensor), device,
          dims_of(tensor.sizes()), dims_of(tensor.strides())};
}

std::optional<ConstTensorView> view_of(const char* name, const std::optional<Tensor>& tensor) {
  if (!tensor) return std::nullopt;
  return view_of(name, *tensor);
}

Tensor new_tensor(const Tensor& like, const Dims& shape, std::optional<ScalarType> dtype) {
  return torch::stable::new_empty(like, {shape.begin(), shape.end()}, dtype);
}

Call::Call(const char* name, const Tensor& tensor, int64_t flags)
    : tensor_(tensor),
      context_{.device = device_of(name, tensor),
               .allow_tf32 = (flags & kAllowTf32) != 0,
               .portable = (flags & kPortable) != 0,
               .autotune = (flags & kAutotune) != 0} {
  if (context_.device.is_cuda()) context_.stream = current_stream(context_.device.index);
}

const Context& Call::with_workspace(size_t bytes) {
  if (bytes > 0) {
    workspace_ = new_tensor(tensor_, {static_cast<int64_t>(bytes)}, ScalarType::Byte);
    context_.workspace = {static_cast<std::byte*>(workspace_->mutable_data_ptr()), bytes};
  }
  return context_;
}

}  // namespace hotlayers::bindings
