// The two steps that sum over rows. A persistent block takes every so-manyth band of rows and
// writes one share, and a small kernel adds the shares in a fixed order.

#include "core/device.h"
#include "gpu/add_shares.cuh"
#include "gpu/column_sums.h"
#include "ops/batch_norm/backends.h"
#include "ops/batch_norm/runs.cuh"

namespace hotlayers::batch_norm {
namespace {

constexpr int kThreads = 512;
constexpr int kThreadRows = 4;

/// Calls `body(first)` for each batch of this thread's rows, which lie blockDim.y apart.
template <class Body>
__device__ void for_each_batch(int64_t rows, int column_blocks, const Body& body) {
  const int band = kThreadRows * blockDim.y;
  for (int64_t first = blockIdx.x / column_blocks * band + threadIdx.y; first < rows;
       first += gridDim.x / column_blocks * band) {
    body(first);
  }
}

/// Adds up the block's threads, and calls `store(column, first total, second total)`.
template <class Run, class Store>
__device__ void add_threads(const Run& run, const typename Run::Values (&own)[2], int64_t columns,
                            const Store& store) {
  __shared__ typename Run::Values parts[2][kThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  parts[0][thread] = own[0];
  parts[1][thread] = own[1];
  __syncthreads();
  const int column = run.column() - threadIdx.x * Run::kSize + thread;
  if (thread >= blockDim.x * Run::kSize || column >= columns) return;
  typename Run::Sum totals[2] = {};
  for (int row = 0; row < blockDim.y; ++row) {
    const int lane = row * blockDim.x + thread / Run::kSize;
    totals[0] += parts[0][lane][thread % Run::kSize];
    totals[1] += parts[1][lane][thread % Run::kSize];
  }
  store(column, totals[0], totals[1]);
}

/// Values count from the block's first row, so that a large mean costs nothing.
template <class Run>
__global__ void __launch_bounds__(kThreads)
    sum_moments(const __grid_constant__ Matrix<const typename Run::Element> input,
                const __grid_constant__ gpu::PartialMoments partials, int column_blocks) {
  using Sum = typename Run::Sum;
  const Run run(column_blocks);
  const int share = blockIdx.x / column_blocks;
  const int band = kThreadRows * blockDim.y;
  typename Run::Values totals[2] = {};
  gpu::await_earlier_kernels();
  if (run.column() < input.columns) {
    const auto pivot = Run::unpack(run.fetch(input, share * band));
    for_each_batch(input.rows, column_blocks, [&](int64_t first) {
      typename Run::Pending pending[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int64_t row = first + i * blockDim.y;
        pending[i] = run.fetch(input, row < input.rows ? row : share * band);  // Which adds 0.
      }
#pragma unroll
      for (const auto& each : pending) {
        const auto values = Run::unpack(each);
#pragma unroll
        for (int i = 0; i < Run::kSize; ++i) {
          totals[0][i] += values[i] - pivot[i];
          totals[1][i] += (values[i] - pivot[i]) * (values[i] - pivot[i]);
        }
      }
    });
  }
  add_threads(run, totals, input.columns, [&](int column, Sum sum, Sum squares) {
    const int64_t round = partials.shares * band;
    const int rest = min(max(input.rows % round - share * band, int64_t{0}), int64_t{band});
    partials.store(share, column, static_cast<int>(input.rows / round * band + rest),
                   static_cast<Sum>(input(share * band, column)), sum, squares);
  });
}

template <class T>
struct GradOperands {
  Matrix<const T> input, output_grad, output;
  Matrix<T> residual_grad;
  const void* coefficients;
  bool relu;
  /// [share][column]
  gpu::Vector<gpu::Accumulator<T>, 2>* partials;
};

template <class Run>
__global__ void __launch_bounds__(kThreads)
    sum_gradients(const __grid_constant__ GradOperands<typename Run::Element> p,
                  int column_blocks) {
  using Sum = typename Run::Sum;
  const Run run(column_blocks);
  const bool has_output = p.relu && p.output.data != nullptr;
  typename Run::Values totals[2] = {};
  gpu::await_earlier_kernels();
  if (run.column() < p.input.columns) {
    const auto channels = run.channels(p.coefficients, p.input.columns);
    for_each_batch(p.input.rows, column_blocks, [&](int64_t first) {
      typename Run::Pending inputs[kThreadRows], gradients[kThreadRows], outputs[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int64_t row = first + i * blockDim.y;
        if (row >= p.input.rows) continue;
        inputs[i] = run.fetch(p.input, row);
        gradients[i] = run.fetch(p.output_grad, row);
        if (has_output) outputs[i] = run.fetch(p.output, row);
      }
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int64_t row = first + i * blockDim.y;
        if (row >= p.input.rows) continue;
        const auto input = Run::unpack(inputs[i]);
        auto gradient = Run::unpack(gradients[i]);
        if (has_output) {
          const auto output = Run::unpack(outputs[i]);
#pragma unroll
          for (int c = 0; c < Run::kSize; ++c) gradient[c] = through_relu(gradient[c], output[c]);
        } else if (p.relu) {
#pragma unroll
          for (int c = 0; c < Run::kSize; ++c) {
            gradient[c] = through_relu(gradient[c], channels[c].normalize(input[c]));
          }
        }
#pragma unroll
        for (int c = 0; c < Run::kSize; ++c) {
          totals[0][c] += gradient[c];
          totals[1][c] += gradient[c] * (input[c] - channels[c].mean);
        }
        if (p.residual_grad.data != nullptr) run.store(p.residual_grad, row, gradient);
      }
    });
  }
  add_threads(run, totals, p.input.columns, [&](int column, Sum sum, Sum weighted) {
    const auto channel =
        Channel<Sum>::load(static_cast<const Sum*>(p.coefficients) + column, p.input.columns);
    p.partials[blockIdx.x / column_blocks * p.input.columns + column] = {
        sum, weighted * channel.inverse_deviation};
  });
}

template <class Sum>
__global__ void __launch_bounds__(gpu::AddShares::kThreads)
    add_gradients(const gpu::Vector<Sum, 2>* partials, int shares, Matrix<Sum> sums,
                  gpu::PerColumn bias_grad, gpu::PerColumn weight_grad) {
  gpu::await_earlier_kernels();
  gpu::AddShares::run<Sum, 2>(
      shares, sums.columns,
      [&](int64_t share, int column) { return partials[share * sums.columns + column]; },
      [&](int which, int column, Sum total) {
        sums(which, column) = total;
        which == 0 ? bias_grad.store(column, total) : weight_grad.store(column, total);
      });
}

int shares_of(const Context& context, const Cover& cover, int64_t rows) {
  const int wave = device_facts(context.device.index).multiprocessors / cover.column_blocks;
  return std::min<int64_t>(std::max(wave, 1), ceil_div(rows, kThreadRows * cover.rows_at_once));
}

/// With room for the widest runs, which have the most shares.
gpu::PartialMoments take_partials(Arena& arena, const Context& context,
                                  const ConstTensorView& input) {
  const Cover widest(ceil_div(input.shape[1], 8), kThreads);
  return {arena, shares_of(context, widest, kInt32Max), static_cast<int>(input.shape[1]),
          input.dtype};
}

}  // namespace

size_t cuda_workspace(const Context& context, const ConstTensorView& input) {
  Arena arena;
  take_partials(arena, context, input);
  return arena.bytes_needed();
}

void run_cuda(const Context& context, const BatchNormSumsArgs& args) {
  Arena arena(context.workspace);
  gpu::PartialMoments partials = take_partials(arena, context, args.input);
  dispatch_run({args.input}, [&]<class Run>() {
    const Cover cover(args.input.shape[1] / Run::kSize, kThreads);
    partials.shares = shares_of(context, cover, args.input.shape[0]);
    if (partials.shares == 0) return;
    gpu::launch(sum_moments<Run>, cover.shape(context, partials.shares),
                Matrix<const typename Run::Element>(args.input), partials, cover.column_blocks);
  });
  gpu::finish_column_sums(context, partials, args.sums);
}

void run_cuda(const Context& context, const BatchNormGradSumsArgs& args) {
  Arena arena(context.workspace);
  void* memory = take_partials(arena, context, args.input).moments;
  dispatch_run({args.input, args.output_grad, args.output, args.residual_grad, args.coefficients},
               [&]<class Run>() {
                 using T = typename Run::Element;
                 using Sum = typename Run::Sum;
                 const Cover cover(args.input.shape[1] / Run::kSize, kThreads);
                 const int shares = shares_of(context, cover, args.input.shape[0]);
                 const GradOperands<T> operands{matrix_of<const T>(args.input),
                                                matrix_of<const T>(args.output_grad),
                                                matrix_of<const T>(args.output),
                                                matrix_of<T>(args.residual_grad),
                                                args.coefficients.data,
                                                args.relu,
                                                static_cast<gpu::Vector<Sum, 2>*>(memory)};
                 if (shares > 0) {
                   gpu::launch(sum_gradients<Run>, cover.shape(context, shares), operands,
                               cover.column_blocks);
                 }
                 gpu::launch(add_gradients<Sum>,
                             gpu::AddShares::shape(context, args.input.shape[1]), operands.partials,
                             shares, Matrix<Sum>(args.grad_sums), gpu::PerColumn(args.bias_grad),
                             gpu::PerColumn(args.weight_grad));
               });
}

}  // namespace hotlayers::batch_norm
