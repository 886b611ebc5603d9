#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <hotlayers/tensor.h>

#include <cuda/std/bit>
#include <type_traits>

namespace hotlayers::gpu {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Elements that move in one load or store, or in several of 16 bytes.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Vector {
  T values[kSize];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
  __device__ static Vector load(const void* from) { return *static_cast<const Vector*>(from); }
  __device__ void store(void* to) const { *static_cast<Vector*>(to) = *this; }
};

/// Holds a load from global memory in whole registers, and zeros until then. Unpacking it where it
/// is issued would wait for it there. It can also hold a smaller `Value`.
template <class Largest>
class Fetched {
 public:
  template <class Value = Largest>
  __device__ void load(const void* from) {
    if constexpr (sizeof(Value) == 1) {
      words_[0] = *static_cast<const uint8_t*>(from);
    } else if constexpr (sizeof(Value) == 2) {
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(words_[0]) : "l"(from));
    } else {
      copy<Value>(words_, Words<Value>::load(from));
    }
  }

  template <class Value = Largest>
  __device__ Value get() const {
    if constexpr (sizeof(Value) < 4) {
      using Bits = std::conditional_t<sizeof(Value) == 1, uint8_t, uint16_t>;
      return cuda::std::bit_cast<Value>(static_cast<Bits>(words_[0]));
    } else {
      Words<Value> words;
      copy<Value>(words, words_);
      return cuda::std::bit_cast<Value>(words);
    }
  }

 private:
  template <class Value>
  using Words = Vector<uint32_t, (sizeof(Value) + 3) / 4>;

  template <class Value, class To, class From>
  __device__ static void copy(To& to, const From from) {
#pragma unroll
    for (int i = 0; i < sizeof(Value) / 4; ++i) to[i] = from[i];
  }

  Words<Largest> words_{};
};

/// Calls `body` with a value of the C++ type of a checked floating dtype.
template <class Body>
decltype(auto) dispatch_float(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat32) return body(float{});
  return body(double{});
}

template <class Body>
void dispatch_accumulator(DType dtype, const Body& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

/// Parameters, whose floating type need not be the data's.
struct AnyFloats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class To>
  __device__ To load(int64_t offset) const {
    switch (dtype) {
      case DType::kFloat16:
        return __half2float(static_cast<const __half*>(data)[offset]);
      case DType::kBFloat16:
        return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[offset]);
      case DType::kFloat32:
        return static_cast<const float*>(data)[offset];
      default:
        return static_cast<To>(static_cast<const double*>(data)[offset]);
    }
  }
};

/// For the gradients of such parameters.
template <class From>
__device__ void store_as(DType dtype, void* data, int64_t offset, From value) {
  switch (dtype) {
    case DType::kFloat16:
      static_cast<__half*>(data)[offset] = static_cast<float>(value);
      break;
    case DType::kBFloat16:
      static_cast<__nv_bfloat16*>(data)[offset] = static_cast<float>(value);
      break;
    case DType::kFloat32:
      static_cast<float*>(data)[offset] = value;
      break;
    default:
      static_cast<double*>(data)[offset] = value;
  }
}

}  // namespace hotlayers::gpu
