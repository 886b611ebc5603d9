#pragma once

#include <cooperative_groups.h>

#include "gpu/async_copy.cuh"
#include "gpu/barrier.cuh"
#include "gpu/gather_gemm/hopper_products.cuh"
#include "gpu/gather_gemm/int8_epilogue.cuh"
#include "gpu/gather_gemm/layouts.cuh"
#include "gpu/gather_gemm/shape.cuh"
#include "gpu/registers.cuh"

namespace hotlayers::gpu {

/// The gather-GEMM for wide layers on sm_90a.
///
/// A persistent block has a producer warpgroup and two consumers, joined by a ring of stages. The
/// producer's four warps take steps in turn, alone or in pairs, so one waits for its sources while
/// the others copy, and they run ahead into the next tile during the epilogue. A *subtile* is the
/// 64 slots of one wgmma, and both sides skip the subtiles that lack a tap.
///
/// A step's products take as little as 500 cycles, and a lone warp runs about 100 instructions in
/// that time. So the loops keep their bookkeeping to a few bit operations.
///
/// With too few tiles to fill the card, a cluster takes one tile. Its blocks split the taps, and
/// add up their results through distributed shared memory, in a fixed order.
template <class T, class Shape, class Rows>
class HopperGatherGemm {
  using Product = HopperProduct<T, Shape>;
  static constexpr int kStages = Shape::kDepth;
  static constexpr int kRowBytes = 128;
  static constexpr int kTileSubtiles = Shape::kRows / kWgmmaRows;
  static constexpr int kConsumerSubtiles = kTileSubtiles / 2;
  static constexpr int kInputBytes = Shape::kRows * kRowBytes;
  static constexpr int kStageBytes = kInputBytes + Shape::kWeightBytes;
  /// A pair of warps fills a stage sooner. That pays where a step is long and the stages are few.
  static constexpr int kStepWarps = Shape::kColumns >= 128 ? 2 : 1;
  static constexpr int kProducerSubtiles = kTileSubtiles / kStepWarps;
  static constexpr int kTurns = kWarpgroupWarps / kStepWarps;
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  /// The slices of a step that a short one has: half, or the 96 bytes of as many 8-bit channels.
  static constexpr int kShortSlices = sizeof(T) == 1 && Shape::kColumns == 96 ? 3 : 2;
  /// Floats pass through registers, so each lane releases a stage for itself.
  static constexpr bool kLanesRead = sizeof(T) > 2;

  /// A tile has at least one step, and no warp is more than kStages + 2 * kTurns steps behind the
  /// one that claims a tile. So a queue this long is never overrun, and needs no back-pressure.
  static constexpr int kQueueSize = 16;
  static_assert(kStages + 2 * kTurns <= kQueueSize);
  /// So that the warp with a step has seen its stage's previous round, as Barrier::wait needs.
  static_assert(kStages >= kTurns);
  static_assert(Shape::kStepBytes == kRowBytes &&
                Shape::kWarps == kWarpgroupWarps + kConsumerWarps && kConsumerSubtiles <= 2);

  struct Shared {
    std::byte stages[kStages][kStageBytes];
    Barrier filled[kStages], drained[kStages], queued[kQueueSize];
    int queue[kQueueSize];
  };
  static_assert(sizeof(Shared) - sizeof(Shared::stages) <= kSignalBytes);

 public:
  __device__ HopperGatherGemm(const Rows& rows, const GemmOperands& operands, std::byte* memory)
      : rows_(rows),
        operands_(operands),
        shared_(*reinterpret_cast<Shared*>(memory + -shared_address(memory) % (8 * kRowBytes))),
        warp_(warp_index() % kWarpgroupWarps),
        first_subtile_(first_subtile_of(warp_index())) {}

