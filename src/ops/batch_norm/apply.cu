// The two steps that map a matrix element by element.

#include "ops/batch_norm/backends.h"
#include "ops/batch_norm/runs.cuh"

namespace hotlayers::batch_norm {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadRows = 4;

template <class T>
struct Operands {
  /// `other` is the residual, or the output's gradient.
  Matrix<const T> input, other;
  Matrix<T> result;
  const void* coefficients;
  bool relu;
};

struct Normalize {
  template <class Run, class T>
  __device__ auto prepare(const Run& run, const Operands<T>& operands) const {
    const auto channels = run.channels(operands.coefficients, operands.input.columns);
    return [&, channels](int64_t row, auto values, const auto& residual) {
#pragma unroll
      for (int i = 0; i < Run::kSize; ++i) {
        values[i] = channels[i].normalize(values[i]) + residual[i];
      }
      run.store(operands.result, row, values, operands.relu);
    };
  }
};

struct Differentiate {
  const void* grad_sums;
  Rows rows;

  template <class Run, class T>
  __device__ auto prepare(const Run& run, const Operands<T>& operands) const {
    using Sum = typename Run::Sum;
    const int64_t columns = operands.input.columns;
    const auto channels = run.channels(operands.coefficients, columns);
    typename Run::Values sums[2] = {};
    Sum per_row = 0;
    if (grad_sums != nullptr) {
      sums[0] = run.look_up(grad_sums, 0, columns);
      sums[1] = run.look_up(grad_sums, 1, columns);
      per_row = 1 / static_cast<Sum>(rows.get());
    }
    std::array<InputGradient<Sum>, Run::kSize> gradients;
#pragma unroll
    for (int i = 0; i < Run::kSize; ++i)
      gradients[i] = {channels[i], sums[0][i], sums[1][i], per_row};
    return [&, gradients](int64_t row, auto values, const auto& output_grad) {
#pragma unroll
      for (int i = 0; i < Run::kSize; ++i) {
        values[i] = gradients[i](output_grad[i], values[i], operands.relu);
      }
      run.store(operands.result, row, values);
    };
  }
};

/// It goes from the last row to the first. The kernels before and after it go the other way, so
/// each begins with what the one before has left in L2.
template <class Run, class Step>
__global__ void __launch_bounds__(kThreads)
    map_rows(const __grid_constant__ Operands<typename Run::Element> operands,
             const __grid_constant__ Step step, int column_blocks) {
  const Run run(column_blocks);
  const int64_t row_block = (gridDim.x - 1 - blockIdx.x) / column_blocks;
  const int64_t first = row_block * kThreadRows * blockDim.y + threadIdx.y;
  gpu::await_earlier_kernels();
  if (run.column() >= operands.input.columns) return;

  typename Run::Pending inputs[kThreadRows] = {}, others[kThreadRows] = {};
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const int64_t row = first + i * blockDim.y;
    if (row >= operands.input.rows) continue;
    inputs[i] = run.fetch(operands.input, row);
    if (operands.other.data != nullptr) others[i] = run.fetch(operands.other, row);
  }
  const auto finish = step.prepare(run, operands);
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const int64_t row = first + i * blockDim.y;
    if (row < operands.input.rows) finish(row, Run::unpack(inputs[i]), Run::unpack(others[i]));
  }
}

template <class Step, class Args>
void launch_map(const Context& context, const Step& step, const Args& args,
                const OptionalView& other, const TensorView& result, const OptionalView& sums) {
  const Dims& shape = args.input.shape;
  if (shape[0] == 0) return;
  dispatch_run({args.input, other, result, args.coefficients, sums}, [&]<class Run>() {
    using T = typename Run::Element;
    const Cover cover(shape[1] / Run::kSize, kThreads);
    const Operands<T> operands{matrix_of<const T>(args.input), matrix_of<const T>(other),
                               Matrix<T>(result), args.coefficients.data, args.relu};
    gpu::launch(map_rows<Run, Step>,
                cover.shape(context, ceil_div(shape[0], kThreadRows * cover.rows_at_once)),
                operands, step, cover.column_blocks);
  });
}

}  // namespace

void run_cuda(const Context& context, const BatchNormApplyArgs& args) {
  launch_map(context, Normalize{}, args, args.residual, args.output, {});
}

void run_cuda(const Context& context, const BatchNormBackwardArgs& args) {
  const Differentiate step{args.grad_sums ? args.grad_sums->data : nullptr, Rows(args.rows)};
  launch_map(context, step, args, args.output_grad, args.input_grad, args.grad_sums);
}

}  // namespace hotlayers::batch_norm
