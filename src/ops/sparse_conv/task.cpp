#include "ops/sparse_conv/task.h"

#include <algorithm>
#include <utility>

#include "core/gather_table.h"
#include "core/int8.h"
#include "gpu/runtime.h"
#include "ops/sparse_conv/autotune.h"
#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/tuning.h"

namespace hotlayers::sparse {

void check_layer(const Check& check, const SparseMap& map, const ConstTensorView& features,
                 const ConstTensorView& weight, int64_t groups) {
  check_map_or_identity(check, map);
  check.floats("features", features, {map.shape.input_rows, Check::kAny});
  check.floats("weight", weight, {map.shape.taps, Check::kAny, Check::kAny});
  const int64_t inputs = features.shape[1];
  const int64_t outputs = weight.shape[2];
  check.that(inputs <= kMaxChannels && outputs <= kMaxChannels, "the layer has ", inputs, " and ",
             outputs, " channels, expected at most ", kMaxChannels);
  check.that(groups >= 1 && groups <= kMaxChannels && outputs % groups == 0, "groups is ", groups,
             ", expected a divisor of the ", outputs, " output channels");
  check.that(weight.shape[1] * groups == inputs, "features has ", inputs,
             " channels, expected the weight's ", weight.shape[1] * groups);
}

void check_quantization(const Check& check, const Quantization& amax,
                        const ConstTensorView& weight) {
  check.floats("input_amax", amax.input_amax, {1});
  check.floats("weight_amax", amax.weight_amax, {weight.shape[2]});
  const int64_t products = weight.shape[0] * weight.shape[1];
  check.that(products <= int8::kMaxProducts, "an output sums ", products,
             " products, expected at most ", int8::kMaxProducts, " in 8 bits");
}

ConvTask input_grad_task(const SparseConvBackwardArgs& args, const TensorView& features_grad) {
  ConvTask task{args.reversed.value_or(args.map), args.output_grad,
                by_group(args.weight, args.groups), features_grad};
  task.name = "sparse_conv_backward (input)";
  ConstTensorView& weight = task.weight;
  std::swap(weight.shape[2], weight.shape[3]);
  std::swap(weight.strides[2], weight.strides[3]);
  if (!args.reversed && weight.data != nullptr) {
    const int64_t last_tap = (weight.shape[0] - 1) * weight.strides[0] * size_of(weight.dtype);
    weight.data = static_cast<const std::byte*>(weight.data) + last_tap;
    weight.strides[0] = -weight.strides[0];
  }
  return task;
}

size_t conv_workspace(const Context& context, const ConvTask& task) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) return conv_cuda_workspace(task, config_to_size(context, task));
  }
  return 0;
}

void run_conv(const Context& context, const ConvTask& task) {
  if (task.output.shape[1] == 0) return;
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return conv_cuda(context, task,
                       context.autotune ? autotuned_config(context, task)
                                        : choose_config(ConvProblem::of(context, task),
                                                        device_facts(context.device.index)));
    }
  }
  if (task.int8) return int8_conv_cpu(task, *task.int8);
  conv_cpu(task);
  if (task.coefficients) batch_norm_coefficients(context, *task.coefficients);
}

void run_quantize(const Context& context, const QuantizeTask& task) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) return quantize_cuda(context, task);
  }
  quantize_cpu(task);
}

size_t weight_grad_workspace(const Context& context, const WeightGradTask& task) {
  size_t bytes = 0;
  if constexpr (kHasCuda) {
    if (!context.device.is_cuda()) return bytes;
    const auto problem = ConvProblem::of(context, task);
    const DeviceFacts& device = device_facts(context.device.index);
    if (!context.autotune)
      return weight_grad_cuda_workspace(task, plan_weight_grad(problem, device));
    for (const WeightGradPlan& plan : candidate_plans(problem, device)) {
      bytes = std::max(bytes, weight_grad_cuda_workspace(task, plan));
    }
  }
  return bytes;
}

void run_weight_grad(const Context& context, const WeightGradTask& task) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      return weight_grad_cuda(context, task,
                              context.autotune
                                  ? autotuned_plan(context, task)
                                  : plan_weight_grad(ConvProblem::of(context, task),
                                                     device_facts(context.device.index)));
    }
  }
  weight_grad_cpu(task);
}

ConvSequence::Added ConvSequence::add(const ConvTask& task) {
  Entry& entry = entries_.emplace_back(Entry{task});
  if constexpr (kHasCuda) {
    if (context_.device.is_cuda() && !context_.autotune && task.output.shape[1] > 0) {
      entry.config = config_to_size(context_, task);
      return {entries_.size() - 1, packed_conv_cuda_workspace(task, *entry.config)};
    }
  }
  return {entries_.size() - 1, conv_workspace(context_, task)};
}

void ConvSequence::lay_out(Arena& arena) {
  if constexpr (kHasCuda) {
    for (auto& [task, config, packed] : entries_) {
      if (config) packed.emplace(arena, parameters_of(task), task.operand_type(), *config);
    }
  }
}

void ConvSequence::pack() const {
  if constexpr (kHasCuda) {
    std::vector<gpu::PackTask> tasks;
    for (const auto& [task, config, packed] : entries_) {
      if (packed) tasks.push_back({parameters_of(task), *packed});
    }
    gpu::in_scope(context_, "sparse_conv (packing)",
                  [&] { gpu::pack_parameters(context_, tasks); });
  }
}

void ConvSequence::run(size_t index, std::span<std::byte> workspace) const {
  const auto& [task, config, packed] = entries_[index];
  Context context = context_;
  context.workspace = workspace;
  if constexpr (kHasCuda) {
    if (packed) return packed_conv_cuda(context, task, *packed);
  }
  run_conv(context, task);
}

}  // namespace hotlayers::sparse
