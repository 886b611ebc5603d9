#include <hotlayers/sparse_pool.h>
#include <torch/csrc/stable/library.h>

#include "boxed.h"
#include "sites.h"
#include "views.h"

namespace hotlayers::bindings {
namespace {

Tensor sparse_pool_op(const Tensor& features, const Tensor& map, int64_t output_rows, int64_t taps,
                      bool is_max) {
  Tensor output = new_tensor(features, {output_rows, features.size(1)});
  sparse_pool(
      Call("sparse_pool: features", features).context(),
      {map_of(map, {features.size(0), output_rows, taps}),
       is_max ? Pooling::kMax : Pooling::kAverage, view_of("sparse_pool: features", features),
       view_of("sparse_pool: features", output), is_max});
  return output;
}

/// With `features` and `output` for a maximum, and without for an average.
Tensor sparse_pool_backward_op(const Tensor& output_grad, const std::optional<Tensor>& features,
                               const std::optional<Tensor>& output, const Tensor& map,
                               const Tensor& reversed, bool distinct, int64_t input_rows,
                               int64_t taps) {
  const SparseMapShape shape{input_rows, output_grad.size(0), taps};
  Tensor features_grad = new_tensor(output_grad, {input_rows, output_grad.size(1)});
  sparse_pool_backward(Call("sparse_pool: the gradient", output_grad).context(),
                       {map_of(map, shape), features ? Pooling::kMax : Pooling::kAverage,
                        view_of("sparse_pool: features", features).value_or(TensorView()),
                        view_of("sparse_pool: output", output).value_or(TensorView()),
                        view_of("sparse_pool: the gradient", output_grad),
                        map_of(reversed, reversed_map_shape(shape, distinct)),
                        view_of("sparse_pool: the gradient", features_grad)});
  return features_grad;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hotlayers, m) {
  m.def(
      "sparse_pool(Tensor features, Tensor map, int output_rows, int taps, bool is_max) -> Tensor");
  m.def(
      "sparse_pool_backward(Tensor output_grad, Tensor? features, Tensor? output, Tensor map,"
      " Tensor reversed, bool distinct, int input_rows, int taps) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hotlayers, CompositeExplicitAutograd, m) {
  m.impl("sparse_pool", boxed<&sparse_pool_op>);
  m.impl("sparse_pool_backward", boxed<&sparse_pool_backward_op>);
}

}  // namespace hotlayers::bindings
