#include "gpu/runtime.cuh"
#include "ops/lstm/correlation.h"
#include "ops/lstm/dropout.h"
#include "ops/lstm/folded_steps.h"
#include "ops/lstm/lengths.h"
#include "ops/lstm/numerics.cuh"
#include "ops/lstm/previous_outputs.h"
#include "ops/lstm/recurrent_sums.h"
#include "ops/lstm/single_step.h"
#include "ops/lstm/steps.h"
#include "ops/lstm/transfers.h"

namespace hotlayers::lstm_detail {
namespace {

template <class T, class Work>
__global__ void run_each(const __grid_constant__ Work work, int64_t count) {
  if (gpu::thread_index() < count) work.template run<GpuNumerics<T>>(gpu::thread_index());
}

}  // namespace

template <class Work>
void for_each_cuda(const Context& context, DType dtype, const Work& work) {
  gpu::dispatch_float(dtype, [&]<class T>(T) {
    gpu::launch_for_each(run_each<T, Work>, work.count(), context.stream, work, work.count());
  });
}

template void for_each_cuda(const Context&, DType, const Transfers&);
template void for_each_cuda(const Context&, DType, const WriteIntegers&);
template void for_each_cuda(const Context&, DType, const ClampLengths&);
template void for_each_cuda(const Context&, DType, const SortSequences&);
template void for_each_cuda(const Context&, DType, const CountRealRows&);
template void for_each_cuda(const Context&, DType, const ListRealRows&);
template void for_each_cuda(const Context&, DType, const Dropout&);
template void for_each_cuda(const Context&, DType, const PreviousOutputs&);
template void for_each_cuda(const Context&, DType, const AddParts&);
template void for_each_cuda(const Context&, DType, const AddRecurrentSums&);
template void for_each_cuda(const Context&, DType, const FirstOperand<1>&);
template void for_each_cuda(const Context&, DType, const CellStep<1>&);
template void for_each_cuda(const Context&, DType, const FinishProducts<SingleCells, 1>&);
template void for_each_cuda(const Context&, DType, const FinishProducts<SingleCells, kStepWidth>&);
template void for_each_cuda(const Context&, DType, const FinishProducts<SingleProjection, 1>&);
template void for_each_cuda(const Context&, DType,
                            const FinishProducts<SingleProjection, kStepWidth>&);
template void for_each_cuda(const Context&, DType, const ProjectionStep<1>&);
template void for_each_cuda(const Context&, DType, const CellGradStep<1>&);
template void for_each_cuda(const Context&, DType, const ProjectionGradStep<1>&);
template void for_each_cuda(const Context&, DType, const AddToFirstStep&);
template void for_each_cuda(const Context&, DType, const EmitProjected&);
template void for_each_cuda(const Context&, DType, const CollectOutputGrads&);
template void for_each_cuda(const Context&, DType, const PassGradsBack&);
template void for_each_cuda(const Context&, DType, const RecomputeUnprojected&);

}  // namespace hotlayers::lstm_detail
