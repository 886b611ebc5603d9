#pragma once

#include "gpu/async_copy.cuh"
#include "gpu/gather_gemm/shape.cuh"
#include "gpu/gather_gemm/warp_tile.cuh"

namespace hotlayers::gpu {

/// Walks the taps that any of `kGroups` consecutive groups uses. A whole warp moves it together.
template <class Rows, int kGroups>
class TapCursor {
 public:
  __device__ TapCursor(const Rows& rows, int first_group)
      : rows_(rows), group_(first_group + lane_index() % kGroups) {}

  /// Gives kNoTap from the end on.
  __device__ int next() {
    while (pending_ == 0) {
      if (first_tap_ + kWordTaps >= rows_.taps()) return kNoTap;
      first_tap_ += kWordTaps;
      pending_ = __reduce_or_sync(kFullWarp, rows_.mask(group_, first_tap_ / kWordTaps));
    }
    return first_tap_ + take_tap(pending_);
  }

 private:
  const Rows& rows_;
  int group_;
  int first_tap_ = -kWordTaps;
  uint32_t pending_ = 0;
};

/// The gather-GEMM for any layer on any card.
///
/// A block walks the taps of its tile in step. While it multiplies one step, the next one's weights
/// are on their way to shared memory and its rows to registers. A warp sits out the taps that its
/// own group lacks. `Rows` may have a `prologue`.
template <class Math, class Shape, class Rows>
__global__ void __launch_bounds__(Shape::kThreads)
    streamed_gather_gemm(const __grid_constant__ Rows rows,
                         const __grid_constant__ GemmOperands operands,
                         const __grid_constant__ Epilogue epilogue) {
  using Tile = WarpTile<Math, Shape, Rows>;
  constexpr int kStageBytes = Shape::kWeightBytes;
  static_assert(Shape::kDepth == 2 && Shape::kGroups == Shape::kWarps);
  static_assert(kStageBytes % (Shape::kThreads * 16) == 0);
  extern __shared__ __align__(16) std::byte weight_stages[];

  await_earlier_kernels();
  // Blocks that gather the same rows run together, and so find them in the L2 cache.
  const int column_tile = blockIdx.x % operands.column_tiles;
  const int first_group = blockIdx.x / operands.column_tiles * Shape::kGroups;
  if (first_group * kGroupSlots >= rows.count()) return;
  const int group = first_group + warp_index();
  Tile tile(rows, group);
  TapCursor<Rows, Shape::kGroups> cursor(rows, first_group);

  // The position of the loads, one step ahead of the products. Sources are a further step ahead.
  int tap = cursor.next();
  int step = 0;
  if constexpr (requires { rows.prefetch_sources(0, 0); }) {
    // A step is shorter than a read from device memory.
    if (lane_index() < rows.taps()) rows.prefetch_sources(group, lane_index());
    __syncwarp();
  }
  SourceVector sources = tile.sources(tap);
  const std::byte* weights =
      operands.weights + threadIdx.x * 16 +
      int64_t{column_tile} * rows.taps() * operands.steps_per_tap * kStageBytes;
  std::byte* stages = held_in_register(weight_stages);

  typename Tile::Fragment loaded;
  SourceVector loaded_sources;
  int loaded_step;
  bool loaded_any;
  const auto load_step = [&](int stage) {
    loaded = Tile::gather(operands, sources, step);
    const std::byte* from =
        weights +
        uint64_t{static_cast<uint32_t>(tap * operands.steps_per_tap + step)} * kStageBytes;
#pragma unroll
    for (int at = 0; at < kStageBytes; at += Shape::kThreads * 16) {
      copy_async(shared_address(stages) + stage * kStageBytes + threadIdx.x * 16 + at, from + at);
    }
    __pipeline_commit();
    loaded_sources = sources;
    loaded_step = step;
    loaded_any = __any_sync(kFullWarp, (sources.x & sources.y & sources.z & sources.w) >= 0);
    if (++step < operands.steps_per_tap) return;
    step = 0;
    tap = cursor.next();
    sources = tile.sources(tap);
  };

  load_step(0);
  for (int stage = 0;; stage ^= 1) {
    typename Tile::Fragment fragment = loaded;
    if constexpr (requires { rows.prologue; }) {
      if (rows.prologue.scale != nullptr) {
        Tile::apply(rows.prologue, fragment, loaded_sources, loaded_step);
      }
    }
    const bool has_rows = loaded_any;
    const bool last = tap == kNoTap;
    __pipeline_wait_prior(0);
    __syncthreads();  // This stage has landed, and every warp is done with the other.
    if (!last) load_step(stage ^ 1);
    if (has_rows) tile.multiply(fragment, stages + stage * kStageBytes);
    if (last) break;
  }
  tile.finish(epilogue, column_tile);
}

}  // namespace hotlayers::gpu
