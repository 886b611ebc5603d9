#include "gpu/async_copy.cuh"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/stack/tiling.h"

namespace hotlayers::stacking {
namespace {

constexpr int kThreads = 256;
/// The loads that a thread has in flight.
constexpr int kUnroll = 4;

/// A launch takes longer with a long list, so there is a short one too.
template <int kCapacity>
struct Pointers {
  std::byte* separate[kCapacity];
  std::byte* stacked;
};

/// A block copies a part of one tensor, in units of the widest type that everything is aligned to.
template <class Unit, int kCapacity>
__global__ void __launch_bounds__(kThreads)
    copy_runs(const __grid_constant__ Pointers<kCapacity> pointers,
              const __grid_constant__ Layout layout, uint64_t units, bool stacks) {
  std::byte* separate = pointers.separate[blockIdx.y];
  std::byte* stacked = pointers.stacked + blockIdx.y * layout.pitch;
  const uint64_t run_units = layout.run / sizeof(Unit);
  const uint64_t first = uint64_t{blockIdx.x} * kUnroll * kThreads + threadIdx.x;

  gpu::Fetched<Unit> values[kUnroll];
  std::byte* to[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const uint64_t unit = first + i * kThreads;
    const uint64_t run = layout.rank == 0 ? 0 : unit / run_units;
    const uint64_t within = (unit - run * run_units) * sizeof(Unit);
    const Layout::Offsets offsets = layout.offsets_of(run);
    std::byte* ends[] = {separate + offsets.separate + within, stacked + offsets.stacked + within};
    if (unit < units) values[i].load(stacks ? ends[0] : ends[1]);
    to[i] = stacks ? ends[1] : ends[0];
  }
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    if (first + i * kThreads < units) *reinterpret_cast<Unit*>(to[i]) = values[i].get();
  }
}

/// One block's tile, and the moves between it and both sides, 16 bytes to a thread.
template <class Unit, bool kStacks>
class Tile {
  static constexpr int kUnits = 16 / sizeof(Unit);

 public:
  __device__ Tile(const Tiling& tiling, std::byte* shared) : tiling_(tiling), shared_(shared) {
    const int across = ceil_div(tiling.all_tensors, tiling.tensors);
    first_tensor_ = blockIdx.x % across * tiling.tensors;
    first_run_ = int64_t{blockIdx.x / across} * tiling.runs;
    tensors_ = min(tiling.tensors, tiling.all_tensors - first_tensor_);
    runs_ = static_cast<int>(min(int64_t{tiling.runs}, tiling.all_runs - first_run_));
  }

  __device__ void move_separate(std::byte* const* pointers) const {
    const int bytes = runs_ * tiling_.run;
    for_each_packet(tensors_, ceil_div(bytes, 16), [&](int tensor, int at) {
      std::byte* global = pointers[first_tensor_ + tensor] + first_run_ * tiling_.run + at;
      std::byte* shared = shared_ + tiling_.offset_of(tensor) + at;
      if (at + 16 > bytes || misalignment(global) != 0) {
        for (int i = 0; i < min(16, bytes - at); i += sizeof(Unit)) {
          kStacks ? unit(shared + i) = unit(global + i) : unit(global + i) = unit(shared + i);
        }
      } else if constexpr (kStacks) {
        gpu::copy_or_zero_async(gpu::shared_address(shared), global, false);
      } else {
        *reinterpret_cast<uint4*>(global) = *reinterpret_cast<const uint4*>(shared);
      }
    });
  }

  __device__ void move_stacked(std::byte* stacked) const {
    std::byte* first = stacked + first_run_ * tiling_.stride + first_tensor_ * tiling_.run;
    const bool is_one_piece = tiling_.stride == tensors_ * tiling_.run;
    const int bytes = tensors_ * tiling_.run * (is_one_piece ? runs_ : 1);
    // Packets are aligned in the stack, so the first and the last of a piece may be partial.
    const bool aligned = misalignment(first) == 0 && (is_one_piece || tiling_.stride % 16 == 0);
    const int packets = ceil_div(bytes, 16) + !aligned;

    for_each_packet(is_one_piece ? 1 : runs_, packets, [&](int piece, int at) {
      std::byte* start = first + piece * tiling_.stride;
      at -= misalignment(start);
      Cursor cursor(*this, piece, max(at, 0));
      if (at < 0 || at + 16 > bytes) {
        for (int i = max(at, 0); i < min(at + 16, bytes); i += sizeof(Unit)) {
          kStacks ? unit(start + i) = cursor.next() : cursor.next() = unit(start + i);
        }
        return;
      }
      using Packet = gpu::Vector<Unit, kUnits>;
      Packet packet;
      if constexpr (!kStacks) packet = Packet::load(start + at);
#pragma unroll
      for (Unit& each : packet.values) kStacks ? each = cursor.next() : cursor.next() = each;
      if constexpr (kStacks) packet.store(start + at);
    });
  }

