#pragma once

#include <hotlayers/context.h>

#include "core/cpu_types.h"

namespace hotlayers::lstm_detail {

template <class T>
struct CpuNumerics {
  using Element = T;
  using Real = cpu::Accumulator<T>;

  static Real tanh(Real x) { return Eigen::numext::tanh(x); }
};

/// Flattened, as the compiler can vectorise neighbouring cells only if tanh is inlined.
template <class T, class Work>
[[gnu::flatten]] void run_cpu(const Work& work, int64_t index) {
  work.template run<CpuNumerics<T>>(index);
}

template <class Work>
void for_each_cpu(DType dtype, const Work& work) {
  cpu::dispatch_float(dtype, [&]<class T>(T) {
    const int64_t count = work.count();
#pragma omp parallel for if (count > 64)
    for (int64_t i = 0; i < count; ++i) run_cpu<T>(work, i);
  });
}

/// Instantiated in for_each.cu.
template <class Work>
void for_each_cuda(const Context& context, DType dtype, const Work& work);

/// Calls `work.run<Numerics>(i)` for each i below `work.count()`, in parallel on either backend.
template <class Work>
void for_each(const Context& context, DType dtype, const Work& work) {
  if constexpr (kHasCuda) {
    if (context.device.is_cuda()) return for_each_cuda(context, dtype, work);
  }
  for_each_cpu(dtype, work);
}

}  // namespace hotlayers::lstm_detail
