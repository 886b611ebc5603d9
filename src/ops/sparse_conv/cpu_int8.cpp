// The forward pass in 8 bits on the CPU. Its sums are the very integers that a GPU's are.

#include <optional>
#include <span>
#include <vector>

#include "core/int8.h"
#include "ops/sparse_conv/backends.h"
#include "ops/sparse_conv/cpu_tiles.h"

namespace hotlayers::sparse {
namespace {

using Tiles = TiledProduct<int32_t>;

float load_amax(const std::optional<ConstTensorView>& amax, int64_t index = 0) {
  return static_cast<float>(cpu::load_column(amax, index, 0));
}

/// A view in 8 bits of `memory`.
TensorView int8_view(std::vector<int8_t>& memory, const Dims& shape) {
  const Dims strides = contiguous_strides(shape);
  memory.resize(shape[0] * strides[0]);
  return {memory.data(), DType::kInt8, Device::cpu(), shape, strides};
}

ConstTensorView quantize_weight(const ConstTensorView& weight, const ConstTensorView& amax,
                                std::vector<int8_t>& memory) {
  const TensorView result = int8_view(memory, weight.shape);
  const int64_t groups = weight.shape[1];
  const int64_t inputs = weight.shape[2];
  const int64_t outputs = weight.shape[3];
  const cpu::Row<float> inverse_scales =
      cpu::load_columns<float>(amax, groups * outputs, 0).unaryExpr(&int8::inverse_scale_of);
  cpu::dispatch_float(weight.dtype, [&]<class Weight>(Weight) {
#pragma omp parallel for
    for (int64_t i = 0; i < weight.shape[0] * groups; ++i) {
      const int64_t group = i % groups;
      const Tiles::Slice slice{static_cast<int>(i / groups), {group, 0, outputs}, 0, inputs};
      const Matrix<const Weight> from = slice.of<Weight>(weight);
      for (int64_t input = 0; input < inputs; ++input) {
        for (int64_t output = 0; output < outputs; ++output) {
          memory[(i * inputs + input) * outputs + output] = int8::quantize(
              static_cast<float>(from(input, output)), inverse_scales[group * outputs + output]);
        }
      }
    }
  });
  return result;
}

/// T is the type of the result in floats, and of a residual that is not in 8 bits.
template <class T>
class Epilogue {
 public:
  Epilogue(const ConvTask& task, const Int8Task& int8)
      : columns_(task, task.output.shape[1]),
        relu_(task.relu),
        residual_scale_(int8::scale_of(load_amax(int8.residual_amax))) {
    for (int64_t i = 0; i < columns_.scale.size(); ++i) {
      columns_.scale[i] *=
          int8::product_scale(load_amax(int8.amax.input_amax), load_amax(int8.amax.weight_amax, i));
    }
    if (task.residual && int8.residual_amax) int8_residual_.emplace(*task.residual);
    if (task.residual && !int8.residual_amax) residual_.emplace(*task.residual);
    if (int8.writes_floats) output_.emplace(task.output);
    if (int8.output) {
      int8_output_.emplace(int8.output->rows);
      inverse_output_scale_ = int8::inverse_scale_of(load_amax(int8.output->amax));
    }
  }

  void operator()(int row, int64_t first, std::span<const int32_t> sums) const {
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      const int64_t column = first + i;
      float value = static_cast<float>(sums[i]) * columns_.scale[column] + columns_.shift[column];
      if (residual_) value += static_cast<float>((*residual_)(row, column));
      if (int8_residual_) {
        value += static_cast<float>((*int8_residual_)(row, column)) * residual_scale_;
      }
      if (relu_ && value < 0) value = 0;
      if (output_) (*output_)(row, column) = static_cast<T>(value);
      if (int8_output_) (*int8_output_)(row, column) = int8::quantize(value, inverse_output_scale_);
    }
  }

 private:
  cpu::ScaleAndShift<float> columns_;
  bool relu_;
  float residual_scale_, inverse_output_scale_ = 0;
  std::optional<Matrix<const T>> residual_;
  std::optional<Matrix<const int8_t>> int8_residual_;
  std::optional<Matrix<T>> output_;
  std::optional<Matrix<int8_t>> int8_output_;
};

}  // namespace

void quantize_cpu(const QuantizeTask& task) {
  const float inverse_scale = int8::inverse_scale_of(load_amax(task.output.amax));
  Matrix<int8_t> output(task.output.rows);
  output.rows = RowsInUse{task.count, output.rows}.get();
  cpu::dispatch_float(task.input.dtype, [&]<class T>(T) {
    const Matrix<const T> input(task.input);
    cpu::fill(output, [&](int64_t row, int64_t column) {
      return int8::quantize(static_cast<float>(input(row, column)), inverse_scale);
    });
  });
}

void int8_conv_cpu(const ConvTask& task, const Int8Task& int8) {
  std::vector<int8_t> feature_memory;
  ConstTensorView features = task.features;
  if (features.dtype != DType::kInt8) {
    const TensorView rounded = int8_view(feature_memory, features.shape);
    quantize_cpu({features, {rounded, int8.amax.input_amax}});
    features = rounded;
  }
  std::vector<int8_t> weight_memory;
  const ConstTensorView weight = quantize_weight(task.weight, int8.amax.weight_amax, weight_memory);
  const auto pack = [&](Tiles::Product& product, const Tiles::Slice& slice) {
    product.pack<int32_t>(slice.of<int8_t>(weight));
  };
  cpu::DenseMatrix<int32_t> widened;
  const Tiles tiles(task.map, widen(Matrix<const int8_t>(features), widened), weight.shape);
  cpu::dispatch_float(task.output.dtype,
                      [&]<class T>(T) { tiles.run(pack, Epilogue<T>(task, int8)); });
}

}  // namespace hotlayers::sparse
