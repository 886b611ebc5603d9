#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/conv2d/staging.h"

namespace hotlayers::conv {
namespace {

using gpu::kColumnMultiple;

Dims folded_shape(const Dims& shape, const std::optional<Fold>& fold) {
  return fold ? Dims{shape[0], fold->y.output, fold->x.output, Fold::kChannels} : shape;
}

gpu::AlignedRows pixel_rows(Arena& arena, const ConstTensorView& images,
                            const std::optional<Conv2dPrologue>& prologue,
                            const std::optional<Fold>& fold) {
  const Dims shape = folded_shape(images.shape, fold);
  bool must_copy =
      fold || (prologue && !(is_aligned(prologue->scale.data) && is_aligned(prologue->shift.data)));
  int64_t stride = shape[3];
  int64_t pixels = 1;
  for (int axis = 2; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (pixels == 1) stride = images.strides[axis];
    must_copy |= images.strides[axis] != stride * pixels;
    pixels *= shape[axis];
  }
  return {
      arena,
      {images.data, images.dtype, images.device, {pixels, shape[3]}, {stride, images.strides[3]}},
      must_copy};
}

/// A thread moves one vector of a pixel's channels in the padded copy.
struct ImageCopy {
  void *given, *padded_copy;
  std::array<int64_t, 4> strides;
  int pixels;
  Fold fold;
  Divisor vectors, height, width, channels, patch_width;
  /// Set where that makes neighbouring threads read neighbouring elements.
  bool lanes_take_pixels;
  gpu::Prologue prologue;

