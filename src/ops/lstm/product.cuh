#pragma once

#include <type_traits>

#include "gpu/bit_cast.cuh"
#include "gpu/mma.cuh"
#include "gpu/runtime.cuh"
#include "ops/lstm/aligned_vector.h"
#include "ops/lstm/cell.h"
#include "ops/lstm/team.cuh"

namespace hotlayers::lstm_detail {

/// TF32 operands are rounded once, where they are made, and not for every product.
template <class Math>
__device__ uint32_t as_operand(uint32_t word) {
  return std::is_same_v<Math, gpu::Tf32Math> ? gpu::Tf32Math::round(word) : word;
}

/// For such operands.
template <class Math>
__device__ void multiply_add(float (&c)[4], uint4 a, uint2 b) {
  if constexpr (std::is_same_v<Math, gpu::Tf32Math>) return Math::truncating(c, a, b);
  if constexpr (std::is_same_v<Math, gpu::Float32Math>) {
    // Without this, the compiler would compute the weights' tails once, and spill them.
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
    gpu::Float32Math::multiply_add<true>(c, a, b);
  } else {
    Math::multiply_add(c, a, b);
  }
}

/// A unit's result.
template <Pass kPass>
using Sum = std::conditional_t<kPass == Pass::kForward, Gates<float>, float>;

/// Where in shared memory the first buffer has a column's sum for a row.
template <Pass kPass>
__device__ int sum_at(const Plan& plan, int part, int column, int row) {
  return plan.sums_at +
         ((part * plan.columns + column) * plan.sums_stride + row) * sizeof(Sum<kPass>);
}

/// A warp's share of the recurrent product: it keeps 16 units' weights for one part of the depth.
/// In the forward pass a slice's four products are the four gates; in the backward pass they follow
/// each other along a depth that is four times as long.
template <class Math, CellKind kKind, Pass kPass, bool kTrades>
class Product {
  static constexpr bool kForward = kPass == Pass::kForward;
  /// The product whose weights are all zero, if there is one.
  static constexpr int kGap = kForward ? recurrent_gap(kKind) : kGates;
  /// The bytes of one vector that a slice multiplies.
  static constexpr int kSliceBytes = kForward ? 32 : 128;
  /// One load from a vector serves this many products.
  static constexpr int kReuse = kForward ? 4 : 2;

  /// A lane's share of a slice's four products, for its two units and for one.
  using Weights = gpu::Vector<uint4, 4>;
  using UnitWeights = gpu::Vector<uint2, 4>;
  using Operand = gpu::Vector<uint2, kForward ? 1 : 2>;
  using Sums = float[kReuse][4];

 public:
  static constexpr int kRegisterSlices =
      register_slices(std::is_same_v<Math, gpu::Float32Math>) + (kTrades ? kTradedSlices : 0);
  /// No plan of this kernel has fewer.
  static constexpr int kLeastSlices = kTrades ? kRegisterSlices - kTradedSlices + 1 : 1;

  __device__ Product(const Recurrence& layer, const Plan& plan, const Share& share,
                     std::byte* shared)
      : plan_(plan), shared_(shared) {
    const int part = gpu::warp_index() % plan.parts;
    const int row = gpu::warp_index() / plan.parts * kWarpUnits + group();
    const int depth = part * plan.slices * kSliceBytes + member() * sizeof(Operand);
    operand_at_ = pinned(vector_at(plan, 0, min(group(), plan.columns - 1)) + depth);
    sums_at_ = pinned(sum_at<kPass>(plan, part, 2 * member(), row));

    const int low = share.first_unit + item_at(row, plan.units, plan.width);
    const int high = share.first_unit + item_at(row + 8, plan.units, plan.width);
    const auto load = [&](int slice) {
      const auto of_unit = [&](int unit) {
        return load_weights(layer, share.direction, unit, depth + slice * kSliceBytes);
      };
      const UnitWeights lows = of_unit(low), highs = of_unit(high);
      Weights weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = {lows[i].x, highs[i].x, lows[i].y, highs[i].y};
      return weights;
    };
    for (int slice = plan.slices - plan.spilled_slices; slice < plan.slices; ++slice) {
      const Weights weights = load(slice);
#pragma unroll
      for (int i = 0; i < 4; ++i) spilled(slice, i) = weights[i];
    }
#pragma unroll
    for (int slice = 0; slice < kRegisterSlices; ++slice) {
      weights_[slice] = slice < plan.slices ? load(slice) : Weights{};
    }
  }

