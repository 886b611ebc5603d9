#include <hotlayers/sparse_conv.h>
#include <hotlayers/sparse_pool.h>

#include "ops/sparse_conv/backends.h"
#include "sparse_harness.h"

namespace hotlayers::testing {
namespace {

/// A layer's random tensors, and its gradients by definition.
struct Gradients {
  Tensor features, weight, output_grad;
  Values features_grad, weight_grad, bias_grad;

  Gradients(const SparseMap& map, const PlainMap& plain, int64_t rows, int64_t inputs,
            int64_t outputs, DType dtype, std::mt19937& random)
      : features(random_tensor(map.storage.device, dtype, {map.shape.input_rows, inputs}, random)),
        weight(random_tensor(map.storage.device, dtype, {map.shape.taps, inputs, outputs}, random)),
        output_grad(
            random_tensor(map.storage.device, dtype, {map.shape.output_rows, outputs}, random)),
        features_grad(rows * inputs),
        weight_grad(map.shape.taps * inputs * outputs),
        bias_grad(outputs) {
    const Values x = features.read();
    const Values w = weight.read();
    const Values dy = output_grad.read();
    for (int64_t tap = 0; tap < map.shape.taps; ++tap) {
      for (const auto& [from, to] : plain.pairs[tap]) {
        for (int64_t input = 0; input < inputs; ++input) {
          const int64_t first = (tap * inputs + input) * outputs;
          for (int64_t output = 0; output < outputs; ++output) {
            features_grad[from * inputs + input] += w[first + output] * dy[to * outputs + output];
            weight_grad[first + output] += x[from * inputs + input] * dy[to * outputs + output];
          }
        }
      }
    }
    for (size_t i = 0; i < plain.outputs.size() * outputs; ++i) bias_grad[i % outputs] += dy[i];
  }
};

class SparseBackwardTest : public SparseTest {
 protected:
  /// It allows for duplicates, which random cells have.
  SparseMap reverse(const SparseGeometry& geometry, const SparseMap& map) {
    const SparseMapShape shape = reversed_map_shape(map.shape, false);
    const Tensor& storage =
        maps_.emplace_back(device(), DType::kInt32, Dims{sparse_map_size(shape)});
    const SparseMap reversed{shape, storage.view()};
    reverse_sparse_map(context(reverse_sparse_map_workspace(context(), geometry, map.shape)),
                       geometry, map, reversed);
    return reversed;
  }

  void expect_right(const SparseGeometry& geometry, int rows, int spare_rows, int inputs,
                    int outputs, DType dtype) {
    SCOPED_TRACE(concat(inputs, " to ", outputs, ", ", dtype, ", kernel ", geometry.kernel_size));
    const std::vector<Cell> cells = random_cells(geometry, rows);
    const BuiltMap built = build(geometry, cells, spare_rows);
    const Gradients expected(built.map, PlainMap(geometry, cells), rows, inputs, outputs, dtype,
                             random_);
    const Tensor features_grad(device(), dtype, expected.features.view().shape);
    const Tensor weight_grad(device(), dtype, expected.weight.view().shape);
    const Tensor bias_grad(device(), dtype, {outputs});
    const SparseConvBackwardArgs args{.map = built.map,
                                      .features = expected.features.view(),
                                      .weight = expected.weight.view(),
                                      .output_grad = expected.output_grad.view(),
                                      .reversed = reverse(geometry, built.map),
                                      .features_grad = features_grad.view(),
                                      .weight_grad = weight_grad.view(),
                                      .bias_grad = bias_grad.view()};
    sparse_conv_backward(context(sparse_conv_backward_workspace(context(), args)), args);

    Values rows_in_use = features_grad.read();
    rows_in_use.resize(expected.features_grad.size());
    EXPECT_LT(relative_error(rows_in_use, expected.features_grad), tolerance(dtype));
    EXPECT_LT(relative_error(weight_grad.read(), expected.weight_grad), tolerance(dtype));
    EXPECT_LT(relative_error(bias_grad.read(), expected.bias_grad), tolerance(dtype));
    if (device().is_cuda()) expect_every_plan_right(args, expected.weight_grad);
  }

 private:
  void expect_every_plan_right(const SparseConvBackwardArgs& args, const Values& expected) {
    if constexpr (kHasCuda) {
      sparse::WeightGradTask task{args.map, args.features, args.output_grad};
      for (const auto& plan :
           candidate_plans(sparse::ConvProblem::of(context(), task), device_facts(0))) {
        const Tensor result(device(), args.weight.dtype, args.weight.shape);
        task.weight_grad = sparse::by_group(result.view(), 1);
        weight_grad_cuda(context(weight_grad_cuda_workspace(task, plan)), task, plan);
        EXPECT_LT(relative_error(result.read(), expected), tolerance(args.weight.dtype))
            << plan.config;
      }
    }
  }

  std::vector<Tensor> maps_;
};

TEST_P(SparseBackwardTest, TakesEveryType) {
  for (const DType dtype : kFloatTypes) {
    expect_right(submanifold({20, 30}, {3, 3}), 700, 100, 16, 24, dtype);
  }
}

TEST_P(SparseBackwardTest, TakesAnyChannelsAndKernels) {
  expect_right(regular({30, 31}, {2, 2}, {2, 2}, {0, 0}, {1, 1}), 600, 0, 136, 150,
               DType::kFloat16);
  expect_right(submanifold({12, 12}, {7, 5}), 100, 0, 3, 7, DType::kFloat16);
}

TEST_P(SparseBackwardTest, TakesNoRows) {
  for (const int spare_rows : {0, 10}) {
    expect_right(submanifold({8, 8}, {3, 3}), 0, spare_rows, 8, 8, DType::kFloat16);
  }
}

TEST_P(SparseBackwardTest, RefillsItsQueuesAtScale) {
  expect_right(submanifold({64, 64, 64}, {1, 1, 3}), 150'000, 0, 8, 8, DType::kFloat16);
  // So many taps that most get a single block, which must then list all the groups.
  expect_right(submanifold({40, 64, 64}, {5, 7, 9}), 20'000, 0, 8, 8, DType::kFloat16);
}

TEST_P(SparseBackwardTest, Pools) {
  const SparseGeometry geometry = regular({4}, {3}, {1}, {0}, {1});
  const BuiltMap built = build(geometry, {{0, 3}, {0, 1}, {0, 0}});
  const Tensor features(device(), DType::kFloat32, {3, 1}, {-2, -4, 6});
  for (const auto& [pooling, pooled, gradient] :
       {std::tuple(Pooling::kMax, Values{6, -2}, Values{20, 0, 10}),
        std::tuple(Pooling::kAverage, Values{1, -3}, Values{10, 15, 5})}) {
    const Tensor output(device(), DType::kFloat32, {built.map.shape.output_rows, 1});
    const Tensor output_grad(device(), DType::kFloat32, output.view().shape, {10, 20, 0, 0});
    const Tensor features_grad(device(), DType::kFloat32, {3, 1});
    sparse_pool(context(), {built.map, pooling, features.view(), output.view()});
    sparse_pool_backward(context(),
                         {built.map, pooling, features.view(), output.view(), output_grad.view(),
                          reverse(geometry, built.map), features_grad.view()});
    Values rows_in_use = output.read();
    rows_in_use.resize(2);
    EXPECT_EQ(rows_in_use, pooled);
    EXPECT_EQ(features_grad.read(), gradient);
  }
}

HOTLAYERS_ON_BACKENDS(SparseBackwardTest);

}  // namespace
}  // namespace hotlayers::testing