  __device__ void run(const Epilogue& epilogue) {
    if (threadIdx.x < kStages) {
      shared_.filled[threadIdx.x].init(kStepWarps * kWarpSize + 1);  // The rows, and the weights.
      shared_.drained[threadIdx.x].init(kConsumerWarps * (kLanesRead ? kWarpSize : 1));
    }
    if (threadIdx.x < kQueueSize) shared_.queued[threadIdx.x].init(1);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
    await_earlier_kernels();
    tiles_ = ceil_div(rows_.count(), Shape::kRows) * operands_.column_tiles;
    if (warp_index() < kConsumerWarps) {
      if constexpr (sizeof(T) > 2) set_registers<200, Shape::kThreads>();
      consume(epilogue);
    } else {
      if constexpr (sizeof(T) > 2) set_registers<104, Shape::kThreads>();
      produce();
    }
  }

 private:
  /// One word of the taps that the tile uses, and of those that this warp's subtiles use.
  template <int kSubtiles>
  struct Taps {
    uint32_t tile, subtile[kSubtiles];
  };

  __device__ int splits() const { return Shape::kConfig.is_general() ? operands_.splits : 1; }
  __device__ static int split() { return cuda::ptx::get_sreg_cluster_ctarank(); }

  __device__ static int first_subtile_of(int warp) {
    if (warp < kConsumerWarps) return warp / kWarpgroupWarps * kConsumerSubtiles;
    return warp % kStepWarps * kProducerSubtiles;
  }
  __device__ int producer_subtile() const { return kStepWarps > 1 ? first_subtile_ : 0; }
  __device__ bool leads_step() const { return producer_subtile() == 0 && lane_index() == 0; }

  __device__ int first_group(int tile) const {
    return tile / operands_.column_tiles * Shape::kGroups;
  }

  __device__ uint32_t load_group_mask(int tile, int first_tap) const {
    return rows_.mask(first_group(tile) + lane_index() % Shape::kGroups, first_tap / kWordTaps);
  }

  template <int kSubtiles>
  __device__ Taps<kSubtiles> combine(uint32_t group_mask) const {
    Taps<kSubtiles> taps{__reduce_or_sync(kFullWarp, group_mask)};
    if (splits() > 1) {
      const int earlier = __popc(taps.tile & cuda::ptx::get_sreg_lanemask_lt());
      taps.tile &= __ballot_sync(kFullWarp, earlier % splits() == split());
    }
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const bool in_subtile = lane_index() / 2 == first_subtile_ + subtile;
      taps.subtile[subtile] = __reduce_or_sync(kFullWarp, in_subtile ? group_mask : 0);
    }
    return taps;
  }

  /// Tiles cost from one tap to all of them, and dealing them out in turn leaves some blocks with
  /// 40% more work than the mean. So blocks claim them.
  __device__ void claim_tile(uint32_t nth) {
    int tile = blockIdx.x / splits();
    if (nth > 0) {
      tile = splits() > 1 ? tiles_ : gridDim.x + atomicAdd(operands_.claimed_tiles, 1);
    }
    shared_.queue[nth % kQueueSize] = tile;
    shared_.queued[nth % kQueueSize].arrive();
  }

  __device__ int await_tile(uint32_t nth) {
    shared_.queued[nth % kQueueSize].wait(nth / kQueueSize);
    return __shfl_sync(kFullWarp, shared_.queue[nth % kQueueSize], 0);
  }

