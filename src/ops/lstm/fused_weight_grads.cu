#include "gpu/weight_grad/mma_product.cuh"
#include "gpu/weight_grad/shape.cuh"
#include "ops/lstm/fused_weight_grads.h"

namespace hotlayers::lstm_detail {
namespace {

/// The first portable config with that tile which also takes float32.
constexpr size_t config_of(int tile) {
  const auto& all = gpu::kWeightGradConfigs;
  return std::ranges::find_if(all,
                              [&](const gpu::WeightGradConfig& each) {
                                return each.tile == tile && each.max_element_bytes >= 4;
                              }) -
         all.begin();
}

/// One column of the window's [outputs, then inputs]. Its rows are evenly spaced, except for those
/// of a first step, which lie in the initial state.
template <class T>
class OperandColumn {
 public:
  __device__ OperandColumn(const FusedGradsPlan& plan, const FusedGradsTask& task, int direction,
                           int column)
      : first_(static_cast<const T*>(task.input) + (column - plan.outputs)),
        stride_(plan.inputs),
        width_(plan.outputs) {
    if (column >= plan.outputs) return;
    const PreviousOutputs& previous = task.previous;
    const Recurrence& layer = previous.layer;
    const bool is_reversed = layer.is_reversed(direction);
    stride_ = static_cast<int>(previous.outputs.batch_stride);
    first_ = &previous.outputs.at<T>(is_reversed ? 1 : -1, 0, direction, column) +
             previous.first * stride_;
    initial_ =
        static_cast<const T*>(previous.initial) + layer.in_states(0, direction, width_, column);
    first_initial_ =
        static_cast<int>((is_reversed ? layer.rows() - layer.batch : 0) - previous.first);
    initial_rows_ = layer.batch;
  }

  __device__ const T* operator[](int row) const {
    const auto sequence = static_cast<uint32_t>(row - first_initial_);
    return sequence < initial_rows_ ? initial_ + uint64_t{sequence} * width_
                                    : first_ + int64_t{row} * stride_;
  }

 private:
  const T *first_, *initial_ = nullptr;
  int stride_, first_initial_ = 0;
  uint32_t width_, initial_rows_ = 0;
};

/// A stage holds some rows of the gates' gradients, and then of the operand. Each thread copies the
/// same 16 bytes of its rows in both. For the biases, it also sums the gradients that it has
/// copied.
template <class Math, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    sum_tiles(const __grid_constant__ FusedGradsPlan plan,
              const __grid_constant__ FusedGradsTask task) {
  using T = typename Math::Element;
  using Product = gpu::MmaProduct<Math, Shape>;
  constexpr int kTile = Shape::kTile;
  constexpr int kWidth = 16 / sizeof(T);
  constexpr int kRowUnits = kTile / kWidth;
  constexpr int kRowsAtOnce = Shape::kThreads / kRowUnits;
  constexpr int kAhead = Shape::kStages - 1;
  extern __shared__ __align__(128) std::byte stages[];

  // Blocks that read the same rows are neighbours, so they run together and share L2.
  const int tile = blockIdx.x % plan.tiles();
  const int direction = tile / plan.column_tiles / plan.gate_tiles;
  const int unit = threadIdx.x % kRowUnits, own_row = threadIdx.x / kRowUnits;
  const int gate = tile / plan.column_tiles % plan.gate_tiles * kTile + unit * kWidth;
  const int column = tile % plan.column_tiles * kTile + unit * kWidth;
  const bool sums_biases = tile % plan.column_tiles == 0;
  const int first_row = blockIdx.x / plan.tiles() * plan.split_rows;
  const int rows = min(plan.split_rows, static_cast<int>(task.previous.rows) - first_row);
  const int steps = ceil_div(rows, Shape::kPairs);
  const auto stage_of = [&](unsigned step) {
    return stages + step % Shape::kStages * Shape::kStageBytes;
  };

  const T* grads = static_cast<const T*>(task.gate_grads) + (direction * plan.gates + gate);
  const OperandColumn<T> operand(plan, task, direction, column);
  // A thread past the last gate or column has no rows, and copies zeros.
  const int grads_end = gate < plan.gates ? first_row + rows : 0;
  const int operand_end = column < plan.outputs + plan.inputs ? first_row + rows : 0;
  const auto copy = [&](int step) {
#pragma unroll
    for (int i = 0; i < Shape::kPairs; i += kRowsAtOnce) {
      const int row = first_row + step * Shape::kPairs + i + own_row;
      const uint32_t to = gpu::shared_address(stage_of(step) + Product::place(i + own_row, unit));
      gpu::copy_or_zero_async(to, grads + int64_t{row} * (plan.directions * plan.gates),
                              row >= grads_end);
      gpu::copy_or_zero_async(to + Shape::kStageBytes / 2, operand[row], row >= operand_end);
    }
  };

  Product product;
  gpu::Vector<float, kWidth> biases{};
  for (int step = -kAhead; step < steps; ++step) {
    if (step >= 0) {
      gpu::wait_for_copies<kAhead - 1>();
      __syncthreads();  // This step has landed, and every warp is done with the stage to be filled.
    }
    if (step + kAhead < steps) copy(step + kAhead);
    __pipeline_commit();
    if (step < 0) continue;
    product.multiply(stage_of(step));
    if (!sums_biases) continue;
#pragma unroll
    for (int i = 0; i < Shape::kPairs; i += kRowsAtOnce) {
      const auto grads =
          gpu::Vector<T, kWidth>::load(stage_of(step) + Product::place(i + own_row, unit));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) biases[j] += static_cast<float>(grads[j]);
    }
  }

