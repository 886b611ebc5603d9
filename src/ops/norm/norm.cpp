#include <hotlayers/norm.h>

#include "core/check.h"
#include "gpu/runtime.h"
#include "ops/norm/backend.h"

namespace hotlayers {
namespace norms {
namespace {

/// Checks each view against the input, and describes it.
class Views {
 public:
  Views(const char* op, const Context& context, bool runs, const ConstTensorView& input)
      : check(op, context, runs ? Check::Purpose::kRun : Check::Purpose::kQuery),
        input_(input),
        is_double_(input.dtype == DType::kFloat64) {
    check.floats("input", input, {Check::kAny, Check::kAny});
  }

  template <class View>
  Rows matrix(const char* name, const std::optional<View>& view) const {
    if (!view) return {};
    floats(name, *view, input_.shape);
    return {const_cast<void*>(view->data), view->strides[0], view->strides[1], view->dtype, true};
  }

  template <class View>
  Rows vector(const char* name, const std::optional<View>& view) const {
    if (!view) return {};
    floats(name, *view, {input_.shape[1]});
    return {const_cast<void*>(view->data), 0, view->strides[0], view->dtype, true};
  }

  void* statistic(const char* name, const std::optional<ConstTensorView>& view) const {
    if (!view) return nullptr;
    check.tensor(name, *view, {input_.shape[0]}, {is_double_ ? DType::kFloat64 : DType::kFloat32});
    check.contiguous(name, *view);
    return const_cast<void*>(view->data);
  }

  template <class Args>
  Problem problem(const Args& args) const {
    check.that(args.norm == Norm::kLayer || args.norm == Norm::kRms, "norm is ",
               static_cast<int>(args.norm), ", expected kLayer or kRms");
    return {args.norm,
            input_.shape[0],
            input_.shape[1],
            matrix("input", std::optional(input_)),
            vector("weight", args.weight),
            statistic("mean", args.mean),
            statistic("inverse_deviation", args.inverse_deviation)};
  }

  Check check;

 private:
  template <class View>
  void floats(const char* name, const View& view, const Dims& shape) const {
    if (is_double_) {
      check.tensor(name, view, shape, {DType::kFloat64});
    } else {
      check.tensor(name, view, shape, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
    }
    if constexpr (std::is_same_v<View, TensorView>) check.writable(name, view);
  }

  const ConstTensorView& input_;
  bool is_double_;
};

template <class Pass>
size_t workspace([[maybe_unused]] const Context& context, [[maybe_unused]] const Pass& problem) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      // The pointers may be null here, and unaligned in the call.
      Traits traits = traits_of(problem);
      const DeviceFacts& device = device_facts(context.device.index);
      size_t bytes = 0;
      for (; traits.run > 0; traits.run = traits.run == 8 ? 4 : traits.run / 4) {
        const Config config = choose_config(traits, device, context.portable);
        bytes = std::max(bytes, measure<Scratch>(problem, config));
      }
      return bytes;
    }
  }
  return 0;
}

template <class Pass>
void run([[maybe_unused]] const char* op, [[maybe_unused]] const char* range,
         [[maybe_unused]] const Context& context, const Pass& problem) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) {
      const gpu::OperatorScope scope(context, range);
      const Config config =
          choose_config(traits_of(problem), device_facts(context.device.index), context.portable);
      Check(op).workspace(context, measure<Scratch>(problem, config));
      return run_on_gpu(context, problem, config);
    }
  }
  run_on_cpu(problem);
}

}  // namespace

Forward check_arguments(const Context& context, const NormArgs& args, bool runs) {
  const Views views(args.norm == Norm::kRms ? "rms_norm" : "layer_norm", context, runs, args.input);
  Forward problem{views.problem(args),
                  views.matrix("residual", args.residual),
                  views.vector("bias", args.bias),
                  views.matrix("sum", args.sum),
                  views.matrix("output", std::optional(args.output)),
                  args.epsilon};
  views.check.that(args.epsilon >= 0, "epsilon is ", args.epsilon, ", expected 0 or more");
  const bool mixed = args.residual && args.residual->dtype != args.input.dtype;
  problem.sum.dtype = mixed ? DType::kFloat32 : args.input.dtype;
  if (args.sum) {
    views.check.that(args.residual.has_value(), "there is a sum, expected a residual with it");
    views.check.tensor("sum", *args.sum, args.input.shape, {problem.sum.dtype});
  }
  return problem;
}

Backward check_arguments(const Context& context, const NormBackwardArgs& args, bool runs) {
  const Views views(args.norm == Norm::kRms ? "rms_norm_backward" : "layer_norm_backward", context,
                    runs, args.input);
  Backward problem{views.problem(args),
                   views.matrix("output_grad", std::optional(args.output_grad)),
                   views.matrix("sum_grad", args.sum_grad),
                   views.matrix("input_grad", args.input_grad),
                   views.matrix("residual_grad", args.residual_grad),
                   views.vector("weight_grad", args.weight_grad),
                   views.vector("bias_grad", args.bias_grad)};
  views.check.that(args.mean || !problem.centers(),
                   "there is no mean, expected the forward pass's");
  if (!problem.centers()) problem.mean = nullptr;
  return problem;
}

Scratch::Scratch(Arena& arena, const Problem& problem, const Config& config, bool trains) {
  const int64_t pair_bytes = problem.input.dtype == DType::kFloat64 ? 16 : 8;
  exchange_bytes = 0;
  if (config.kernel == Config::Kernel::kGeneral) {
    exchange_bytes = problem.rows * config.blocks * pair_bytes;
  } else if (config.blocks > 1 && !config.is_clustered()) {
    exchange_bytes = int64_t{config.teams} * 2 * config.blocks * 16;
  }
  const int64_t partials_bytes = trains ? config.teams * problem.width * pair_bytes : 0;
  exchange = arena.take(exchange_bytes);
  partials = arena.take(partials_bytes);
}

}  // namespace norms

void normalize(const Context& context, const NormArgs& args) {
  norms::run("normalize", "hotlayers::normalize", context, norms::check_arguments(context, args));
}

size_t normalize_workspace(const Context& context, const NormArgs& args) {
  return norms::workspace(context, norms::check_arguments(context, args, false));
}

void normalize_backward(const Context& context, const NormBackwardArgs& args) {
  norms::run("normalize_backward", "hotlayers::normalize_backward", context,
             norms::check_arguments(context, args));
}

size_t normalize_backward_workspace(const Context& context, const NormBackwardArgs& args) {
  return norms::workspace(context, norms::check_arguments(context, args, false));
}

}  // namespace hotlayers
