// The two steps that sum over rows. A persistent block strides over the rows and writes one share,
// and a small kernel adds the shares in a fixed order.

#include "core/device.h"
#include "gpu/add_shares.cuh"
#include "gpu/column_sums.h"
#include "ops/batch_norm/activations.h"
#include "ops/batch_norm/backends.h"
#include "ops/batch_norm/channel_vector.cuh"

namespace hotlayers::batch_norm {
namespace {

constexpr int kThreads = 512;
constexpr int kThreadRows = 4;

/// Calls `body(first)` for each batch of this thread's rows, which lie blockDim.y apart.
template <class Body>
__device__ void for_each_batch(int64_t rows, int column_blocks, const Body& body) {
  const int block_rows = kThreadRows * blockDim.y;
  for (int64_t first = blockIdx.x / column_blocks * block_rows + threadIdx.y; first < rows;
       first += gridDim.x / column_blocks * block_rows) {
    body(first);
  }
}

/// Adds up the block's threads in pairs, which keeps more digits than one running sum, and calls
/// `store(column, first total, second total)`.
template <class ChannelVector, class Store>
__device__ void add_threads(const ChannelVector& vector, typename ChannelVector::Values (&own)[2],
                            int64_t columns, const Store& store) {
  __shared__ typename ChannelVector::Values parts[2][kThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int rows = blockDim.y;; rows = ceil_div(rows, 2)) {
    const int kept = ceil_div(rows, 2);
    if (threadIdx.y < rows) parts[0][thread] = own[0], parts[1][thread] = own[1];
    __syncthreads();
    if (rows == 1) break;
    if (threadIdx.y + kept >= rows) continue;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto other = parts[which][thread + kept * blockDim.x];
#pragma unroll
      for (int i = 0; i < ChannelVector::kSize; ++i) own[which][i] += other[i];
    }
  }
  const int column = vector.column() - threadIdx.x * ChannelVector::kSize + thread;
  if (thread >= blockDim.x * ChannelVector::kSize || column >= columns) return;
  const int lane = thread / ChannelVector::kSize, i = thread % ChannelVector::kSize;
  store(column, parts[0][lane][i], parts[1][lane][i]);
}

/// The block's first row is subtracted from every value, so that a large mean costs no digits.
template <class ChannelVector>
__global__ void __launch_bounds__(kThreads)
    sum_moments(const __grid_constant__ Matrix<const typename ChannelVector::Element> input,
                const __grid_constant__ gpu::PartialMoments partials, const int32_t* count,
                int column_blocks) {
  using Sum = typename ChannelVector::Sum;
  const ChannelVector vector(column_blocks);
  const int share = blockIdx.x / column_blocks;
  const int block_rows = kThreadRows * blockDim.y;
  typename ChannelVector::Values totals[2] = {};
  gpu::await_earlier_kernels();
  const int64_t rows = RowsInUse{count, input.rows}.get();
  if (vector.column() < input.columns) {
    const auto pivot = ChannelVector::unpack(vector.fetch(input, share * block_rows));
    for_each_batch(rows, column_blocks, [&](int64_t first) {
      typename ChannelVector::Pending pending[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int64_t row = first + i * blockDim.y;
        pending[i] = vector.fetch(input, row < rows ? row : share * block_rows);  // Which adds 0.
      }
#pragma unroll
      for (const auto& each : pending) {
        const auto values = ChannelVector::unpack(each);
#pragma unroll
        for (int i = 0; i < ChannelVector::kSize; ++i) {
          totals[0][i] += values[i] - pivot[i];
          totals[1][i] += (values[i] - pivot[i]) * (values[i] - pivot[i]);
        }
      }
    });
  }
  add_threads(vector, totals, input.columns, [&](int column, Sum sum, Sum squares) {
    const int64_t round = partials.shares * block_rows;
    const int rest = min(max(rows % round - share * block_rows, int64_t{0}), int64_t{block_rows});
    partials.store(share, column, static_cast<int>(rows / round * block_rows + rest),
                   static_cast<Sum>(input(share * block_rows, column)), sum, squares);
  });
}

template <class T>
struct GradOperands {
  Matrix<const T> input, output_grad;
  /// After a residual, this is that residual or a ReLU's output. Otherwise it has no data.
  Matrix<const T> other;
  bool other_is_output;
  Matrix<T> residual_grad;
  const void* coefficients;
  Activation activation;
  const int32_t* count;
  /// [share][column]
  gpu::Vector<gpu::Accumulator<T>, 2>* partials;
};

template <class ChannelVector>
__global__ void __launch_bounds__(kThreads)
    sum_gradients(const __grid_constant__ GradOperands<typename ChannelVector::Element> p,
                  int column_blocks) {
  using Sum = typename ChannelVector::Sum;
  const ChannelVector vector(column_blocks);
  const bool has_other = p.other.data != nullptr;
  typename ChannelVector::Values totals[2] = {};
  gpu::await_earlier_kernels();
  const int64_t rows = RowsInUse{p.count, p.input.rows}.get();
  p.activation.template visit<Sum>([&](auto function) {
    if (vector.column() >= p.input.columns) return;
    const auto channels = vector.channels(p.coefficients, p.input.columns);
    for_each_batch(rows, column_blocks, [&](int64_t first) {
      typename ChannelVector::Pending inputs[kThreadRows], gradients[kThreadRows],
          others[kThreadRows] = {};
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int64_t row = first + i * blockDim.y;
        if (row >= rows) continue;
        inputs[i] = vector.fetch(p.input, row);
        gradients[i] = vector.fetch(p.output_grad, row);
        if (has_other) others[i] = vector.fetch(p.other, row);
      }
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int64_t row = first + i * blockDim.y;
        if (row >= rows) continue;
        const auto input = ChannelVector::unpack(inputs[i]);
        auto gradient = ChannelVector::unpack(gradients[i]);
        const auto other = ChannelVector::unpack(others[i]);
#pragma unroll
        for (int c = 0; c < ChannelVector::kSize; ++c) {
          const Sum x = p.other_is_output ? other[c] : channels[c].normalize(input[c]) + other[c];
          gradient[c] = function.gradient(gradient[c], x);
          totals[0][c] += gradient[c];
          totals[1][c] += gradient[c] * (input[c] - channels[c].mean);
        }
        if (p.residual_grad.data != nullptr) vector.store(p.residual_grad, row, gradient);
      }
    });
  });
  add_threads(vector, totals, p.input.columns, [&](int column, Sum sum, Sum weighted) {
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

/// Leaves room for the widest vectors, which have the most shares.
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
  dispatch_vector({args.input}, [&]<class ChannelVector>() {
    const Cover cover(args.input.shape[1] / ChannelVector::kSize, kThreads);
    partials.shares = shares_of(context, cover, args.input.shape[0]);
    if (partials.shares == 0) return;
    gpu::launch(sum_moments<ChannelVector>, cover.shape(context, partials.shares),
                Matrix<const typename ChannelVector::Element>(args.input), partials, args.count,
                cover.column_blocks);
  });
  gpu::finish_column_sums(context, partials, args.sums);
}

void run_cuda(const Context& context, const BatchNormGradSumsArgs& args) {
  Arena arena(context.workspace);
  void* memory = take_partials(arena, context, args.input).moments;
  const Activation activation = Activation::of(args);
  OptionalView other = args.output ? args.output : args.residual;
  if (activation.kind() == Activation::Kind::kNone) other.reset();
  const std::initializer_list<OptionalView> views{args.input, args.output_grad, other,
                                                  args.residual_grad, args.coefficients};
  dispatch_vector(views, [&]<class ChannelVector>() {
    using T = typename ChannelVector::Element;
    using Sum = typename ChannelVector::Sum;
    const Cover cover(args.input.shape[1] / ChannelVector::kSize, kThreads);
    const int shares = shares_of(context, cover, args.input.shape[0]);
    const GradOperands<T> operands{matrix_of<const T>(args.input),
                                   matrix_of<const T>(args.output_grad),
                                   matrix_of<const T>(other),
                                   args.output.has_value(),
                                   matrix_of<T>(args.residual_grad),
                                   args.coefficients.data,
                                   activation,
                                   args.count,
                                   static_cast<gpu::Vector<Sum, 2>*>(memory)};
    if (shares > 0) {
      gpu::launch(sum_gradients<ChannelVector>, cover.shape(context, shares), operands,
                  cover.column_blocks);
    }
    gpu::launch(add_gradients<Sum>, gpu::AddShares::shape(context, args.input.shape[1]),
                operands.partials, shares, Matrix<Sum>(args.grad_sums),
                gpu::PerColumn(args.bias_grad), gpu::PerColumn(args.weight_grad));
  });
}

}  // namespace hotlayers::batch_norm
