#include <torch/csrc/stable/library.h>

#include <string>

#include "boxed.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

std::string describe_device_op(const Tensor& tensor, int64_t flags) {
  return describe_device(Call("describe_device: tensor", tensor, flags).context());
}

}  // namespace

STABLE_TORCH_LIBRARY(hotlayers, m) {
  m.def("describe_build() -> str");
  m.def("describe_device(Tensor tensor, int flags) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("describe_build", boxed<&describe_build>);
  m.impl("describe_device", boxed<&describe_device_op>);
}

}  // namespace hotlayers::bindings