  __device__ void produce() {
    const int steps_per_tap = operands_.steps_per_tap;
    // This warp's next step, counted from the block's first, and from the current word's first.
    uint32_t position = warp_ / kStepWarps;
    int step = position;
    for (uint32_t nth = 0;; ++nth) {
      // Whoever has a tile's first step was the first to run out of work.
      if (step == 0 && leads_step()) claim_tile(nth);
      const int tile = await_tile(nth);
      if (tile >= tiles_) break;
      const auto reader =
          rows_.source_reader(first_group(tile) + 2 * producer_subtile(), lane_index() / 8);
      const std::byte* weights = operands_.weights + int64_t{tile % operands_.column_tiles} *
                                                         rows_.taps() * steps_per_tap *
                                                         Shape::kWeightBytes;

      for (int first_tap = 0; first_tap < rows_.taps(); first_tap += kWordTaps) {
        const auto taps = combine<kProducerSubtiles>(load_group_mask(tile, first_tap));
        for (uint32_t pending = taps.tile; pending != 0;) {
          if (step >= steps_per_tap) {
            step -= steps_per_tap;
            pending &= pending - 1;
            continue;
          }
          const int bit = __ffs(pending) - 1;
          const int tap = first_tap + bit;
          fill_stage(position, reader, taps, bit, tap, step,
                     weights + (int64_t{tap} * steps_per_tap + step) * Shape::kWeightBytes);
          position += kTurns;
          step += kTurns;
        }
      }
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  /// Eight lanes copy a row, so each instruction moves four whole cache lines.
  __device__ void fill_stage(uint32_t position, const typename Rows::SourceReader& reader,
                             const Taps<kProducerSubtiles>& taps, int bit, int tap, int step,
                             const std::byte* weights) {
    SourceVector sources[kProducerSubtiles][4];
#pragma unroll
    for (int subtile = 0; subtile < kProducerSubtiles; ++subtile) {
      if ((taps.subtile[subtile] >> bit & 1) == 0) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sources[subtile][i] = reader.sources(tap, 2 * subtile + i / 2, i % 2 * 4);
    }

    const int stage = position % kStages;
    if (position >= kStages) shared_.drained[stage].wait(position / kStages - 1);
    if (leads_step()) {
      shared_.filled[stage].arrive_after_bulk_copy(shared_.stages[stage] + kInputBytes, weights,
                                                   Shape::kWeightBytes);
    }

    const int team = lane_index() / 8;
    const int unit = lane_index() % 8;
    const int column_byte = step * kRowBytes + unit * 16;
    const RowAddresses input(operands_, column_byte);
    // Lanes past the end of the row treat every source as missing.
    const uint32_t source_limit = column_byte < operands_.input_bytes ? INT32_MAX : 0;
    const bool is_read =
        unit < 2 * kShortSlices || step + 1 < operands_.steps_per_tap || !ends_on_short_step();
    const uint32_t team_rows = shared_address(shared_.stages[stage]) +
                               producer_subtile() * kSubtileBytes + 4 * team * kRowBytes;
#pragma unroll
    for (int subtile = 0; subtile < kProducerSubtiles; ++subtile) {
      if ((taps.subtile[subtile] >> bit & 1) == 0 || !is_read) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint32_t source = element(sources[subtile][i / 4], i % 4);
        const uint32_t swizzled = team_rows + 16 * (unit ^ (team % 2 * 4 + i % 4));
        copy_or_zero_async(swizzled + subtile * kSubtileBytes + (i / 4 * 16 + i % 4) * kRowBytes,
                           input[source], source >= source_limit);
      }
    }
    shared_.filled[stage].arrive_after_copies();
  }

  using Result = WarpResult<T, WgmmaLayout, 2 * kConsumerSubtiles, Shape::kColumns>;

  __device__ void consume(const Epilogue& epilogue) {
    const int first_row = first_subtile_ * kWgmmaRows + warp_ * 16 + lane_index() / 4;
    const int short_step = ends_on_short_step() ? 1 : 0;  // Counted down, as the steps are.
    uint32_t stage = 0, round = 0;
    int tile = await_tile(0);
    uint32_t group_mask = tile < tiles_ ? load_group_mask(tile, 0) : 0;
    for (uint32_t nth = 1; tile < tiles_; ++nth) {
      Result result;
#pragma unroll
      for (int row = 0; row < 2 * kConsumerSubtiles; ++row) {
        result.destinations[row] = rows_.destination(first_group(tile) * kGroupSlots + first_row +
                                                     row / 2 * kWgmmaRows + row % 2 * 8);
      }
      pin_registers(result.sums);

      int held = -1;
      for (int first_tap = 0; first_tap < rows_.taps(); first_tap += kWordTaps) {
        const auto taps = combine<kConsumerSubtiles>(
            first_tap == 0 ? group_mask : load_group_mask(tile, first_tap));
        for (uint32_t pending = taps.tile; pending != 0; pending &= pending - 1) {
          const uint32_t bit = pending & -pending;
          bool used[kConsumerSubtiles];
#pragma unroll
          for (int subtile = 0; subtile < kConsumerSubtiles; ++subtile)
            used[subtile] = taps.subtile[subtile] & bit;
          int steps = operands_.steps_per_tap;
          do {
            const std::byte* rows = shared_.stages[stage] + first_subtile_ * kSubtileBytes;
            const std::byte* weights = shared_.stages[stage] + kInputBytes;
            shared_.filled[stage].wait(round);
            if (steps == short_step) {
              Product::template step<kShortSlices>(result.sums, used, rows, weights);
            } else {
              Product::template step<4>(result.sums, used, rows, weights);
            }
            if (const int done = Product::kStaysInFlight ? held : stage; done >= 0) release(done);
            if (Product::kStaysInFlight) held = stage;
            if (++stage == kStages) stage = 0, ++round;
          } while (--steps > 0);
        }
      }

      // The next tile's masks load during this one's epilogue.
      const int next_tile = await_tile(nth);
      if (next_tile < tiles_) group_mask = load_group_mask(next_tile, 0);
      cute::warpgroup_wait<0>();
      pin_registers(result.sums);
      if (held >= 0) release(held);
      if (splits() > 1 && !add_splits(result)) return;
      const int64_t row_tile = tile / operands_.column_tiles;
      result.finish(epilogue, tile % operands_.column_tiles,
                    row_tile * kConsumerWarps + warp_index());
      tile = next_tile;
    }
  }

  /// Each warp's rows fall to one block of the cluster. The others leave theirs in their stages,
  /// which are free by then, for it to read. Returns whether this block has the warp's total.
  __device__ __forceinline__ bool add_splits(Result& result) {
    using Share = Vector<typename Result::Sum, 4>;
    constexpr int kTiles = Shape::kColumns / 8;
    constexpr int kWarpUnits = kConsumerSubtiles * kTiles * kWarpSize;
    static_assert(kConsumerWarps * kWarpUnits * sizeof(Share) <= sizeof(Shared::stages));
    const auto cluster = cooperative_groups::this_cluster();
    const int splits = this->splits();
    const int owner = warp_index() % splits;
    Share* own =
        reinterpret_cast<Share*>(shared_.stages) + warp_index() * kWarpUnits + lane_index();
    sync_threads<kConsumerWarps * kWarpSize>();
    if (split() != owner) {
#pragma unroll
      for (int i = 0; i < kConsumerSubtiles * kTiles; ++i) {
        const auto& sums = result.sums[i / kTiles][i % kTiles];
        own[i * kWarpSize] = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
    cluster.sync();
    for (int other = 0; other < splits && split() == owner; ++other) {
      if (other == owner) continue;
      const Share* shares = cluster.map_shared_rank(own, other);
#pragma unroll
      for (int i = 0; i < kConsumerSubtiles * kTiles; ++i) {
        auto& sums = result.sums[i / kTiles][i % kTiles];
        const Share share = shares[i * kWarpSize];
        sums[0] += share[0], sums[1] += share[1], sums[2] += share[2], sums[3] += share[3];
      }
    }
    cluster.sync();  // A block's memory must outlast the others' reads.
    return split() == owner;
  }

  /// Whether a tap's last step has only its first slices in use, as for 96 channels.
  __device__ bool ends_on_short_step() const {
    constexpr bool kIsLikely = Shape::kConfig.is_general() || Shape::kColumns == 96;
    return kIsLikely && operands_.input_bytes - (operands_.steps_per_tap - 1) * kRowBytes <=
                            kShortSlices * kWgmmaBytes;
  }

  __device__ void release(int stage) {
    if (kLanesRead || lane_index() == 0) shared_.drained[stage].arrive();
  }

  const Rows& rows_;
  const GemmOperands& operands_;
  Shared& shared_;
  int tiles_;
  /// This warp's place in its warpgroup, and the first subtile that it serves.
  int warp_, first_subtile_;
};

template <class T, class Shape, class Rows>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    hopper_gather_gemm(const __grid_constant__ Rows rows,
                       const __grid_constant__ GemmOperands operands,
                       const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(16) std::byte stage_memory[];
  HopperGatherGemm<T, Shape, Rows>(rows, operands, stage_memory).run(epilogue);
}

}  // namespace hotlayers::gpu
