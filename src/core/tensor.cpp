#include <hotlayers/error.h>
#include <hotlayers/tensor.h>

#include <algorithm>
#include <ostream>

#include "core/common.h"

namespace hotlayers {
namespace {

struct DTypeFacts {
  const char* name;
  int size;
};

const DTypeFacts& facts_of(DType dtype) {
  static constexpr std::array<DTypeFacts, 12> kFacts{{
      {"float16", 2},
      {"bfloat16", 2},
      {"float32", 4},
      {"float64", 8},
      {"int32", 4},
      {"int64", 8},
      {"bool", 1},
      {"uint8", 1},
      {"int8", 1},
      {"int16", 2},
      {"complex64", 8},
      {"complex128", 16},
  }};
  return kFacts.at(static_cast<size_t>(dtype));
}

}  // namespace

int size_of(DType dtype) { return facts_of(dtype).size; }

Dims::Dims(std::span<const int64_t> values) : size_(static_cast<int>(values.size())) {
  if (values.size() > kMaxSize) {
    throw InvalidArgument(
        concat("Dims: got ", values.size(), " axes, expected at most ", kMaxSize));
  }
  std::ranges::copy(values, values_.begin());
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << facts_of(dtype).name; }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int axis = 0; axis < dims.size(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << ']';
}

}  // namespace hotlayers
