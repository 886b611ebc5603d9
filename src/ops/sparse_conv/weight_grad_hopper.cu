#include <cuda/ptx>

#include "gpu/mma.cuh"
#include "gpu/wgmma.cuh"
#include "ops/sparse_conv/weight_grad.cuh"

namespace hotlayers::sparse {
namespace {

/// The weight gradient's product on wgmma, which reads both operands transposed as they lie. It
/// runs on while the threads gather the next step. As in the forward kernel, no proxy fence stands
/// between the copies and the products.
template <class Math, class Shape>
class WgmmaProduct {
 public:
  using Element = typename Math::Element;
  static constexpr int kStepsInFlight = 1;
  static constexpr int kAlignment = 1024;

  /// An operand is [64 columns][pair][128 bytes], swizzled.
  __device__ static int place(int row, int unit) {
    return unit / 8 * kPanelBytes + row * 128 + 16 * (unit % 8 ^ row % 8);
  }

  __device__ __forceinline__ void multiply(const std::byte* stage) {
    const uint64_t first = gpu::swizzled_tile_descriptor(gpu::shared_address(stage), kPanelBytes);
    const uint64_t outputs = gpu::advance_descriptor(first, first_band() * kPanelBytes);
    const uint64_t inputs = gpu::advance_descriptor(first, Shape::kStageBytes / 2);
    cute::warpgroup_arrive();
#pragma unroll
    for (int at = 0; at < kPanelBytes; at += 16 * 128) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        gpu::wgmma<Element, gpu::Major::MN>(
            sums_[band], gpu::advance_descriptor(outputs, band * kPanelBytes + at),
            gpu::advance_descriptor(inputs, at));
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<kStepsInFlight>();
  }

  __device__ __forceinline__ void store(float* tile, std::byte*) {
    cute::warpgroup_wait<0>();
    const int lane = gpu::lane_index();
    const int first_row =
        first_band() * gpu::kWgmmaRows + gpu::warp_index() % gpu::kWarpgroupWarps * 16;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      gpu::pin_registers(sums_[band]);
#pragma unroll
      for (int i = 0; i < Shape::kTile / 4; ++i) {
        const int output = first_row + band * gpu::kWgmmaRows + i % 2 * 8 + lane / 4;
        const float* two = sums_[band][i / 2] + i % 2 * 2;
        gpu::Vector<float, 2>{two[0], two[1]}.store(tile + output * Shape::kTile + i / 2 * 8 +
                                                    lane % 4 * 2);
      }
    }
  }

 private:
  static constexpr int kPanelBytes = Shape::kPairs * 128;
  static constexpr int kBands = Shape::kTile / (16 * Shape::kOutputWarps);

  __device__ static int first_band() { return gpu::warp_index() / gpu::kWarpgroupWarps * kBands; }

  float sums_[kBands][Shape::kTile / 8][4] = {};
};

}  // namespace

void launch_weight_grad_hopper(const Context& context, const WeightGradLaunch& launch) {
  gpu::dispatch_math(launch.dtype, false, [&]<class Math>(Math) {
    launch_weight_grad<WgmmaProduct, Math, true>(launch, context.stream);
  });
}

}  // namespace hotlayers::sparse
