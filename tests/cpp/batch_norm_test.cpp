#include <hotlayers/batch_norm.h>

#include <cmath>

#include "core/common.h"
#include "harness.h"

namespace hotlayers::testing {
namespace {

constexpr double kEpsilon = 1e-5;

struct Inputs {
  Values input, residual, output_grad, weight, bias;
};

struct Results {
  Values output, input_grad, residual_grad, weight_grad, bias_grad, mean, unbiased_variance;
};

/// relu(norm(input) + residual) and its gradients. `mask` is the output under test, since a value
/// next to zero may fall on either side.
Results by_definition(const Inputs& given, const Values& mask) {
  const size_t channels = given.weight.size();
  const size_t size = given.input.size();
  const auto rows = static_cast<double>(size) / static_cast<double>(channels);
  Results results{Values(size),     Values(size),     Values(size),    Values(channels),
                  Values(channels), Values(channels), Values(channels)};
  for (size_t c = 0; c < channels; ++c) {
    double& mean = results.mean[c];
    double squares = 0;
    for (size_t i = c; i < size; i += channels) mean += given.input[i] / rows;
    for (size_t i = c; i < size; i += channels) squares += std::pow(given.input[i] - mean, 2);
    results.unbiased_variance[c] = squares / (rows - 1);
    const double deviation = std::sqrt(squares / rows + kEpsilon);
    for (size_t i = c; i < size; i += channels) {
      const double standard = (given.input[i] - mean) / deviation;
      results.output[i] =
          std::max(standard * given.weight[c] + given.bias[c] + given.residual[i], 0.0);
      results.residual_grad[i] = mask[i] > 0 ? given.output_grad[i] : 0;
      results.bias_grad[c] += results.residual_grad[i];
      results.weight_grad[c] += results.residual_grad[i] * standard;
    }
    for (size_t i = c; i < size; i += channels) {
      const double common =
          results.bias_grad[c] + (given.input[i] - mean) / deviation * results.weight_grad[c];
      results.input_grad[i] =
          given.weight[c] / deviation * (results.residual_grad[i] - common / rows);
    }
  }
  return results;
}

class BatchNorm : public OnBackends {
 protected:
  Tensor sums_of(const Tensor& input) {
    Tensor sums(device(), DType::kFloat64, {2, input.view().shape[1]});
    const BatchNormSumsArgs args{input.view(), sums.view()};
    batch_norm_sums(context(batch_norm_sums_workspace(context(), args)), args);
    return sums;
  }

