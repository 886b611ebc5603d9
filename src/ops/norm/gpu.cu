#include "ops/norm/add_partials.cuh"

namespace hotlayers::norms {
namespace {

template <class Pass>
Scratch run_rows(const Context& context, const Pass& problem, const Config& config) {
  Arena arena(context.workspace);
  const Scratch scratch(arena, problem, config);
  if (problem.rows == 0) return scratch;
  if (config.kernel == Config::Kernel::kGeneral) {
    run_general(context, problem, config, scratch);
  } else if (config.on_hopper) {
    run_on_hopper(context, problem, config, scratch);
  } else {
    run_portable(context, problem, config, scratch);
  }
  return scratch;
}

}  // namespace

void run_on_gpu(const Context& context, const Forward& problem, const Config& config) {
  run_rows(context, problem, config);
}

void run_on_gpu(const Context& context, const Backward& problem, const Config& config) {
  if (config.sums_columns && problem.trains()) return run_few_rows(context, problem, config);
  const Scratch scratch = run_rows(context, problem, config);
  if (!problem.trains() || problem.width == 0) return;
  if (config.on_hopper && problem.rows > 0)
    return add_partials_early(context, problem, config, scratch);
  gpu::dispatch_accumulator(problem.input.dtype, [&]<class Real>(Real) {
    launch_add_partials<Real, false>(context, problem, config, scratch);
  });
}

}  // namespace hotlayers::norms
