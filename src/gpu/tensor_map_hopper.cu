#include <hotlayers/error.h>

#include "gpu/driver.cuh"
#include "gpu/tensor_map.cuh"

namespace hotlayers::gpu {
namespace {

/// The driver lists the axes from the innermost.
template <class Function, class... Args>
void encode(Function* function, CUtensorMap& map, const ConstTensorView& view, Args... args) {
  const int rank = view.shape.size();
  cuuint64_t extents[Dims::kMaxSize], pitches[Dims::kMaxSize];
  for (int axis = 0; axis < rank; ++axis) {
    extents[rank - 1 - axis] = view.shape[axis];
    pitches[rank - 1 - axis] = view.strides[axis] * size_of(view.dtype);
  }
  auto type = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (view.dtype == DType::kFloat16) type = CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  if (view.dtype == DType::kBFloat16) type = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  // The driver wants a context, and a new thread has none. One that the caller made current stays.
  if (current_context() == nullptr) check(cudaSetDevice(view.device.index));
  const CUresult status =
      function(&map, type, rank, const_cast<void*>(view.data), extents, pitches + 1, args...,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(concat("hotlayers: CUDA refused a tensor map, with error ", status));
  }
}

}  // namespace

MatrixMap::MatrixMap(const ConstTensorView& view, int panel_rows) {
  static auto* const function =
      find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t box[] = {cuuint32_t(kPanelRowBytes / size_of(view.dtype)), 1,
                            cuuint32_t(panel_rows)};
  const cuuint32_t steps[] = {1, 1, 1};
  encode(function, map_, view, box, steps);
}

WindowMap::WindowMap(const ConstTensorView& view, const Axis& y, const Axis& x, int panel_rows) {
  static auto* const function =
      find_in_driver<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const auto from_last_pixel = [](const Axis& axis, int64_t extent) {
    return static_cast<int>(axis.origin + (axis.positions - 1) * axis.step - (extent - 1));
  };
  const int first_corner[] = {x.origin, y.origin};
  const int last_corner[] = {from_last_pixel(x, view.shape[2]), from_last_pixel(y, view.shape[1])};
  const cuuint32_t steps[] = {1, cuuint32_t(x.step), cuuint32_t(y.step), 1};
  encode(function, map_, view, first_corner, last_corner, kPanelColumns, panel_rows, steps);
}

}  // namespace hotlayers::gpu