  void expect_right(const Dims& shape, DType dtype, bool has_residual) {
    SCOPED_TRACE(concat(shape, ' ', dtype, has_residual ? " with a residual" : ""));
    const DType work = accumulator_type(dtype);
    const auto matrix = [&] { return random_tensor(device(), dtype, shape, random_); };
    const auto vector = [&] { return random_tensor(device(), work, {shape[1]}, random_); };
    const auto [input, residual, output_grad] = std::array{matrix(), matrix(), matrix()};
    const auto [output, input_grad, residual_grad] = std::array{matrix(), matrix(), matrix()};
    const auto [weight, bias, mean, variance] = std::array{vector(), vector(), vector(), vector()};
    const auto [weight_grad, bias_grad] = std::array{vector(), vector()};
    const Tensor coefficients(device(), work, {4, shape[1]});
    const Tensor grad_sums(device(), work, {2, shape[1]});
    if (!has_residual) residual.write(Values(shape[0] * shape[1]));

    const Tensor sums = sums_of(input);
    batch_norm_coefficients(context(), {sums.view(), shape[0], coefficients.view(), weight.view(),
                                        bias.view(), mean.view(), variance.view(), kEpsilon, 1.0});
    BatchNormApplyArgs apply{input.view(), coefficients.view(), output.view(), {}, true};
    BatchNormGradSumsArgs first{
        input.view(), coefficients.view(), output_grad.view(), true, {}, grad_sums.view(),
        {},           weight_grad.view(),  bias_grad.view()};
    BatchNormBackwardArgs second{input.view(),     coefficients.view(), output_grad.view(),
                                 !has_residual,    grad_sums.view(),    shape[0],
                                 input_grad.view()};
    if (has_residual) {
      apply.residual = residual.view();
      first.output = output.view();
      first.residual_grad = residual_grad.view();
      second.output_grad = residual_grad.view();
    }
    batch_norm_apply(context(), apply);
    batch_norm_grad_sums(context(batch_norm_grad_sums_workspace(context(), first)), first);
    batch_norm_backward(context(), second);

    const Results expected = by_definition(
        {input.read(), residual.read(), output_grad.read(), weight.read(), bias.read()},
        output.read());
    EXPECT_LT(relative_error(output.read(), expected.output), tolerance(dtype));
    EXPECT_LT(relative_error(input_grad.read(), expected.input_grad), tolerance(dtype));
    EXPECT_LT(relative_error(weight_grad.read(), expected.weight_grad), tolerance(dtype));
    EXPECT_LT(relative_error(bias_grad.read(), expected.bias_grad), tolerance(dtype));
    EXPECT_LT(relative_error(mean.read(), expected.mean), tolerance(dtype));
    EXPECT_LT(relative_error(variance.read(), expected.unbiased_variance), tolerance(work));
    EXPECT_TRUE(!has_residual || residual_grad.read() == expected.residual_grad);
  }
};

TEST_P(BatchNorm, MatchesTheDefinition) {
  for (const DType dtype : kFloatTypes) {
    for (const Dims& shape :
         {Dims{5, 1}, Dims{300, 7}, Dims{1000, 96}, Dims{70, 1031}, Dims{65, 2056}}) {
      expect_right(shape, dtype, shape[0] % 2 == 0);
    }
  }
  expect_right({40'000, 24}, DType::kFloat16, false);
  expect_right({9000, 264}, DType::kBFloat16, true);
}

TEST_P(BatchNorm, TheVarianceSurvivesALargeMean) {
  constexpr int kRows = 5000;
  Values values = random_values(random_, kRows);
  for (double& value : values) value = 40'000 + 0.1 * value;
  const Values sums = sums_of({device(), DType::kFloat32, {kRows, 1}, values}).read();
  EXPECT_NEAR(sums[1] / kRows - std::pow(sums[0] / kRows, 2), 0.01, 0.001);
}

TEST_P(BatchNorm, NoRowsLeaveTheRunningAveragesAlone) {
  const Tensor sums = sums_of({device(), DType::kFloat16, {0, 1}});
  const Tensor mean(device(), DType::kFloat32, {1}, {3});
  const Tensor variance(device(), DType::kFloat32, {1}, {4});
  const Tensor coefficients(device(), DType::kFloat32, {4, 1});
  batch_norm_coefficients(
      context(), {sums.view(), 0, coefficients.view(), {}, {}, mean.view(), variance.view()});
  EXPECT_EQ(sums.read(), Values({0, 0}));
  EXPECT_EQ(mean.read(), Values{3});
  EXPECT_EQ(variance.read(), Values{4});
}

TEST_P(BatchNorm, RefusesBadArguments) {
  const Tensor matrix(device(), DType::kFloat16, {6, 8});
  const Tensor coefficients(device(), DType::kFloat32, {4, 8});
  const Tensor sums(device(), DType::kFloat64, {2, 8});
  EXPECT_EQ(
      refusal([&] { batch_norm_apply(context(), {matrix.view(), sums.view(), matrix.view()}); }),
      "batch_norm_apply: coefficients has shape [2, 8], expected [4, 8]");
  EXPECT_EQ(refusal([&] { batch_norm_coefficients(context(), {{}, 0, coefficients.view()}); }),
            "batch_norm_coefficients: there are no sums, expected running averages");
  EXPECT_EQ(refusal([&] {
              batch_norm_coefficients(context(),
                                      {.sums = sums.view(), .coefficients = coefficients.view()});
            }),
            "batch_norm_coefficients: rows is -1, expected at least 0");
}

HOTLAYERS_ON_BACKENDS(BatchNorm);

}  // namespace
}  // namespace hotlayers::testing
