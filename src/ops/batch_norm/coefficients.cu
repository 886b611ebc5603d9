#include "core/batch_norm_formulas.h"
#include "core/matrix.h"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/batch_norm/backends.h"

namespace hotlayers::batch_norm {
namespace {

struct Parameters {
  /// Its data is null if there are none.
  Matrix<const double> sums;
  Rows rows;
  gpu::PerColumn weight, bias, running_mean, running_variance;
  double epsilon, momentum;
  bool has_momentum;
  int64_t* batches;
  void* coefficients;
  int channels;
};

/// One block, so that all its threads can read the count of batches before it changes.
template <class Sum>
__global__ void find_coefficients(const __grid_constant__ Parameters p) {
  gpu::await_earlier_kernels();
  const bool has_sums = p.sums.data != nullptr;
  const int64_t batches = p.batches == nullptr ? 1 : *p.batches + 1;
  const double rows = has_sums ? p.rows.get() : 0;
  for (int i = threadIdx.x; i < p.channels; i += blockDim.x) {
    const double weight = p.weight.load(i, 1.0), bias = p.bias.load(i, 0.0);
    const Statistics running{p.running_mean.load(i, 0.0), p.running_variance.load(i, 0.0)};
    const Statistics used = has_sums ? Statistics::of(p.sums(0, i), p.sums(1, i), rows) : running;
    Channel<Sum>::of(used, weight, bias, p.epsilon)
        .store(static_cast<Sum*>(p.coefficients) + i, p.channels);
    if (rows <= 0) continue;
    const Statistics blended =
        running.blend(used, rows, p.has_momentum ? p.momentum : 1.0 / batches);
    p.running_mean.store(i, blended.mean);
    p.running_variance.store(i, blended.variance);
  }
  __syncthreads();
  if (threadIdx.x == 0 && has_sums && p.batches != nullptr) *p.batches = batches;
}

}  // namespace

void run_cuda(const Context& context, const BatchNormCoefficientsArgs& args) {
  const Parameters parameters{Matrix<const double>(args.sums.value_or(ConstTensorView{})),
                              Rows(args.rows),
                              gpu::PerColumn(args.weight),
                              gpu::PerColumn(args.bias),
                              gpu::PerColumn(args.running_mean),
                              gpu::PerColumn(args.running_variance),
                              args.epsilon,
                              args.momentum.value_or(0),
                              args.momentum.has_value(),
                              args.batches ? static_cast<int64_t*>(args.batches->data) : nullptr,
                              args.coefficients.data,
                              static_cast<int>(args.coefficients.shape[1])};
  const gpu::LaunchShape shape{1, dim3(std::min(parameters.channels, 1024)), 0, context.stream};
  gpu::dispatch_accumulator(args.coefficients.dtype, [&]<class Sum>(Sum) {
    gpu::launch(find_coefficients<Sum>, shape.early(gpu::can_start_early(context)), parameters);
  });
}

}  // namespace hotlayers::batch_norm