  /// Waits for a turn's vectors, and leaves this warp's partial sums. `kSlices` is the plan's, or
  /// one more than the registers hold if the plan has more.
  template <int kSlices, class Exchange>
  __device__ void multiply(const Exchange& exchange, Turn turn) {
    const std::byte* vectors =
        shared_ + pinned(operand_at_ + exchange.buffer_of(turn) * plan_.buffer_bytes);
    std::byte* sums = shared_ + pinned(sums_at_ + sums_offset(plan_, turn));
    exchange.receive(turn);

    Sums c = {};
    if constexpr (kSlices <= kRegisterSlices) {
      add_held<kSlices>(c, vectors);
    } else {
      // The two warps of a scheduler differ, so that shared memory and tensor cores work at once.
      // The backward pass has too few independent sums for one warp to keep either busy.
      const bool spilled_first = kForward && threadIdx.x < kProductThreads / 2;
      if (spilled_first) add_spilled(c, vectors);
      add_held<kWindow>(c, vectors);
      if (!spilled_first) add_spilled(c, vectors);
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (2 * member() + i % 2 >= plan_.columns) continue;
      auto& sum = reinterpret_cast<Sum<kPass>*>(sums)[i % 2 * plan_.sums_stride + i / 2 * 8];
      if constexpr (kForward) {
        sum = {c[0][i], c[1][i], c[2][i], c[3][i]};
      } else {
        sum = c[0][i] + c[1][i];
      }
    }
    sync_roles(plan_);
  }

 private:
  /// If weights are spilled, they pass through this slice's registers, each a slice ahead of its
  /// use.
  static constexpr int kWindow = kRegisterSlices - 1;

  __device__ Operand load_operand(const std::byte* vectors, int slice, int product) const {
    // Lanes without a column would add most of the traffic of a narrow tile's wide loads.
    if (!kForward && group() >= plan_.columns) return {};
    return Operand::load(vectors + slice * kSliceBytes + product * 32);
  }

