#include "gpu/mma.cuh"
#include "gpu/weight_grad/panel_product.cuh"
#include "ops/sparse_conv/weight_grad.cuh"

namespace hotlayers::sparse {
namespace {

/// One warpgroup's product, which runs on while its threads gather the next step. As in the forward
/// kernel, no proxy fence stands between the copies and the products.
template <class Math, class Shape>
class WgmmaProduct {
 public:
  using Element = typename Math::Element;
  static constexpr int kStepsInFlight = 1;
  static constexpr int kAlignment = 1024;

  __device__ static int place(int row, int unit) {
    return (unit / 8 * Shape::kPairs + row) * gpu::kPanelRowBytes + 16 * (unit % 8 ^ row % 8);
  }

  __device__ __forceinline__ void multiply(const std::byte* stage) {
    const uint32_t output_grad = gpu::shared_address(stage);
    gpu::add_pairs<Element, Shape::kPairs, kStepsInFlight>(
        sums_, output_grad + Shape::kStageBytes / 2, output_grad);
  }

  __device__ __forceinline__ void store(float* tile, std::byte*) {
    cute::warpgroup_wait<0>();
    gpu::store_partial_sums(sums_, tile, Shape::kTile);
  }

 private:
  static_assert(Shape::kThreads == gpu::kWarpgroupWarps * gpu::kWarpSize);

  float sums_[Shape::kTile / gpu::kPanelColumns][Shape::kTile / 8][4] = {};
};

}  // namespace

void launch_weight_grad_hopper(const Context& context, const WeightGradLaunch& launch) {
  gpu::dispatch_math(launch.dtype, false, [&]<class Math>(Math) {
    launch_weight_grad<WgmmaProduct, Math, true>(launch, context.stream);
  });
}

}  // namespace hotlayers::sparse
