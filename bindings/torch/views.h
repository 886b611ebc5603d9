#pragma once

#include <hotlayers/context.h>
#include <hotlayers/tensor.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

namespace hotlayers::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

/// `name` is for the error, if the type or the device is not one of ours.
TensorView view_of(const char* name, const Tensor& tensor);
std::optional<ConstTensorView> view_of(const char* name, const std::optional<Tensor>& tensor);

/// A new tensor on the device of `like`, by default of its type.
Tensor new_tensor(const Tensor& like, const Dims& shape,
                  std::optional<ScalarType> dtype = std::nullopt);

/// Contiguous, whatever the strides of `like`.
Tensor new_like(const Tensor& like);

/// The context of a call on a tensor's device and torch's current stream.
class Call {
 public:
  /// `flags` has the bits that hotlayers._native.flags sets.
  Call(const char* name, const Tensor& tensor, int64_t flags = 0);

  const Context& context() const { return context_; }

  /// The context with a workspace. torch's allocator orders its reuse after this stream's work.
  const Context& with_workspace(size_t bytes);

 private:
  Tensor tensor_;
  std::optional<Tensor> workspace_;
  Context context_;
};

}  // namespace hotlayers::bindings
