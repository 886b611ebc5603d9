#include <hotlayers/sparse_dense.h>

#include <algorithm>

#include "layers/layer.h"
#include "layers/runtime.h"
#include "layers/sparse.h"

namespace hotlayers::plugins {
namespace {

using Role = Port::Role;

constexpr std::array<FieldSpec, 4> kFields{
    {{"batch_size"}, {"spatial_shape", FieldSpec::Kind::kIntegers}, {"channels_last"}, {"sorted"}}};

Dims second_moved_last(Dims dims) {
  std::rotate(&dims[1], &dims[2], &dims[0] + dims.size());
  return dims;
}

class SparseToDense : public Layer {
 public:
  explicit SparseToDense(const Fields& fields)
      : batch_size_(fields.positive("batch_size")),
        spatial_shape_(fields.dims("spatial_shape")),
        channels_last_(fields.flag("channels_last")),
        sorted_(fields.flag("sorted")) {
    require(spatial_shape_.size() <= 4 && std::ranges::min(spatial_shape_) > 0,
            "field spatial_shape is ", spatial_shape_, ", expected 1 to 4 positive extents");
  }

  std::vector<Port> inputs(int) const override {
    return {{"features", Role::kActivation, 2}, {"indices", Role::kIndex, 2}};
  }

  std::vector<DType> output_types(DType features) const override {
    return {features, DType::kInt32};
  }

  std::vector<Shape> output_shapes(std::span<const int>) const override {
    Shape shape{batch_size_};
    shape.insert(shape.end(), spatial_shape_.begin(), spatial_shape_.end());
    shape.emplace(channels_last_ ? shape.end() : shape.begin() + 1, InputAxis{0, 1});
    return {shape, {kStatusSize}};
  }

  size_t workspace(const Context& context, const Tensors& tensors) const override {
    return sparse_dense_workspace(context, dense(tensors).shape, tensors.inputs[1].shape[0]);
  }

  void enqueue(Context context, const Tensors& tensors) const override {
    const ConstTensorView& features = tensors.inputs[0];
    const ConstTensorView& indices = tensors.inputs[1];
    // Checked here too, so that a refused call leaves the output alone.
    require_shape("indices", indices, {features.shape[0], 1 + spatial_shape_.size()});
    const TensorView output = dense(tensors);
    enqueue_zeros(context, output.data, volume(output.shape) * size_of(output.dtype));
    scatter_to_dense(context, {.indices = indices, .sorted = sorted_}, features, output,
                     status_in(tensors.outputs[1]));
  }

 private:
  /// The output, seen with its channels last.
  TensorView dense(const Tensors& tensors) const {
    TensorView view = tensors.outputs[0];
    if (channels_last_) return view;
    view.shape = second_moved_last(view.shape);
    view.strides = second_moved_last(view.strides);
    return view;
  }

  int64_t batch_size_;
  Dims spatial_shape_;
  bool channels_last_, sorted_;
};

}  // namespace

const Schema kSparseToDense{"HotlayersSparseToDense", kFields, create<SparseToDense>};

}  // namespace hotlayers::plugins