  ImageCopy(const ConstTensorView& given, const TensorView& padded_copy,
            const std::optional<Fold>& patches, const gpu::Prologue& prologue)
      : given(const_cast<void*>(given.data)),
        padded_copy(padded_copy.data),
        strides{given.strides[0], given.strides[1], given.strides[2], given.strides[3]},
        pixels(padded_copy.shape[0] * padded_copy.shape[1] * padded_copy.shape[2]),
        fold(patches.value_or(Fold::none(given.shape[1], given.shape[2]))),
        vectors(padded_copy.shape[3] / kColumnMultiple),
        height(padded_copy.shape[1]),
        width(padded_copy.shape[2]),
        channels(given.shape[3]),
        patch_width(fold.x.kernel),
        lanes_take_pixels(!patches && given.strides[3] != 1),
        prologue(prologue) {}
};

constexpr int kCopyThreads = 256;
constexpr int kCopyPixels = 256;

/// Where a vector's elements lie in a patch is worked out once for several pixels.
template <class T, bool kLoads>
__global__ void __launch_bounds__(kCopyThreads)
    copy_images(const __grid_constant__ ImageCopy copy) {
  using Sum = gpu::Accumulator<T>;
  using Vector = gpu::Vector<T, kColumnMultiple>;
  constexpr int kVectors = kCopyThreads / gpu::kWarpSize;
  const int vector_index =
      blockIdx.y * kVectors +
      (copy.lanes_take_pixels ? threadIdx.x / gpu::kWarpSize : threadIdx.x % kVectors);
  const int first = copy.lanes_take_pixels ? gpu::lane_index() : threadIdx.x / kVectors;
  if (vector_index >= copy.vectors.value()) return;
  const Fold& fold = copy.fold;

  int ys[kColumnMultiple], xs[kColumnMultiple], channels[kColumnMultiple];
  int64_t offsets[kColumnMultiple];
#pragma unroll
  for (int i = 0; i < kColumnMultiple; ++i) {
    const auto [pixel, channel] = copy.channels.divide(vector_index * kColumnMultiple + i);
    const auto [y, x] = copy.patch_width.divide(pixel);
    ys[i] = y < fold.y.kernel ? y * fold.y.dilation - fold.y.padding : INT_MIN;
    xs[i] = x * fold.x.dilation - fold.x.padding;
    channels[i] = channel;
    offsets[i] = ys[i] * copy.strides[1] + xs[i] * copy.strides[2] + channel * copy.strides[3];
  }

  const int end = min((blockIdx.x + 1) * kCopyPixels, copy.pixels);
#pragma unroll 2
  for (int pixel = blockIdx.x * kCopyPixels + first; pixel < end; pixel += gpu::kWarpSize) {
    const auto [line, column] = copy.width.divide(pixel);
    const auto [image, row] = copy.height.divide(line);
    const int y = row * fold.y.stride, x = column * fold.x.stride;
    T* patch = static_cast<T*>(copy.given) + image * copy.strides[0] + y * copy.strides[1] +
               x * copy.strides[2];
    Vector* place = static_cast<Vector*>(copy.padded_copy) + int64_t{pixel} * copy.vectors.value() +
                    vector_index;
    const auto exists = [&](int i) {
      return static_cast<unsigned>(y + ys[i]) < fold.y.input &&
             static_cast<unsigned>(x + xs[i]) < fold.x.input;
    };
    Vector vector = kLoads ? Vector{} : *place;
#pragma unroll
    for (int i = 0; i < kColumnMultiple; ++i) {
      if (exists(i))
        (kLoads ? vector[i] : patch[offsets[i]]) = kLoads ? patch[offsets[i]] : vector[i];
    }
    if (kLoads && copy.prologue.scale != nullptr) {
#pragma unroll
      for (int i = 0; i < kColumnMultiple; ++i) {
        const Sum value = static_cast<Sum>(vector[i]) *
                              static_cast<const Sum*>(copy.prologue.scale)[channels[i]] +
                          static_cast<const Sum*>(copy.prologue.shift)[channels[i]];
        if (exists(i)) vector[i] = static_cast<T>(value < 0 ? 0 : value);
      }
    }
    if (kLoads) *place = vector;
  }
}

template <bool kLoads>
void launch_copy(const Context& context, DType dtype, const ImageCopy& copy) {
  if (copy.pixels == 0) return;
  const dim3 grid(ceil_div(copy.pixels, kCopyPixels),
                  ceil_div(copy.vectors.value() * gpu::kWarpSize, kCopyThreads));
  gpu::dispatch_float(dtype, [&]<class T>(T) {
    gpu::launch(copy_images<T, kLoads>, {grid, kCopyThreads, 0, context.stream}, copy);
  });
}

template <class T, class Given>
__global__ void copy_weight(const Given* given, const __grid_constant__ WeightLayout layout,
                            T* padded_copy, int elements, Divisor taps, Divisor columns) {
  gpu::await_earlier_kernels();
  const int64_t first = gpu::thread_index() * WeightLayout::kVectorWidth;
  if (first >= elements) return;
  const auto [row, column] = columns.divide(first);
  const auto [output, tap] = taps.divide(row);
  gpu::Vector<T, WeightLayout::kVectorWidth> vector{};
  layout.for_each_piece(output, tap, column, [&](int64_t at, int index, auto size) {
    const auto piece = gpu::Vector<Given, size>::load(given + at);
#pragma unroll
    for (int i = 0; i < size; ++i) {
      vector[index + i] = static_cast<T>(static_cast<gpu::Accumulator<Given>>(piece[i]));
    }
  });
  vector.store(padded_copy + first);
}

}  // namespace

AlignedImages::AlignedImages(Arena& arena, const ConstTensorView& given,
                             const std::optional<Conv2dPrologue>& prologue,
                             const std::optional<Fold>& fold)
    : AlignedRows(pixel_rows(arena, given, prologue, fold)), given_(given), fold_(fold) {
  if (prologue) {
    prologue_ = {prologue->scale.data, prologue->shift.data, static_cast<int>(given.shape[3])};
  }
}

TensorView AlignedImages::view() const {
  Dims shape = folded_shape(given_.shape, fold_);
  shape[3] = columns;
  return {data,
          given_.dtype,
          given_.device,
          shape,
          {shape[1] * shape[2] * stride, shape[2] * stride, stride, 1}};
}

TensorView AlignedImages::as_matrix() const {
  const Dims shape = folded_shape(given_.shape, fold_);
  return {data,
          given_.dtype,
          given_.device,
          {shape[0] * shape[1] * shape[2], 1, columns},
          {stride, stride, 1}};
}

void AlignedImages::load(const Context& context) const {
  if (is_padded_copy) launch_copy<true>(context, given_.dtype, {given_, view(), fold_, prologue_});
}

void AlignedImages::store(const Context& context) const {
  if (is_padded_copy) launch_copy<false>(context, given_.dtype, {given_, view(), {}, {}});
}

WeightLayout::WeightLayout(const ConstTensorView& weight, const Problem& problem)
    : strides_{weight.strides[0], weight.strides[1], weight.strides[2], weight.strides[3]},
      outputs_(problem.outputs),
      height_(problem.y.kernel),
      group_inputs_(weight.shape[3]),
      group_outputs_(problem.outputs / (problem.inputs / group_inputs_)),
      inputs_(problem.inputs),
      width_(folded(problem).x.kernel) {
  const Fold fold = Fold::of(problem).value_or(Fold::none(0, 0));
  patch_height_ = fold.y.kernel;
  patch_width_ = Divisor(fold.x.kernel);
  is_vectorized_ = is_aligned(weight.data) && strides_[3] == 1 && group_inputs_ % kVectorWidth == 0;
  for (int axis = 0; axis < 3; ++axis)
    is_vectorized_ &= weight.shape[axis] == 1 || strides_[axis] % kVectorWidth == 0;
}

AlignedWeight::AlignedWeight(Arena& arena, const ConstTensorView& given, const Problem& problem)
    : given_(given), layout_(given, problem) {
  const Problem seen = folded(problem);
  const Dims shape{round_up(seen.outputs, kColumnMultiple), seen.taps(),
                   round_up(seen.inputs, kColumnMultiple)};
  is_padded_copy_ = given.dtype != problem.dtype || !is_aligned(given.data) ||
                    !is_contiguous(given) ||
                    shape != Dims{given.shape[0], problem.taps(), given.shape[3]};
  view_ = {const_cast<void*>(given.data), problem.dtype, given.device, shape};
  if (is_padded_copy_) view_.data = arena.take(shape[0] * view_.strides[0] * size_of(view_.dtype));
}

void AlignedWeight::load(const Context& context) const {
  if (!is_padded_copy_) return;
  const int elements = view_.shape[0] * view_.strides[0];
  constexpr int kBlockThreads = 256;
  const gpu::LaunchShape shape{dim3(ceil_div(elements / WeightLayout::kVectorWidth, kBlockThreads)),
                               kBlockThreads, 0, context.stream};
  gpu::dispatch_float(view_.dtype, [&]<class T>(T) {
    gpu::dispatch_float(given_.dtype, [&]<class Given>(Given) {
      gpu::launch(copy_weight<T, Given>,
                  shape.with_dependent_launch(gpu::supports_dependent_launch(context)),
                  static_cast<const Given*>(given_.data), layout_, static_cast<T*>(view_.data),
                  elements, Divisor(view_.shape[1]), Divisor(view_.shape[2]));
    });
  });
}

}  // namespace hotlayers::conv
