#include <numeric>

#include "core/batch_norm_formulas.h"
#include "gpu/gather_gemm/layouts.cuh"
#include "gpu/gather_gemm/parameters.h"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"

namespace hotlayers::gpu {
namespace {

constexpr int kUnitBytes = 16;

struct Source {
  AnyFloats weight;
  int64_t tap_stride, group_stride, input_stride, output_stride;
  int group_inputs, group_outputs, outputs;
  PerColumn scale, shift;
  /// Of the norm, if there is one.
  PerColumn mean, variance, norm_weight, norm_bias;
  double epsilon;
};

/// blockIdx.x picks a step of the packed weights, and a thread writes 16 bytes of it.
template <class T, class Layout>
__global__ void pack_parameters(const __grid_constant__ Source source,
                                const __grid_constant__ PackedParameters packed) {
  using Sum = Accumulator<T>;
  constexpr int kHalfSize = kUnitBytes / 2 / sizeof(T);
  const GemmConfig& config = packed.config;
  const int step = blockIdx.x % packed.steps_per_tap;
  const int tap = blockIdx.x / packed.steps_per_tap % packed.taps;
  const int first_column = blockIdx.x / packed.steps_per_tap / packed.taps * config.tile_columns;
  const int unit = blockIdx.y * blockDim.x + threadIdx.x;

  uint2 halves[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const WeightPosition position =
        Layout::weight_position(unit, half, config.tile_columns, config.step_bytes);
    const int column = first_column + position.column;
    const int group = column / source.group_outputs;
    const int64_t first = tap * source.tap_stride + group * source.group_stride +
                          column % source.group_outputs * source.output_stride;
    const int first_input =
        (step * config.step_bytes + position.byte) / int{sizeof(T)} - group * source.group_inputs;
    Vector<T, kHalfSize> values;
#pragma unroll
    for (int i = 0; i < kHalfSize; ++i) {
      const int input = first_input + i;
      const bool exists = column < source.outputs && input >= 0 && input < source.group_inputs;
      const int64_t at = first + input * source.input_stride;
      values[i] = static_cast<T>(exists ? source.weight.load<Sum>(at) : Sum{0});
    }
    memcpy(&halves[half], &values, sizeof(values));
  }
  std::byte* to = packed.weights + int64_t{blockIdx.x} * config.step_weight_bytes();
  reinterpret_cast<uint4*>(to)[unit] = Layout::weight_unit(halves[0], halves[1]);

  if (tap != 0 || step != 0 || unit >= config.tile_columns) return;
  const int column = first_column + unit;
  Sum scale = 0, shift = 0;
  if (column < source.outputs) {
    scale = source.scale.load(column, Sum{1});
    shift = source.shift.load(column, Sum{0});
    if (source.mean.values.data != nullptr) {
      batch_norm::fold({source.mean.load(column, 0.0), source.variance.load(column, 1.0)},
                       source.norm_weight.load(column, 1.0), source.norm_bias.load(column, 0.0),
                       source.epsilon, scale, shift);
    }
  }
  Sum* scales = reinterpret_cast<Sum*>(packed.scale_and_shift);
  scales[column] = scale;
  scales[packed.padded_columns() + column] = shift;
  if (column == 0) *packed.claimed_tiles = 0;
}

}  // namespace

PackedParameters::PackedParameters(Arena& arena, const GemmParameters& parameters, DType dtype,
                                   const GemmConfig& config)
    : dtype(dtype),
      config(config),
      taps(parameters.weight.shape[0]),
      steps_per_tap(std::max<int64_t>(
          1, ceil_div(parameters.weight.shape[1] * parameters.weight.shape[2] * size_of(dtype),
                      config.step_bytes))),
      column_tiles(
          ceil_div(parameters.weight.shape[1] * parameters.weight.shape[3], config.tile_columns)),
      weights(arena.take(weight_bytes())),
      scale_and_shift(arena.take(2 * int64_t{padded_columns()} * size_of(accumulator_type(dtype)))),
      claimed_tiles(arena.take<int>(1)),
      is_scaled_or_shifted(parameters.scale || parameters.shift || parameters.batch_norm) {}

void PackedParameters::pack(const Context& context, const GemmParameters& parameters) const {
  const ConstTensorView& weight = parameters.weight;
  const FrozenBatchNorm norm = parameters.batch_norm.value_or(FrozenBatchNorm{});
  const Source source{{weight.data, weight.dtype},
                      weight.strides[0],
                      weight.strides[1],
                      weight.strides[2],
                      weight.strides[3],
                      static_cast<int>(weight.shape[2]),
                      static_cast<int>(weight.shape[3]),
                      static_cast<int>(weight.shape[1] * weight.shape[3]),
                      PerColumn(parameters.scale),
                      PerColumn(parameters.shift),
                      PerColumn(norm.running_mean),
                      PerColumn(norm.running_variance),
                      PerColumn(norm.weight),
                      PerColumn(norm.bias),
                      norm.epsilon};
  const int units = config.step_weight_bytes() / kUnitBytes;
  const int threads = std::gcd(units, 256);
  const dim3 grid(weight_bytes() / config.step_weight_bytes(), units / threads);
  dispatch_float(dtype, [&]<class T>(T) {
    launch(config.kernel == GemmConfig::Kernel::kHopper ? pack_parameters<T, WgmmaLayout>
                                                        : pack_parameters<T, MmaLayout>,
           {grid, dim3(threads), 0, context.stream}, source, *this);
  });
}

}  // namespace hotlayers::gpu