  float* sums = static_cast<float*>(task.partials) + int64_t{blockIdx.x} * plan.block_sums();
  product.store(sums, stages);
  if (!sums_biases) return;
  auto* own_biases = reinterpret_cast<float(*)[kTile]>(stages);
  __syncthreads();
  biases.store(&own_biases[own_row][unit * kWidth]);
  __syncthreads();
  if (threadIdx.x >= kTile) return;
  float total = 0;
#pragma unroll
  for (int row = 0; row < kRowsAtOnce; ++row) total += own_biases[row][threadIdx.x];
  sums[kTile * kTile + threadIdx.x] = total;
}

constexpr int kSplitWarps = 4;
constexpr int kLoads = 12;

/// A block has 32 columns of one gate, of which the one past the inputs is the bias. Its warps
/// share out the splits, and add up in a fixed order.
__global__ void add_splits(const __grid_constant__ FusedGradsPlan plan,
                           const __grid_constant__ FusedGradsTask task) {
  __shared__ float totals[kSplitWarps][gpu::kWarpSize];
  const Recurrence& layer = task.previous.layer;
  const int column = blockIdx.x * gpu::kWarpSize + threadIdx.x;
  const int direction = blockIdx.z, gate = blockIdx.y;
  const int columns = plan.outputs + plan.inputs;
  const bool is_bias = column == columns && layer.has_bias;
  const bool exists = column < columns || is_bias;
  const int tile = (direction * plan.gate_tiles + gate / plan.tile) * plan.column_tiles +
                   (is_bias ? 0 : column / plan.tile);
  const int within = is_bias ? plan.tile * plan.tile + gate % plan.tile
                             : gate % plan.tile * plan.tile + column % plan.tile;
  const float* sums = static_cast<const float*>(task.partials) + tile * plan.block_sums() + within;

  gpu::await_earlier_kernels();
  float total = 0;
  for (int first = threadIdx.y; exists && first < plan.splits; first += kSplitWarps * kLoads) {
    // A fixed number of loads, so that all are in flight at once.
    float loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int split = first + i * kSplitWarps;
      loaded[i] = split < plan.splits ? sums[split * plan.tiles() * plan.block_sums()] : 0;
    }
#pragma unroll
    for (const float each : loaded) total += each;
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
#pragma unroll
  for (int warp = 1; warp < kSplitWarps; ++warp) total += totals[warp][threadIdx.x];

  const int row = direction * plan.gates + gate;
  float& result =
      column >= plan.outputs && !is_bias
          ? static_cast<float*>(task.input_grads)[row * plan.inputs + column - plan.outputs]
          : static_cast<float*>(task.recurrent_grads)[row * PreviousOutputs::width(layer) +
                                                      min(column, plan.outputs)];
  result = task.accumulates ? result + total : total;
}

}  // namespace

void fused_weight_grads(const Context& context, const FusedGradsPlan& plan,
                        const FusedGradsTask& task) {
  gpu::dispatch_math(task.previous.layer.dtype, context.allow_tf32, [&]<class Math>(Math) {
    using T = typename Math::Element;
    const auto launch = [&]<int kTile>() {
      using Shape = gpu::WeightGradShape<T, config_of(kTile)>;
      gpu::launch(sum_tiles<Math, Shape>,
                  {dim3(plan.splits * plan.tiles()), Shape::kThreads,
                   Shape::kStages * Shape::kStageBytes, context.stream},
                  plan, task);
    };
    if constexpr (sizeof(T) <= 4) {
      plan.tile == 64 ? launch.template operator()<64>() : launch.template operator()<128>();
    }
  });
  const dim3 grid(ceil_div(plan.outputs + plan.inputs + 1, gpu::kWarpSize), plan.gates,
                  plan.directions);
  const gpu::LaunchShape shape{grid, dim3(gpu::kWarpSize, kSplitWarps), 0, context.stream};
  gpu::launch(add_splits, shape.with_dependent_launch(gpu::supports_dependent_launch(context)),
              plan, task);
}

}  // namespace hotlayers::lstm_detail
