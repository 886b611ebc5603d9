#pragma once

#include <type_traits>

#include "gpu/mma.cuh"
#include "gpu/runtime.cuh"
#include "ops/lstm/cell.h"
#include "ops/lstm/plan.h"

namespace hotlayers::recurrent {

/// TF32 operands are rounded once, where they are made, and not for every product.
template <class Math>
__device__ uint32_t as_operand(uint32_t word) {
  return std::is_same_v<Math, gpu::Tf32Math> ? gpu::Tf32Math::round(word) : word;
}

/// A block's share of the recurrent product. A warp keeps 16 units' weights for one part of the
/// depth. In the forward pass a slice's four products are the four gates; in the backward pass they
/// follow each other along a depth that is four times as long.
template <class Math, Pass kPass>
class Product {
  static constexpr bool kForward = kPass == Pass::kForward;
  /// Of one vector, for a slice.
  static constexpr int kSliceBytes = kForward ? 32 : 128;

  using Weights = gpu::Vector<uint4, 4>;
  using Operand = gpu::Vector<uint2, kForward ? 1 : 4>;

 public:
  using Sum = std::conditional_t<kForward, Gates<float>, float>;

  __device__ Product(const Recurrence& layer, const Plan& plan, int direction, int first_unit,
                     std::byte* shared)
      : plan_(plan), spilled_(reinterpret_cast<uint4*>(shared + plan.weights_at) + threadIdx.x) {
    const int part = gpu::warp_index() % plan.parts;
    const int unit = gpu::warp_index() / plan.parts * kWarpUnits + group();
    const int depth = part * plan.slices * kSliceBytes + member() * (kForward ? 8 : 16);
    operand_at_ = group() * plan.vector_stride + depth;
    sums_at_ = (part * plan.columns + 2 * member()) * plan.sums_stride + unit;

    const auto load = [&](int slice) {
      return load_weights(layer, direction, first_unit + unit, depth + slice * kSliceBytes);
    };
#pragma unroll
    for (int slice = 0; slice < kRegisterSlices; ++slice) {
      weights_[slice] = slice < plan.slices ? load(slice) : Weights{};
    }
    for (int slice = kRegisterSlices; slice < plan.slices; ++slice) {
      const Weights weights = load(slice);
#pragma unroll
      for (int i = 0; i < 4; ++i) spilled(slice, i) = weights[i];
    }
  }

  /// Leaves this warp's partial sums, for `total` to read after a barrier.
  __device__ void multiply(const std::byte* vectors, Sum* sums) const {
    float c[4][4] = {};
    Operand next = load_operand(vectors, 0);
    const auto add_slice = [&](int slice, const Weights& weights) {
      const Operand operand = next;
      next = load_operand(vectors, slice + 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) multiply_add(c[i], weights[i], operand[kForward ? 0 : i]);
    };
#pragma unroll
    for (int slice = 0; slice < kRegisterSlices; ++slice) {
      if (slice > 0 && slice == plan_.slices) break;
      add_slice(slice, weights_[slice]);
    }
#pragma unroll 2
    for (int slice = kRegisterSlices; slice < plan_.slices; ++slice) {
      add_slice(slice,
                {spilled(slice, 0), spilled(slice, 1), spilled(slice, 2), spilled(slice, 3)});
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (2 * member() + i % 2 >= plan_.columns) continue;
      Sum& sum = sums[sums_at_ + i % 2 * plan_.sums_stride + i / 2 * 8];
      if constexpr (kForward) {
        sum = {c[0][i], c[1][i], c[2][i], c[3][i]};
      } else {
        sum = (c[0][i] + c[1][i]) + (c[2][i] + c[3][i]);
      }
    }
  }

  __device__ Sum total(const Sum* sums, int column, int unit) const {
    const Sum* mine = sums + column * plan_.sums_stride + unit;
    const int stride = plan_.columns * plan_.sums_stride;
    Sum sum = mine[0];
    // In doubling batches, whose loads overlap.
#pragma unroll
    for (int batch = 1; batch < kWarps; batch *= 2) {
      if (batch == plan_.parts) break;
#pragma unroll
      for (int part = batch; part < 2 * batch; ++part) sum = sum + mine[part * stride];
    }
    return sum;
  }

 private:
  /// A lane's (g, t), as gpu/mma.cuh names them.
  __device__ static int group() { return gpu::lane_index() / 4; }
  __device__ static int member() { return gpu::lane_index() % 4; }

  __device__ static Weights load_weights(const Recurrence& layer, int direction, int unit,
                                         int depth) {
    const int units = layer.padded_units();
    const int gate_bytes = units * sizeof(typename Math::Element);
    const auto load = [&](int row_unit, int i) -> uint2 {
      const int at = kForward ? depth : depth + i / 2 * 64 + i % 2 * 8;
      if (row_unit >= units || at >= (kForward ? 1 : kGates) * gate_bytes) return {};
      const int64_t row = (direction * units + row_unit) * kGates + (kForward ? i : 0);
      const auto* from = static_cast<const std::byte*>(layer.weights) + row * gate_bytes + at;
      return gpu::map_words(__ldg(reinterpret_cast<const uint2*>(from)), as_operand<Math>);
    };
    Weights weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 low = load(unit, i), high = load(unit + 8, i);
      weights[i] = {low.x, high.x, low.y, high.y};
    }
    return weights;
  }

  /// Lanes without a column load nothing, which saves most of the traffic of a narrow tile.
  __device__ Operand load_operand(const std::byte* vectors, int slice) const {
    if (group() >= plan_.columns || slice >= plan_.slices) return {};
    const std::byte* from = vectors + operand_at_ + slice * kSliceBytes;
    if constexpr (kForward) {
      return Operand::load(from);
    } else {
      using Half = gpu::Vector<uint2, 2>;
      const Half low = Half::load(from), high = Half::load(from + 64);
      return {low[0], low[1], high[0], high[1]};
    }
  }

  __device__ static void multiply_add(float (&c)[4], uint4 a, uint2 b) {
    if constexpr (std::is_same_v<Math, gpu::Tf32Math>) return Math::truncating(c, a, b);
    if constexpr (std::is_same_v<Math, gpu::Float32Math>) {
      // Or the weights' tails would be computed once, and spilled.
      asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
    }
    Math::multiply_add(c, a, b);
  }

  __device__ uint4& spilled(int slice, int i) const {
    return spilled_[((slice - kRegisterSlices) * 4 + i) * kThreads];
  }

  const Plan& plan_;
  uint4* spilled_;
  int operand_at_, sums_at_;
  Weights weights_[kRegisterSlices];
};

}  // namespace hotlayers::recurrent
