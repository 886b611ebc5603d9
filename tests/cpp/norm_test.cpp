#include <hotlayers/norm.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "harness.h"
#include "ops/norm/backends.h"

namespace hotlayers::testing {
namespace {

using Results = std::map<std::string, Values>;

/// Random tensors for both passes, with every option. `mixed` makes some of them float32.
class NormCall {
 public:
  NormCall(Device device, Norm norm, DType dtype, int64_t rows, int64_t width, bool mixed,
           std::mt19937& random)
      : rows_(rows), width_(width) {
    const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
    const DType other = mixed ? wide : dtype;
    const auto input = [&](const char* name, DType type, const Dims& shape) {
      return tensors_.emplace(name, random_tensor(device, type, shape, random))
          .first->second.view();
    };
    const auto output = [&](const char* name, DType type, const Dims& shape) {
      return tensors_.try_emplace(name, device, type, shape).first->second.view();
    };
    const Dims all{rows, width};
    forward = {.kind = norm,
               .input = input("input", dtype, all),
               .output = output("output", dtype, all),
               .weight = input("weight", other, {width}),
               .bias = input("bias", dtype, {width}),
               .residual = input("residual", other, all),
               .sum = output("sum", other, all),
               .mean = output("mean", wide, {rows}),
               .inverse_deviation = output("inverse_deviation", wide, {rows})};
    backward = {.kind = norm,
                .input = view("sum"),
                .output_grad = input("output_grad", dtype, all),
                .weight = forward.weight,
                .mean = forward.mean,
                .inverse_deviation = view("inverse_deviation"),
                .sum_grad = input("sum_grad", other, all),
                .input_grad = output("input_grad", dtype, all),
                .residual_grad = output("residual_grad", other, all),
                .weight_grad = output("weight_grad", other, {width}),
                .bias_grad = output("bias_grad", dtype, {width})};
  }

  const TensorView& view(const std::string& name) const { return tensors_.at(name).view(); }
  Values read(const std::string& name) const { return tensors_.at(name).read(); }

  /// Each result must be as exact as its own type allows.
  void expect_right() const {
    Values sum = read("input");
    for (size_t i = 0; const double value : read("residual")) sum[i++] += value;
    EXPECT_LE(relative_error(read("sum"), sum), tolerance(view("sum").dtype));
    for (const auto& [name, values] : plain_norm()) {
      EXPECT_LE(relative_error(read(name), values), tolerance(view(name).dtype)) << name;
    }
  }

  NormalizeArgs forward;
  NormalizeBackwardArgs backward;

 private:
  Results plain_norm() const {
    const Values weight = read("weight");
    const Values bias = read("bias");
    const Values output_grad = read("output_grad");
    const auto mean_of = [&](const auto& term) {
      double total = 0;
      for (int64_t i = 0; i < width_; ++i) total += term(i);
      return total / static_cast<double>(width_);
    };
    const double centers = forward.kind == Norm::kLayer ? 1 : 0;
    const Values sum = read("sum");
    Results results{{"input_grad", read("sum_grad")},
                    {"weight_grad", Values(width_)},
                    {"bias_grad", Values(width_)}};
    for (int64_t at = 0; at < rows_ * width_; at += width_) {
      const double mean = centers * mean_of([&](int64_t i) { return sum[at + i]; });
      const double variance = mean_of([&](int64_t i) { return std::pow(sum[at + i] - mean, 2); });
      const double scale = 1 / std::sqrt(variance + forward.epsilon);
      const auto x = [&](int64_t i) { return (sum[at + i] - mean) * scale; };
      const auto gradient = [&](int64_t i) { return output_grad[at + i] * weight[i]; };
      const double level = centers * mean_of(gradient);
      const double along = mean_of([&](int64_t i) { return gradient(i) * x(i); });
      results["inverse_deviation"].push_back(scale);
      Values& output = results["output"];
      Values& input_grad = results["input_grad"];
      Values& weight_grad = results["weight_grad"];
      Values& bias_grad = results["bias_grad"];
      for (int64_t i = 0; i < width_; ++i) {
        output.push_back(x(i) * weight[i] + bias[i]);
        input_grad[at + i] += (gradient(i) - level - x(i) * along) * scale;
        weight_grad[i] += output_grad[at + i] * x(i);
        bias_grad[i] += output_grad[at + i];
      }
    }
    results["residual_grad"] = results["input_grad"];
    return results;
  }

