#include "gpu/gather_gemm/layouts.cuh"
#include "gpu/gather_gemm/parameters.h"
#include "gpu/int8.cuh"
#include "gpu/jobs.cuh"
#include "gpu/mma.cuh"
#include "gpu/scale_and_shift.cuh"

namespace hotlayers::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kUnitBytes = 16;

/// A thread writes 16 bytes of a step. In a large weight it does so for a few taps, and finds their
/// source once.
struct PackJob {
  static constexpr int kThreadTaps = 4;

  PackedParameters packed;
  int thread_taps;
  AnyFloats weight;
  int64_t tap_stride, group_stride, input_stride, output_stride;
  int group_inputs, group_outputs, outputs;
  /// Half a unit comes from one aligned load.
  bool is_vectorized;
  ScaleAndShift columns;

  __host__ __device__ int step_units() const {
    return packed.config.step_weight_bytes() / kUnitBytes;
  }
  __host__ __device__ int step_blocks() const { return ceil_div(step_units(), kThreads); }
  __host__ __device__ int tap_blocks() const {
    return packed.column_tiles * packed.steps_per_tap * step_blocks();
  }
  int blocks() const { return tap_blocks() * ceil_div(packed.taps, thread_taps); }
};

/// A unit holds twice as many weights as in 16 bits, so a thread takes half as many taps.
struct Int8PackJob : PackJob {
  static constexpr int kThreadTaps = 2;

  PerColumn input_amax, weight_amax, residual_amax, output_amax;
};

template <class T>
constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;

template <class T>
using JobOf = std::conditional_t<kIsInt8<T>, Int8PackJob, PackJob>;

/// Where a thread writes.
struct Place {
  int column_tile, first_tap, step, unit;
};

template <class T, class From>
__device__ void pack_weights(const JobOf<T>& job, const Place& place) {
  constexpr int kThreadTaps = JobOf<T>::kThreadTaps;
  constexpr int kHalfSize = kUnitBytes / 2 / sizeof(T);
  const PackedParameters& packed = job.packed;
  const GemmConfig& config = packed.config;
  const bool is_wgmma = config.kernel == GemmConfig::Kernel::kHopper;
  const int taps = min(job.thread_taps, packed.taps - place.first_tap);

  const int head_units = config.tile_columns * config.step_bytes / kUnitBytes;
  const bool is_tail = place.unit >= head_units;
  Vector<From, kHalfSize> halves[kThreadTaps][2] = {};
  [[maybe_unused]] float inverse_scales[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const WeightPosition position =
        is_wgmma
            ? WgmmaLayout::weight_position(place.unit - (is_tail ? head_units : 0), half)
            : MmaLayout::weight_position(place.unit, half, config.tile_columns, config.step_bytes);
    const int column = place.column_tile * config.tile_columns + position.column;
    const int group = column / job.group_outputs;
    const int input = (place.step * config.step_bytes + position.byte) / int{sizeof(T)} -
                      group * job.group_inputs;
    const From* from = static_cast<const From*>(job.weight.data) +
                       place.first_tap * job.tap_stride + group * job.group_stride +
                       input * job.input_stride +
                       (column - group * job.group_outputs) * job.output_stride;
    const unsigned inputs = column < job.outputs ? job.group_inputs : 0;
    if constexpr (kIsInt8<T>) {
      if (inputs > 0)
        inverse_scales[half] = int8::inverse_scale_of(job.weight_amax.load(column, 0.F));
    }
#pragma unroll
    for (int tap = 0; tap < kThreadTaps; ++tap, from += job.tap_stride) {
      if (tap >= taps) break;
      if (job.is_vectorized) {
        if (input < inputs) halves[tap][half] = Vector<From, kHalfSize>::load(from);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kHalfSize; ++i) {
        if (input + i < inputs) halves[tap][half][i] = from[i * job.input_stride];
      }
    }
  }

  const int64_t tap_units = packed.steps_per_tap * job.step_units();
  uint4* to = reinterpret_cast<uint4*>(packed.weights) + place.step * job.step_units() +
              place.unit + (int64_t{place.column_tile} * packed.taps + place.first_tap) * tap_units;
#pragma unroll
  for (int tap = 0; tap < kThreadTaps; ++tap) {
    if (tap >= taps) break;
    const auto rounded = [&](int half) {
      if constexpr (kIsInt8<T>) {
        return cuda::std::bit_cast<uint2>(quantize(halves[tap][half], inverse_scales[half]));
      } else {
        return cuda::std::bit_cast<uint2>(convert<T>(halves[tap][half]));
      }
    };
    const uint2 first = rounded(0), second = rounded(1);
    uint4 unit =
        is_wgmma ? WgmmaLayout::weight_unit(first, second) : MmaLayout::weight_unit(first, second);
    if (std::is_same_v<T, float> && is_wgmma) {
      if (is_tail) unit = map_words(unit, Float32Math::tail);
      if (!config.has_tails) unit = map_words(unit, Tf32Math::round);
    }
    to[tap * tap_units] = unit;
  }
}