  template <int kSlices>
  __device__ void add_held(Sums& c, const std::byte* vectors) const {
    Operand operand;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == kGap) continue;
        if (i % kReuse == 0) operand = load_operand(vectors, slice, i);
        multiply_add<Math>(c[i % kReuse], weights_[slice][i], operand[kForward ? 0 : i % 2]);
      }
    }
  }

  __device__ void add_spilled(Sums& c, const std::byte* vectors) {
    Operand operand, coming = load_operand(vectors, kWindow, 0);
#pragma unroll 1
    for (int slice = kWindow; slice < plan_.slices; ++slice) {
      const int next = slice + 1 < plan_.slices ? slice + 1 : kWindow;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == kGap) continue;
        if (i % kReuse == 0) {
          operand = coming;
          coming = load_operand(vectors, i + kReuse < 4 ? slice : next, (i + kReuse) % 4);
        }
        multiply_add<Math>(c[i % kReuse], weights_[kWindow][i], operand[kForward ? 0 : i % 2]);
        weights_[kWindow][i] = spilled(next, i);
      }
    }
  }

  /// A lane's (g, t), as gpu/mma.cuh names them.
  __device__ static int group() { return gpu::lane_index() / 4; }
  __device__ static int member() { return gpu::lane_index() % 4; }

  /// The packet of gates whose gradients lie at that byte of a vector. The packets of a message do
  /// not lie together.
  __device__ int packet_at(int at) const {
    constexpr int kUnitBytes = sizeof(Gates<typename Math::Element>);
    const int packets = plan_.units * kUnitBytes / 16;
    const int place = at / 16 & (packets - 1);
    return at / 16 + item_at(place, packets, max(plan_.width * kUnitBytes / 16, 1)) - place;
  }

  /// A GRU's weights have no room for its gap, which the vectors have.
  __device__ static uint4 load_packet(const void* weights, int64_t index) {
    if constexpr (kKind == CellKind::kLstm)
      return __ldg(static_cast<const uint4*>(weights) + index);
    using T = typename Math::Element;
    constexpr int kUnits = 16 / sizeof(Gates<T>);
    const uint3 words = static_cast<const uint3*>(weights)[index];
    const auto found = cuda::std::bit_cast<AlignedVector<RecurrentGates<T>, kUnits>>(words);
    AlignedVector<Gates<T>, kUnits> packet;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) packet[i] = found[i].with_gap();
    return cuda::std::bit_cast<uint4>(packet);
  }

  __device__ UnitWeights load_weights(const Recurrence& layer, int direction, int unit,
                                      int depth) const {
    const int units = layer.padded_units();
    const int gate_bytes = units * sizeof(typename Math::Element);
    const int64_t row = direction * units + min(unit, units - 1);
    UnitWeights weights{};
    if constexpr (kForward) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i == kGap || unit >= units || depth >= gate_bytes) continue;
        const int64_t at = (row * gates_of(kKind) + gate_of(i, kGap)) * gate_bytes + depth;
        weights[i] = __ldg(static_cast<const uint2*>(layer.weights) + at / 8);
      }
    } else {
      // After a conditional load the assembler would wait for its words, before it issued the next.
      const int packets = kGates * gate_bytes / 16;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const int packet = packet_at(depth + i * 32);
        const uint4 words = load_packet(layer.weights, row * packets + min(packet, packets - 1));
        const uint32_t mask = pinned(unit < units && packet < packets ? ~0U : 0U);
        weights[i] = {words.x & mask, words.y & mask};
        weights[i + 1] = {words.z & mask, words.w & mask};
      }
    }
#pragma unroll
    for (uint2& words : weights.values) words = gpu::map_words(words, as_operand<Math>);
    return weights;
  }

  __device__ uint4& spilled(int slice, int i) const {
    auto* mine = reinterpret_cast<uint4*>(shared_ + plan_.weights_at) + threadIdx.x;
    return mine[((slice - kWindow) * 4 + i) * kProductThreads];
  }

  const Plan& plan_;
  std::byte* shared_;
  int operand_at_, sums_at_;
  Weights weights_[kRegisterSlices];
};

/// A thread of a cell warp adds up the partial sums of its cells.
template <Pass kPass, int kWidth>
class Totals {
 public:
  __device__ Totals(const Plan& plan, const std::byte* shared, int column, int lane)
      : plan_(plan),
        shared_(shared),
        at_(pinned(sum_at<kPass>(plan, 0, min(column, plan.columns - 1), lane))),
        part_stride_(pinned(plan.sums_bytes / plan.parts)) {}

  /// Branches on the plan before the wait, and not after it.
  template <int kParts = kProductWarps / kWidth>
  __device__ gpu::Vector<Sum<kPass>, kWidth> await(Turn turn) const {
    if constexpr (kParts > 1) {
      if (plan_.parts < kParts) return await<kParts / 2>(turn);
    }
    constexpr int kLanes = kProductWarps * kWarpUnits / kParts / kWidth;
    const std::byte* mine = shared_ + pinned(at_ + sums_offset(plan_, turn));
    sync_roles(plan_);

    gpu::Vector<Sum<kPass>, kWidth> totals;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto* sums = reinterpret_cast<const Sum<kPass>*>(mine + part * part_stride_);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        totals[i] = part == 0 ? sums[i * kLanes] : totals[i] + sums[i * kLanes];
      }
    }
    return totals;
  }

 private:
  const Plan& plan_;
  const std::byte* shared_;
  int at_, part_stride_;
};

}  // namespace hotlayers::lstm_detail
