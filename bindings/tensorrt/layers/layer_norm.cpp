#include <hotlayers/norm.h>

#include <algorithm>

#include "layers/layer.h"
#include "layers/require.h"
#include "layers/views.h"

namespace hotlayers::plugins {
namespace {

using Kind = FieldSpec::Kind;
using Role = Port::Role;

constexpr std::array<FieldSpec, 6> kFields{{
    {"normalized_shape", Kind::kIntegers},
    {"epsilon", Kind::kFloat},
    {"rms"},
    {"has_weight"},
    {"has_bias"},
    {"has_residual"},
}};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(const Fields& fields)
      : normalized_(fields.dims("normalized_shape")),
        epsilon_(fields.real("epsilon")),
        norm_(fields.flag("rms") ? Norm::kRms : Norm::kLayer),
        has_weight_(fields.flag("has_weight")),
        has_bias_(fields.flag("has_bias")),
        has_residual_(fields.flag("has_residual")) {
    require(std::ranges::min(normalized_) >= 0, "field normalized_shape is ", normalized_,
            ", expected no negative extent");
    require(epsilon_ >= 0, "field epsilon is ", epsilon_, ", expected at least 0");
  }

  std::vector<Port> inputs(int) const override {
    std::vector<Port> ports{{"input", Role::kActivation}};
    if (has_weight_) ports.push_back({"weight", Role::kParameter, normalized_.size()});
    if (has_bias_) ports.push_back({"bias", Role::kParameter, normalized_.size()});
    if (has_residual_) ports.push_back({"residual", Role::kActivation});
    return ports;
  }

  std::vector<DType> output_types(DType input) const override { return {output_count(), input}; }

  std::vector<Shape> output_shapes(std::span<const int> ranks) const override {
    require(ranks[0] >= normalized_.size(), "input has ", ranks[0],
            " axes, expected at least those of normalized_shape ", normalized_);
    return {output_count(), shape_of_input(0, ranks[0])};
  }

  size_t workspace(const Context& context, const Tensors& tensors) const override {
    return normalize_workspace(context, arguments(tensors));
  }

  void enqueue(Context context, const Tensors& tensors) const override {
    normalize(context, arguments(tensors));
  }

 private:
  /// With a residual, the sum is the second.
  size_t output_count() const { return has_residual_ ? 2 : 1; }

  NormalizeArgs arguments(const Tensors& tensors) const {
    const Dims& shape = tensors.inputs[0].shape;
    const int64_t* split = shape.end() - normalized_.size();
    require(std::equal(split, shape.end(), normalized_.begin()), "input has shape ", shape,
            ", expected it to end in normalized_shape ", normalized_);
    const int64_t width = volume(normalized_);
    const Dims matrix{volume({shape.begin(), split}), width};

    auto input = tensors.inputs.begin();
    const auto next = [&](const char* name, const Dims& expected, const Dims& flat) {
      require_shape(name, *input, expected);
      return reshaped(*input++, flat);
    };
    NormalizeArgs args{.kind = norm_,
                       .input = next("input", shape, matrix),
                       .output = reshaped(tensors.outputs[0], matrix),
                       .epsilon = epsilon_};
    if (has_weight_) args.weight = next("weight", normalized_, {width});
    if (has_bias_) args.bias = next("bias", normalized_, {width});
    if (has_residual_) {
      args.residual = next("residual", shape, matrix);
      args.sum = reshaped(tensors.outputs[1], matrix);
    }
    return args;
  }

  Dims normalized_;
  float epsilon_;
  Norm norm_;
  bool has_weight_, has_bias_, has_residual_;
};

}  // namespace

const Schema kLayerNorm{"HotlayersLayerNorm", kFields, create<LayerNorm>};

}  // namespace hotlayers::plugins
