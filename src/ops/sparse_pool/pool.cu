#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/sparse_pool/elements.h"

namespace hotlayers::sparse {
namespace {

template <class Pass>
__global__ void pool_elements(const __grid_constant__ Pass pass) {
  const int64_t slot = gpu::thread_index() / pass.result.columns;
  if (slot < *pass.table.count) pass(slot, gpu::thread_index() % pass.result.columns);
}

template <template <class, class> class Pass, class Args>
void run(const Context& context, const Args& args, const TensorView& result) {
  gpu::dispatch_float(result.dtype, [&]<class T>(T) {
    using Typed = Pass<T, gpu::Accumulator<T>>;
    gpu::launch_for_each(pool_elements<Typed>, result.shape[0] * result.shape[1], context.stream,
                         Typed(args));
  });
}

}  // namespace

void pool_cuda(const Context& context, const SparsePoolArgs& args) {
  const gpu::OperatorScope scope(context, "sparse_pool");
  run<PoolForward>(context, args, args.output);
}

void pool_cuda(const Context& context, const SparsePoolBackwardArgs& args) {
  const gpu::OperatorScope scope(context, "sparse_pool_backward");
  run<PoolBackward>(context, args, args.features_grad);
}

}  // namespace hotlayers::sparse
