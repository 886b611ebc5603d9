#include <hotlayers/sparse_pool.h>

#include "core/check.h"
#include "core/cpu_types.h"
#include "ops/sparse_pool/elements.h"

namespace hotlayers {
namespace {

template <template <class, class> class Pass, class Args>
void run(const Context& context, const Args& args, DType dtype) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) return sparse::pool_cuda(context, args);
  }
  cpu::dispatch_float(dtype, [&]<class T>(T) {
    const Pass<T, cpu::Accumulator<T>> pass(args);
#pragma omp parallel for
    for (int slot = 0; slot < *pass.table.count; ++slot) {
      for (int64_t column = 0; column < pass.result.columns; ++column) pass(slot, column);
    }
  });
}

}  // namespace

void sparse_pool(const Context& context, const SparsePoolArgs& args) {
  const Check check("sparse_pool", context);
  check_map(check, args.map);
  check.floats("features", args.features, {args.map.shape.input_rows, Check::kAny});
  check.tensor("output", args.output, {args.map.shape.output_rows, args.features.shape[1]},
               {args.features.dtype});
  check.writable("output", args.output);
  check.disjoint("output", args.output, "features", args.features);
  run<sparse::PoolForward>(context, args, args.features.dtype);
}

void sparse_pool_backward(const Context& context, const SparsePoolBackwardArgs& args) {
  const Check check("sparse_pool_backward", context);
  check_map(check, args.map);
  check_reversed(check, args.map.shape, args.reversed);
  const ConstTensorView& gradient = args.output_grad;
  check.floats("output_grad", gradient, {args.map.shape.output_rows, Check::kAny});
  check.tensor("features_grad", args.features_grad, {args.map.shape.input_rows, gradient.shape[1]},
               {gradient.dtype});
  check.writable("features_grad", args.features_grad);
  check.disjoint("features_grad", args.features_grad, "output_grad", gradient);
  if (args.pooling == Pooling::kMax) {
    check.tensor("features", args.features, args.features_grad.shape, {gradient.dtype});
    check.tensor("output", args.output, gradient.shape, {gradient.dtype});
    check.disjoint("features_grad", args.features_grad, "output", args.output);
  }
  run<sparse::PoolBackward>(context, args, gradient.dtype);
}

}  // namespace hotlayers
