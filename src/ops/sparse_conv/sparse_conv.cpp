#include <hotlayers/sparse_conv.h>

#include "core/check.h"
#include "ops/sparse_conv/task.h"

namespace hotlayers {

void sparse::check_conv(const Check& check, const SparseConvArgs& args) {
  sparse::check_layer(check, args.map, args.features, args.weight, args.groups);
  const int64_t outputs = args.weight.shape[2];
  check.epilogue(args, {args.map.shape.output_rows, outputs}, args.features.dtype);
  check.disjoint("output", args.output, "features", args.features);
  if (args.quantization) {
    check_quantization(check, *args.quantization, args.weight);
    check.that(!args.sums, "sums are asked for, expected none in 8 bits");
  }
}

size_t sparse_conv_workspace(const Context& context, const SparseConvArgs& args) {
  sparse::check_conv(Check("sparse_conv", context, Check::Purpose::kQuery), args);
  return conv_workspace(context, sparse::ConvTask::of(args));
}

void sparse_conv(const Context& context, const SparseConvArgs& args) {
  const Check check("sparse_conv", context);
  sparse::check_conv(check, args);
  const auto task = sparse::ConvTask::of(args);
  check.workspace(context, conv_workspace(context, task));
  run_conv(context, task);
}

}  // namespace hotlayers
