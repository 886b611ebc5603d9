#include <hotlayers/sparse_conv.h>

#include <algorithm>

#include "core/check.h"
#include "core/gather_table.h"
#include "ops/sparse_conv/autotune.h"
#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/tuning.h"

namespace hotlayers {
namespace {

constexpr int64_t kMaxChannels = 1 << 19;

void check_args(const Check& check, const SparseConvArgs& args) {
  const SparseMapShape& shape = args.map.shape;
  check_map(check, args.map);
  check.floats("features", args.features, {shape.input_rows, Check::kAny});
  check.floats("weight", args.weight, {shape.taps, Check::kAny, Check::kAny});
  const int64_t inputs = args.features.shape[1];
  const int64_t outputs = args.weight.shape[2];
  check.that(inputs <= kMaxChannels && outputs <= kMaxChannels, "the layer has ", inputs, " and ",
             outputs, " channels, expected at most ", kMaxChannels);
  check.that(args.groups >= 1 && args.groups <= kMaxChannels && outputs % args.groups == 0,
             "groups is ", args.groups, ", expected a divisor of the ", outputs,
             " output channels");
  check.that(args.weight.shape[1] * args.groups == inputs, "features has ", inputs,
             " channels, expected the weight's ", args.weight.shape[1] * args.groups);

  check.tensor("output", args.output, {shape.output_rows, outputs}, {args.features.dtype});
  check.writable("output", args.output);
  check.disjoint("output", args.output, "features", args.features);
  if (args.scale) check.floats("scale", *args.scale, {outputs});
  if (args.shift) check.floats("shift (the bias)", *args.shift, {outputs});
  if (args.residual) {
    check.tensor("residual", *args.residual, args.output.shape, {args.features.dtype});
    check.disjoint("output", args.output, "residual", *args.residual);
  }
  if (args.sums) {
    check.tensor("sums", *args.sums, {2, outputs}, {DType::kFloat64});
    check.writable("sums", *args.sums);
  }
}

}  // namespace

size_t sparse_conv_workspace(const Context& context, const SparseConvArgs& args) {
  check_args(Check("sparse_conv", context, Check::Purpose::kQuery), args);
  size_t bytes = 0;
  if constexpr (kHasCuda) {
    if (!context.device.is_cuda()) return bytes;
    const auto problem = sparse::ConvProblem::of(context, args);
    const DeviceFacts& device = device_facts(context.device.index);
    if (!context.autotune) return sparse::conv_cuda_workspace(args, choose_config(problem, device));
    for (const gpu::GemmConfig& config : candidate_configs(problem, device)) {
      bytes = std::max(bytes, sparse::conv_cuda_workspace(args, config));
    }
  }
  return bytes;
}

void sparse_conv(const Context& context, const SparseConvArgs& args) {
  const Check check("sparse_conv", context);
  check_args(check, args);
  if (args.output.shape[1] == 0) return;
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      check.workspace(context, sparse_conv_workspace(context, args));
      const gpu::GemmConfig config = context.autotune
                                         ? sparse::autotuned_config(context, args)
                                         : choose_config(sparse::ConvProblem::of(context, args),
                                                         device_facts(context.device.index));
      return sparse::conv_cuda(context, args, config);
    }
  }
  sparse::conv_cpu(args);
}

}  // namespace hotlayers