 private:
  /// Visits the tile's units in the order of the stack.
  class Cursor {
   public:
    __device__ Cursor(const Tile& tile, int run, uint32_t at) : tile_(tile) {
      const uint32_t bytes = tile.tiling_.run, runs_before = at / bytes;
      within_ = at % bytes;
      tensor_ = runs_before % tile.tensors_;
      run_at_ = (run + runs_before / tile.tensors_) * bytes;
    }

    __device__ Unit& next() {
      Unit& here = unit(tile_.shared_ + tile_.tiling_.offset_of(tensor_) + run_at_ + within_);
      within_ += sizeof(Unit);
      if (within_ == tile_.tiling_.run) within_ = 0, ++tensor_;
      if (tensor_ == tile_.tensors_) tensor_ = 0, run_at_ += tile_.tiling_.run;
      return here;
    }

   private:
    const Tile& tile_;
    uint32_t within_, tensor_, run_at_;
  };

  __device__ static Unit& unit(std::byte* at) { return *reinterpret_cast<Unit*>(at); }
  __device__ static int misalignment(const void* at) {
    return reinterpret_cast<uintptr_t>(at) % 16;
  }

  template <class Body>
  __device__ static void for_each_packet(int pieces, uint32_t packets, const Body& body) {
    for (uint32_t i = threadIdx.x; i < pieces * packets; i += kThreads) {
      body(i / packets, i % packets * 16);
    }
  }

  const Tiling& tiling_;
  std::byte* shared_;
  int first_tensor_, tensors_, runs_;
  int64_t first_run_;
};

template <class Unit, bool kStacks, int kCapacity>
__global__ void __launch_bounds__(kThreads)
    copy_tiles(const __grid_constant__ Pointers<kCapacity> pointers,
               const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(16) std::byte shared[];
  const Tile<Unit, kStacks> tile(tiling, shared);
  if constexpr (kStacks) {
    tile.move_separate(pointers.separate);
    __pipeline_commit();
    gpu::wait_for_copies<0>();
    __syncthreads();
    tile.move_stacked(pointers.stacked);
  } else {
    tile.move_stacked(pointers.stacked);
    __syncthreads();
    tile.move_separate(pointers.separate);
  }
}

template <class Body>
void dispatch_unit(const Copies& copies, const Body& body) {
  const Layout& layout = copies.layout;
  uintptr_t bits = reinterpret_cast<uintptr_t>(copies.stacked) | layout.run | layout.pitch;
  for (const std::byte* pointer : copies.separate) bits |= reinterpret_cast<uintptr_t>(pointer);
  for (int i = 0; i < layout.rank; ++i) {
    bits |= layout.axes[i].separate_stride | layout.axes[i].stacked_stride;
  }
  if (bits % 16 == 0) return body(uint4{});
  if (bits % 8 == 0) return body(uint64_t{});
  if (bits % 4 == 0) return body(uint32_t{});
  bits % 2 == 0 ? body(uint16_t{}) : body(uint8_t{});
}

template <int kCapacity>
void launch(const Context& context, const Copies& copies) {
  Pointers<kCapacity> pointers{.stacked = copies.stacked};
  std::ranges::copy(copies.separate, pointers.separate);
  const auto tensors = static_cast<int>(copies.separate.size());
  const bool stacks = copies.way == Copies::Way::kStack;
  dispatch_unit(copies, [&]<class Unit>(Unit) {
    if (const auto tiling = Tiling::of(copies.layout, tensors)) {
      const dim3 grid(ceil_div(tiling->all_runs, tiling->runs) *
                      ceil_div(tensors, tiling->tensors));
      gpu::launch(stacks ? copy_tiles<Unit, true, kCapacity> : copy_tiles<Unit, false, kCapacity>,
                  {grid, kThreads, tiling->shared_bytes(), context.stream}, pointers, *tiling);
      return;
    }
    const uint64_t units = copies.layout.runs() * copies.layout.run / sizeof(Unit);
    const dim3 grid(ceil_div(units, kUnroll * kThreads), tensors);
    gpu::launch(copy_runs<Unit, kCapacity>, {grid, kThreads, 0, context.stream}, pointers,
                copies.layout, units, stacks);
  });
}

}  // namespace

void copy_cuda(const Context& context, const Copies& copies) {
  constexpr int kFew = 32;
  copies.separate.size() <= kFew ? launch<kFew>(context, copies)
                                 : launch<kMaxTensors>(context, copies);
}

}  // namespace hotlayers::stacking