template <class T>
__device__ void pack_scale_and_shift(const JobOf<T>& job, int column) {
  using Sum = Accumulator<T>;
  auto [scale, shift] =
      column < job.outputs ? job.columns.template load<Sum>(column) : ScaleAndShift::Column<Sum>{};
  if constexpr (kIsInt8<T>) {
    if (column < job.outputs) {
      scale *= int8::product_scale(job.input_amax.load(0, 0.F), job.weight_amax.load(column, 0.F));
    }
    if (column == 0) {
      *job.packed.int8_scales = {int8::scale_of(job.residual_amax.load(0, 0.F)),
                                 int8::inverse_scale_of(job.output_amax.load(0, 0.F))};
    }
  }
  Sum* scales = reinterpret_cast<Sum*>(job.packed.scale_and_shift);
  scales[column] = scale;
  scales[job.packed.padded_columns() + column] = shift;
}

template <class T, int kCapacity>
__global__ void __launch_bounds__(kThreads)
    pack_layers(const __grid_constant__ Jobs<JobOf<T>, kCapacity> jobs) {
  await_earlier_kernels();
  const auto [job, block] = jobs.mine();
  const int within_tap = block % job.tap_blocks();
  const int step = within_tap / job.step_blocks();
  const Place place{step / job.packed.steps_per_tap, block / job.tap_blocks() * job.thread_taps,
                    step % job.packed.steps_per_tap,
                    static_cast<int>(within_tap % job.step_blocks() * kThreads + threadIdx.x)};
  if (place.unit >= job.step_units()) return;
  switch (job.weight.dtype) {
    case DType::kFloat16:
      pack_weights<T, __half>(job, place);
      break;
    case DType::kBFloat16:
      pack_weights<T, __nv_bfloat16>(job, place);
      break;
    case DType::kFloat32:
      pack_weights<T, float>(job, place);
      break;
    default:
      pack_weights<T, double>(job, place);
  }

  const int tile_columns = job.packed.config.tile_columns;
  if (place.first_tap != 0 || place.step != 0 || place.unit >= tile_columns) return;
  const int column = place.column_tile * tile_columns + place.unit;
  if (job.packed.is_scaled_or_shifted) pack_scale_and_shift<T>(job, column);
  if (column == 0) *job.packed.claimed_tiles = 0;
}

PackJob job_of(const PackTask& task, int most_taps) {
  const ConstTensorView& weight = task.parameters.weight;
  const int64_t half_size = kUnitBytes / 2 / size_of(task.packed.dtype);
  const int64_t offsets = reinterpret_cast<intptr_t>(weight.data) / size_of(weight.dtype) |
                          weight.shape[2] | weight.strides[0] | weight.strides[1] |
                          weight.strides[3];
  return {task.packed,
          task.packed.weight_bytes() > 1 << 20 ? most_taps : 1,
          {weight.data, weight.dtype},
          weight.strides[0],
          weight.strides[1],
          weight.strides[2],
          weight.strides[3],
          static_cast<int>(weight.shape[2]),
          static_cast<int>(weight.shape[3]),
          static_cast<int>(weight.shape[1] * weight.shape[3]),
          weight.strides[2] == 1 && offsets % half_size == 0,
          ScaleAndShift::of(task.parameters)};
}

/// A launch copies all of its argument, however little of it is in use. With a dependent launch,
/// this one would wait beside the whole of the layer before, and count as long in every profile.
template <class T>
void launch_packing(const Context& context, const std::vector<JobOf<T>>& jobs) {
  if (jobs.size() == 1) return launch_jobs(pack_layers<T, 1>, context, kThreads, jobs, false);
  launch_jobs(pack_layers<T, 24>, context, kThreads, jobs, false);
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
      int8_scales(arena.take<Int8Epilogue::Scales>(parameters.amax ? 1 : 0)),
      claimed_tiles(arena.take<int>(1)),
      is_scaled_or_shifted(parameters.scale || parameters.shift || parameters.batch_norm ||
                           parameters.amax) {}

void pack_parameters(const Context& context, std::span<const PackTask> tasks) {
  std::vector<PackJob> jobs;
  std::vector<Int8PackJob> int8_jobs;
  for (const PackTask& task : tasks) {
    if (const auto& amax = task.parameters.amax) {
      int8_jobs.push_back({job_of(task, Int8PackJob::kThreadTaps), PerColumn(amax->input),
                           PerColumn(amax->weight), PerColumn(amax->residual),
                           PerColumn(amax->output)});
    } else {
      jobs.push_back(job_of(task, PackJob::kThreadTaps));
    }
  }
  launch_packing<int8_t>(context, int8_jobs);
  if (jobs.empty()) return;
  dispatch_float(jobs.front().packed.dtype, [&]<class T>(T) { launch_packing<T>(context, jobs); });
}

}  // namespace hotlayers::gpu
