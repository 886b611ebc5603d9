#include "core/device.h"
#include "gpu/gather_gemm/hopper.cuh"
#include "ops/sparse_conv/backends.h"

namespace hotlayers::sparse {

void launch_hopper(const Context& context, const GemmLaunch& gemm) {
  using namespace gpu;
  const dim3 grid(
      std::min<int64_t>(gemm.tiles(), device_facts(context.device.index).multiprocessors));
  dispatch_float(gemm.dtype, [&]<class T>(T) {
    dispatch_shape<GemmConfig::Kernel::kHopper, T>(gemm.config, [&]<class Shape>(Shape) {
      launch(hopper_gather_gemm<T, Shape, TableRows>,
             {grid, Shape::kThreads, gemm.shared_bytes(), context.stream}, TableRows{gemm.table},
             gemm.operands, gemm.epilogue);
    });
  });
}

}  // namespace hotlayers::sparse