  int64_t rows_, width_;
  std::map<std::string, Tensor> tensors_;
};

class Norms : public OnBackends {
 protected:
  void run(const NormCall& call, bool portable = false) {
    Context chosen{.device = device(), .portable = portable};
    chosen.workspace = context(normalize_workspace(chosen, call.forward)).workspace;
    normalize(chosen, call.forward);
    chosen.workspace = context(normalize_backward_workspace(chosen, call.backward)).workspace;
    normalize_backward(chosen, call.backward);
  }
};

TEST_P(Norms, MatchThePlainEquations) {
  int trial = 0;
  for (const int width :
       {5, 8, 20, 64, 257, 384, 1000, 4096, 4100, 8192, 8200, 20'004, 20'011, 601, 4097, 6001}) {
    for (const DType dtype : kFloatTypes) {
      const Norm norm = ++trial % 3 == 0 ? Norm::kRms : Norm::kLayer;
      SCOPED_TRACE(concat("trial ", trial, ": ", width, " ", dtype));
      const NormCall call(device(), norm, dtype, 3 + 4000 / width, width, trial % 5 < 2, random_);
      run(call, trial % 7 < 3);
      call.expect_right();
    }
  }
}

TEST_P(Norms, TakeManyRowsAndVeryWideOnesAtScale) {
  const std::map<int, int> rows_by_width{{40, 40'000}, {64, 20'001}, {132, 9001},   {768, 1501},
                                         {1000, 1101}, {200'000, 3}, {1'200'000, 2}};
  for (const auto& [width, rows] : rows_by_width) {
    for (const bool mixed : {false, true}) {
      SCOPED_TRACE(concat(width, mixed ? ", mixed" : ""));
      const NormCall call(device(), Norm::kLayer, DType::kBFloat16, rows, width, mixed, random_);
      run(call, /*portable=*/mixed && width < 1000);
      call.expect_right();
    }
  }
}

/// The usual ones, unless the problem has a kernel with stages for those `columns`.
[[maybe_unused]] int columns_or_usual(const norms::Problem& problem, int columns) {
  const bool is_aligned = problem.vector_width > 1;
  const bool has_kernel = columns == norms::kMoreColumns ? !problem.backward && !is_aligned
                                                         : problem.backward && is_aligned;
  return has_kernel ? columns : norms::kUsualColumns;
}

/// Two teams take the rows, so each goes round its ring of stages several times.
TEST_P(Norms, EveryKernelWithStagesIsRight) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has kernels";
  if constexpr (kHasCuda) {
    const auto run_with = [&](const auto& args, int columns, bool portable) {
      const auto task = norms::check_arguments(context(), args);
      const norms::Problem problem = norms::problem_of(task);
      const norms::Shape shape{columns_or_usual(problem, columns), 128, portable ? 2 : 3, 128};
      const auto config = norms::resident_config(problem, shape, device_facts(0), portable);
      ASSERT_TRUE(config);
      norms::Config few = config.value_or(norms::Config{});
      few.teams = std::min(few.teams, 2);
      norms::run_cuda(context(measure<norms::Scratch>(task, few)), task, few);
    };
    for (const int columns : {norms::kFewColumns, norms::kUsualColumns, norms::kMoreColumns}) {
      for (const int width : {200, 701, 4400, 4404, 4405}) {
        for (const bool portable : {false, true}) {
          SCOPED_TRACE(concat(width, " by ", columns, portable ? ", portable" : ""));
          const NormCall call(device(), Norm::kLayer, DType::kFloat16, width < 1000 ? 77 : 11,
                              width, width == 4404, random_);
          run_with(call.forward, columns, portable);
          run_with(call.backward, columns, portable);
          call.expect_right();
        }
      }
    }
  }
}

TEST_P(Norms, WorkInPlaceAndOnAnyStrides) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    NormCall call(device(), Norm::kLayer, dtype, 24, 24, false, random_);
    run(call);
    const Values expected = call.read("output");
    const auto transposed = [&](const char* name) {
      TensorView view = call.view(name);
      view.strides = {1, 24};
      return view;
    };
    call.forward.sum = call.view("residual");
    call.forward.output = transposed("output");
    normalize(context(normalize_workspace(context(), call.forward)), call.forward);
    EXPECT_EQ(call.read("residual"), call.read("sum"));
    Values actual = call.read("output");
    for (int i = 0; i < 24 * 24; ++i) {
      if (i / 24 < i % 24) std::swap(actual[i], actual[i % 24 * 24 + i / 24]);
    }
    EXPECT_LE(relative_error(actual, expected), tolerance(dtype));
  }
}

TEST_P(Norms, FindGradientsInPlace) {
  NormCall call(device(), Norm::kLayer, DType::kFloat32, 70, 500, false, random_);
  run(call);
  call.expect_right();
  const Values expected = call.read("weight_grad");
  call.backward.input_grad = call.view("output_grad");
  call.backward.residual_grad = call.view("sum");
  run(call);
  EXPECT_EQ(call.read("output_grad"), call.read("input_grad"));
  EXPECT_LE(relative_error(call.read("weight_grad"), expected), tolerance(DType::kFloat32));
}

TEST_P(Norms, RefuseBadArgumentsBeforeWriting) {
  NormCall call(device(), Norm::kLayer, DType::kFloat16, 3, 8, false, random_);
  const auto refused = [&](const auto& spoil) {
    NormalizeArgs args = call.forward;
    spoil(args);
    return refusal([&] { normalize(context(), args); });
  };
  EXPECT_EQ(refused([&](NormalizeArgs& args) { args.weight = call.view("mean"); }),
            "layer_norm: weight has shape [3], expected [8]");
  EXPECT_EQ(refused([](NormalizeArgs& args) { args.output.dtype = DType::kFloat64; }),
            "layer_norm: output is float64, expected float16 or bfloat16 or float32");
  EXPECT_EQ(refused([](NormalizeArgs& args) { args.input.dtype = DType::kBFloat16; }),
            "layer_norm: sum is float16, expected float32");
  EXPECT_EQ(refused([](NormalizeArgs& args) { args.residual.reset(); }),
            "layer_norm: there is a sum, expected a residual with it");
  EXPECT_EQ(refused([](NormalizeArgs& args) { args.epsilon = -1; }),
            "layer_norm: epsilon is -1, expected 0 or more");
  EXPECT_EQ(refused([](NormalizeArgs& args) { args.sum = args.output; }),
            "layer_norm: sum overlaps output, expected separate memory");
  EXPECT_EQ(refused([&](NormalizeArgs& args) {
              args.output = call.view("input");
              args.output.strides = {1, 3};
            }),
            "layer_norm: output overlaps input, expected separate memory");
  call.backward.mean.reset();
  EXPECT_EQ(refusal([&] { normalize_backward(context(), call.backward); }),
            "layer_norm_backward: there is no mean, expected the forward pass's");
  EXPECT_TRUE(std::ranges::all_of(call.read("output"), [](double x) { return std::isnan(x); }));
}

HOTLAYERS_ON_BACKENDS(Norms);

}  // namespace
}  // namespace hotlayers::testing
