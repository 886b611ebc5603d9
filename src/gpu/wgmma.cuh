#pragma once

#include <concepts>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <type_traits>
#include <utility>

#include "gpu/types.cuh"

namespace hotlayers::gpu {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWgmmaRows = 64;
/// A wgmma takes this much of K.
inline constexpr int kWgmmaBytes = 32;

/// A *panel* has swizzled rows of this many 16-bit elements.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

/// Which of an operand's indices runs along its rows in shared memory.
using Major = cute::SM90::GMMA::Major;

/// Describes a tile at a multiple of 1024 bytes, with rows of 128 bytes in which the 16-byte unit u
/// of row r lies at u ^ (r % 8). An MN-major tile has such a panel for every 64 columns.
__device__ inline uint64_t swizzled_tile_descriptor(uint32_t shared_address, int panel_bytes = 16) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.leading_byte_offset_ = panel_bytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * kPanelRowBytes / 16;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  // In a cluster, an address also holds its block's rank, which would spill into the next field.
  return descriptor.desc_ | shared_address / 16 % (1 << 14);
}

/// The address lies in the low word, and sparing the carry saves an instruction per operand.
__device__ inline uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & ~uint64_t{UINT32_MAX}) | (static_cast<uint32_t>(descriptor) + bytes / 16);
}

namespace detail {

template <class T, int kColumns, Major kA, Major kB>
struct WgmmaAtom;

#define HOTLAYERS_WGMMA_ATOM(N)                                                                \
  template <class T, Major kA, Major kB>                                                       \
  struct WgmmaAtom<T, N, kA, kB> {                                                             \
    using Type = std::conditional_t<std::is_same_v<T, __half>,                                 \
                                    cute::SM90::GMMA::MMA_64x##N##x16_F32F16F16_SS<kA, kB>,    \
                                    cute::SM90::GMMA::MMA_64x##N##x16_F32BF16BF16_SS<kA, kB>>; \
    using SharedTf32 = cute::SM90::GMMA::MMA_64x##N##x8_F32TF32TF32_SS_TN<>;                   \
    using Int8 = cute::SM90::GMMA::MMA_64x##N##x32_S32S8S8_SS_TN;                              \
    using Tf32 = cute::SM90::GMMA::MMA_64x##N##x8_F32TF32TF32_RS_TN<>;                         \
  }
HOTLAYERS_WGMMA_ATOM(16);
HOTLAYERS_WGMMA_ATOM(32);
HOTLAYERS_WGMMA_ATOM(64);
HOTLAYERS_WGMMA_ATOM(96);
HOTLAYERS_WGMMA_ATOM(128);
HOTLAYERS_WGMMA_ATOM(192);
HOTLAYERS_WGMMA_ATOM(256);
#undef HOTLAYERS_WGMMA_ATOM

template <class Atom, class Sum, int kTiles, size_t... kIndex>
__device__ __forceinline__ void wgmma(Sum (&c)[kTiles][4], uint64_t a, uint64_t b,
                                      std::index_sequence<kIndex...>) {
  Atom::fma(a, b, c[kIndex / 4][kIndex % 4]...);
}

template <class Atom, int kTiles, size_t... kIndex>
__device__ __forceinline__ void wgmma(float (&c)[kTiles][4], uint4 a, uint64_t b, bool adds,
                                      std::index_sequence<kIndex...>) {
  using enum cute::SM90::GMMA::ScaleOut;
  Atom::fma(a.x, a.y, a.z, a.w, b, c[kIndex / 4][kIndex % 4]..., adds ? One : Zero);
}

}  // namespace detail

/// Starts c += a x b. Each warp holds 16 rows of c, laid out like `kTiles` results of mma.sync.
template <class T, Major kA = Major::K, Major kB = kA, int kTiles>
__device__ __forceinline__ void wgmma(float (&c)[kTiles][4], uint64_t a, uint64_t b) {
  using Atoms = detail::WgmmaAtom<T, 8 * kTiles, kA, kB>;
  static_assert(sizeof(T) == 2 || (kA == Major::K && kB == Major::K));
  using Atom = std::conditional_t<sizeof(T) == 2, typename Atoms::Type, typename Atoms::SharedTf32>;
  detail::wgmma<Atom>(c, a, b, std::make_index_sequence<4 * kTiles>{});
}

/// The same in 8 bits, where both operands are K-major.
template <std::same_as<int8_t> T, int kTiles>
__device__ __forceinline__ void wgmma(uint32_t (&c)[kTiles][4], uint64_t a, uint64_t b) {
  using Atom = typename detail::WgmmaAtom<T, 8 * kTiles, Major::K, Major::K>::Int8;
  detail::wgmma<Atom>(c, a, b, std::make_index_sequence<4 * kTiles>{});
}

/// The same in TF32, with `a` in registers as for mma.sync. Unless it `adds`, it overwrites c.
template <int kTiles>
__device__ __forceinline__ void wgmma_tf32(float (&c)[kTiles][4], uint4 a, uint64_t b,
                                           bool adds = true) {
  using Atom = typename detail::WgmmaAtom<__half, 8 * kTiles, Major::K, Major::K>::Tf32;
  detail::wgmma<Atom>(c, a, b, adds, std::make_index_sequence<4 * kTiles>{});
}

/// Keeps the compiler from moving uses of `c` across the start or the end of a wgmma.
template <class Sum, int kTiles>
  requires std::is_arithmetic_v<Sum>
__device__ __forceinline__ void pin_registers(Sum (&c)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) cute::warpgroup_fence_operand(c[i / 4][i % 4]);
}

template <class Sum, int kSubtiles, int kTiles>
__device__ __forceinline__ void pin_registers(Sum (&c)[kSubtiles][kTiles][4]) {
#pragma unroll
  for (auto& subtile : c) pin_registers(subtile);
}

__device__ __forceinline__ void pin_registers(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

}  // namespace hotlayers::gpu
