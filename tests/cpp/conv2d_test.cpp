#include <hotlayers/conv2d.h>

#include <cmath>
#include <functional>
#include <set>

#include "harness.h"
#include "ops/conv2d/backends.h"

namespace hotlayers::testing {
namespace {

using conv::Problem;
using Pass = Problem::Pass;

struct Layer {
  Dims input;
  int64_t outputs;
  std::array<int64_t, 2> kernel;
  Conv2dOptions options;
  DType dtype = DType::kFloat16;
  /// With a prologue and the whole epilogue, and adding to the input's gradient.
  bool fused = false;

  Dims weight() const { return {outputs, kernel[0], kernel[1], input[3] / options.groups}; }
  Dims output() const { return conv2d_output_shape(input, weight(), options); }

  Problem problem(Pass pass) const {
    const auto axis = [&](int i) {
      const auto narrow = [](int64_t value) { return static_cast<int>(value); };
      return conv::Axis{narrow(input[1 + i]),          narrow(output()[1 + i]),
                        narrow(kernel.at(i)),          narrow(options.stride.at(i)),
                        narrow(options.padding.at(i)), narrow(options.dilation.at(i))};
    };
    return {pass,    static_cast<int>(input[0]), axis(0),
            axis(1), static_cast<int>(input[3]), static_cast<int>(outputs),
            dtype};
  }

  /// By the definition: calls `body(input pixel, tap, output pixel)` for all that meet.
  void for_each_pair(const std::function<void(int64_t, int64_t, int64_t)>& body) const {
    const Dims shape = output();
    for (int64_t to = 0; to < shape[0] * shape[1] * shape[2]; ++to) {
      for (int64_t tap = 0; tap < kernel[0] * kernel[1]; ++tap) {
        const int64_t y = to / shape[2] % shape[1] * options.stride[0] - options.padding[0] +
                          tap / kernel[1] * options.dilation[0];
        const int64_t x = to % shape[2] * options.stride[1] - options.padding[1] +
                          tap % kernel[1] * options.dilation[1];
        if (y < 0 || y >= input[1] || x < 0 || x >= input[2]) continue;
        body((to / shape[2] / shape[1] * input[1] + y) * input[2] + x, tap, to);
      }
    }
  }
};

Layer random_layer(std::mt19937& random) {
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  const int64_t groups = draw(0, 3) == 0 ? draw(2, 4) : 1;
  const auto channels = [&] { return groups * (draw(0, 1) == 0 ? draw(1, 20) : 8 * draw(1, 10)); };
  Layer layer{{draw(0, 3), 0, 0, channels()}, channels(),     {}, {.groups = groups},
              kFloatTypes.at(draw(0, 5) % 4), draw(0, 1) == 0};
  for (int i = 0; i < 2; ++i) {
    layer.kernel.at(i) = draw(1, 4);
    layer.options.stride.at(i) = draw(0, 9) == 0 ? 9 : draw(1, 3);
    layer.options.padding.at(i) = draw(0, 3);
    layer.options.dilation.at(i) = draw(1, 3);
    const int64_t reach = layer.options.dilation.at(i) * (layer.kernel.at(i) - 1) + 1;
    layer.input[1 + i] = std::max<int64_t>(1, reach - 2 * layer.options.padding.at(i)) + draw(0, 9);
  }
  return layer;
}

/// A layer's random tensors, and its results by definition.
class Case {
 public:
  Case(const Layer& layer, Device device, std::mt19937& random)
      : layer_(layer),
        device_(device),
        input_(random_tensor(device, layer.dtype, layer.input, random)),
        weight_(random_tensor(device, layer.dtype, layer.weight(), random)),
        output_grad_(random_tensor(device, layer.dtype, layer.output(), random)),
        input_scale_(
            random_tensor(device, accumulator_type(layer.dtype), {layer.input[3]}, random)),
        input_shift_(
            random_tensor(device, accumulator_type(layer.dtype), {layer.input[3]}, random)),
        scale_(random_tensor(device, DType::kFloat32, {layer.outputs}, random)),
        shift_(random_tensor(device, DType::kBFloat16, {layer.outputs}, random)),
        variance_(device, DType::kFloat16, {layer.outputs}, Values(layer.outputs, 3.75)) {
    if (layer.fused) prologue_ = {input_scale_.view(), input_shift_.view()};
    multiply();
  }

  /// Each gives `run` the arguments, with poisoned outputs.
  void expect_output(const std::function<void(const Conv2dArgs&)>& run) const {
    const Tensor output(device_, layer_.dtype, layer_.output());
    const Tensor sums(device_, DType::kFloat64, {2, layer_.outputs});
    Conv2dArgs args{input_.view(), weight_.view(), output.view(), layer_.options, prologue_};
    args.sums = sums.view();
    if (layer_.fused) {
      args.scale = scale_.view();
      args.shift = shift_.view();
      args.residual = output_grad_.view();
      args.relu = true;
    }
    if (has_norm())
      args.batch_norm = {scale_.view(), variance_.view(), shift_.view(), scale_.view(), 0.25};
    run(args);

    const Values actual = output.read();
    EXPECT_LT(relative_error(actual, output_), tolerance(layer_.dtype)) << "output";
    Values expected(2 * layer_.outputs);
    for (size_t i = 0; i < actual.size(); ++i) {
      expected[i % layer_.outputs] += actual[i];
      expected[layer_.outputs + i % layer_.outputs] += actual[i] * actual[i];
    }
    EXPECT_LT(relative_error(sums.read(), expected), tolerance(accumulator_type(layer_.dtype)))
        << "sums";
  }

  void expect_input_grad(const std::function<void(const Conv2dBackwardArgs&)>& run) const {
    const Tensor gradient(device_, layer_.dtype, layer_.input);
    if (layer_.fused) gradient.write(input_.read());
    Conv2dBackwardArgs args = backward_args();
    args.input_grad = gradient.view();
    run(args);
    EXPECT_LT(relative_error(gradient.read(), input_grad_), tolerance(layer_.dtype))
        << "input_grad";
  }

  void expect_weight_grad(const std::function<void(const Conv2dBackwardArgs&)>& run) const {
    const Tensor gradient(device_, accumulator_type(layer_.dtype), layer_.weight());
    Conv2dBackwardArgs args = backward_args();
    args.weight_grad = gradient.view();
    run(args);
    EXPECT_LT(relative_error(gradient.read(), weight_grad_), tolerance(layer_.dtype))
        << "weight_grad";
  }

 private:
  /// So some layers have it beside a scale and a shift, and some alone.
  bool has_norm() const { return layer_.input[0] % 2 == 1; }

  Conv2dBackwardArgs backward_args() const {
    return {input_.view(), weight_.view(), output_grad_.view(), layer_.options, prologue_, {},
            layer_.fused};
  }

  Values loaded_input() const {
    Values input = input_.read();
    if (!layer_.fused) return input;
    const Values scale = input_scale_.read();
    const Values shift = input_shift_.read();
    for (size_t i = 0; i < input.size(); ++i) {
      input[i] = std::max(input[i] * scale[i % scale.size()] + shift[i % shift.size()], 0.0);
    }
    return Tensor(Device::cpu(), layer_.dtype, layer_.input, input).read();
  }

  void multiply() {
    const Values input = loaded_input();
    const Values weight = weight_.read();
    const Values output_grad = output_grad_.read();
    output_.resize(output_grad.size());
    input_grad_ = layer_.fused ? input_.read() : Values(input.size());
    weight_grad_.resize(weight.size());
    const Dims shape = layer_.weight();
    layer_.for_each_pair([&](int64_t from, int64_t tap, int64_t to) {
      for (int64_t output = 0; output < shape[0]; ++output) {
        const int64_t x =
            from * layer_.input[3] + output * layer_.options.groups / shape[0] * shape[3];
        const int64_t w = (output * shape[1] * shape[2] + tap) * shape[3];
        const int64_t y = to * shape[0] + output;
        for (int64_t i = 0; i < shape[3]; ++i) {
          output_[y] += input[x + i] * weight[w + i];
          input_grad_[x + i] += output_grad[y] * weight[w + i];
          weight_grad_[w + i] += output_grad[y] * input[x + i];
        }
      }
    });
    const Values scale = scale_.read();
    const Values shift = shift_.read();
    for (size_t i = 0; i < output_.size(); ++i) {
      const double own_scale = scale[i % shape[0]];
      const double own_shift = shift[i % shape[0]];
      double& value = output_[i];
      if (layer_.fused) value = value * own_scale + own_shift;
      if (has_norm()) value = (value - own_scale) / 2 * own_shift + own_scale;
      if (layer_.fused) value = std::max(value + output_grad[i], 0.0);
    }
  }

  Layer layer_;
  Device device_;
  Tensor input_, weight_, output_grad_, input_scale_, input_shift_, scale_, shift_, variance_;
  std::optional<Conv2dPrologue> prologue_;
  Values output_, input_grad_, weight_grad_;
};

class Conv2d : public OnBackends {
 protected:
  void expect_right(const Layer& layer, bool portable) {
    SCOPED_TRACE(concat(layer.problem(Pass::kForward), ", groups ", layer.options.groups,
                        layer.fused ? ", fused" : "", portable ? ", portable" : ""));
    const auto with_workspace = [&](const auto& args, const auto& size) {
      Context result = context(size(Context{.device = device(), .portable = portable}, args));
      result.portable = portable;
      return result;
    };
    const auto backward = [&](const Conv2dBackwardArgs& args) {
      conv2d_backward(with_workspace(args, conv2d_backward_workspace), args);
    };
    const Case test(layer, device(), random_);
    test.expect_output(
        [&](const Conv2dArgs& args) { conv2d(with_workspace(args, conv2d_workspace), args); });
    test.expect_input_grad(backward);
    test.expect_weight_grad(backward);
  }

  template <class Task, class Plan>
  void run_plan([[maybe_unused]] const Task& task, [[maybe_unused]] const Plan& plan) {
    if constexpr (kHasCuda) run_cuda(context(cuda_workspace(task, plan)), task, plan);
  }

  void expect_every_plan_right(const Layer& layer, const DeviceFacts& card) {
    SCOPED_TRACE(concat(layer.problem(Pass::kForward), layer.fused ? ", fused" : ""));
    const Case test(layer, device(), random_);
    for (const auto& plan : candidate_conv_plans(layer.problem(Pass::kForward), card, false)) {
      SCOPED_TRACE(plan);
      test.expect_output([&](const Conv2dArgs& args) {
        run_plan(conv::ConvTask{layer.problem(Pass::kForward), args}, plan);
      });
    }
    for (const auto& plan : candidate_conv_plans(layer.problem(Pass::kInputGrad), card, false)) {
      SCOPED_TRACE(plan);
      test.expect_input_grad([&](const Conv2dBackwardArgs& args) {
        conv::ConvTask task{plan.problem, {args.output_grad, args.weight, args.input_grad.value()}};
        if (args.accumulate) task.args.residual = task.args.output;
        run_plan(task, plan);
      });
    }
    for (const auto& plan :
         candidate_weight_grad_plans(layer.problem(Pass::kWeightGrad), card, false)) {
      SCOPED_TRACE(plan);
      test.expect_weight_grad([&](const Conv2dBackwardArgs& args) {
        run_plan(conv::WeightGradTask{layer.problem(Pass::kWeightGrad), args.input,
                                      args.output_grad, args.prologue, args.weight_grad.value()},
                 plan);
      });
    }
  }
};

TEST_P(Conv2d, RandomLayersMatchTheDefinition) {
  for (int i = 0; i < (device().is_cuda() ? 200 : 80); ++i) {
    expect_right(random_layer(random_), i % 3 == 0);
  }
}

TEST_P(Conv2d, EveryPlanIsRight) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU has no plans";
  if constexpr (kHasCuda) {
    // With so few multiprocessors, each block goes round its ring many times.
    DeviceFacts card = device_facts(0);
    card.multiprocessors = 5;
    const Conv2dOptions padded{.padding = {1, 1}};
    const Conv2dOptions strided{.stride = {2, 2}, .padding = {1, 1}};
    for (const Layer& layer : {
             Layer{{5, 19, 17, 72}, 136, {3, 3}, padded},
             Layer{{5, 19, 17, 72}, 64, {3, 3}, padded, DType::kBFloat16, true},
             Layer{{40, 7, 7, 136}, 72, {3, 3}, {.padding = {0, 0}}, DType::kFloat16, true},
             Layer{{3, 20, 9, 64}, 64, {3, 3}, {.padding = {2, 4}, .dilation = {2, 4}}},
             Layer{{9, 30, 1, 24},
                   40,
                   {3, 3},
                   {.stride = {2, 1}, .padding = {1, 3}},
                   DType::kFloat16,
                   true},
             Layer{{1, 9, 9, 70}, 130, {3, 3}, padded},
             Layer{{7, 21, 30, 64}, 72, {3, 3}, strided, DType::kFloat16, true},
             Layer{{9, 14, 14, 200}, 264, {1, 1}, {}, DType::kBFloat16, true},
             Layer{{9, 27, 28, 64}, 128, {1, 1}, {.stride = {2, 2}}, DType::kFloat16, true},
             Layer{{3, 27, 28, 64}, 128, {1, 1}, {.stride = {2, 2}}, DType::kBFloat16},
             Layer{{2, 50, 40, 3}, 64, {7, 7}, {.stride = {2, 2}, .padding = {3, 3}}},
             Layer{{2, 30, 20, 8}, 24, {5, 5}, padded, DType::kBFloat16, true},
             Layer{{2, 12, 13, 40}, 72, {3, 3}, strided, DType::kFloat32, true},
             Layer{{2, 12, 13, 40}, 40, {3, 3}, padded, DType::kFloat64, true},
         }) {
      expect_every_plan_right(layer, card);
    }
  }
}

/// On sm_90 these layers take one kernel for it all.
TEST_P(Conv2d, BothGradientsWithANormEqualTheSeparateSteps) {
  const int64_t images = device().is_cuda() ? 37 : 1;
  int variant = 0;
  for (const auto& [inputs, outputs] : {std::pair{64, 256},
                                        {256, 64},
                                        {128, 128},
                                        {64, 64},
                                        {200, 40},
                                        {72, 104},
                                        {5, 131},
                                        {48, 8},
                                        {128, 512},
                                        {72, 264},
                                        {392, 120}}) {
    SCOPED_TRACE(concat(inputs, " to ", outputs));
    const DType dtype = ++variant % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
    const Dims narrow{images, 29, 31, inputs};
    const Dims wide{images, 29, 31, outputs};
    const auto filled = [&](const Dims& shape, DType type) {
      return random_tensor(device(), type, shape, random_);
    };
    const auto as_matrix = [&](const Tensor& tensor) {
      return TensorView(tensor.view().data, dtype, device(), {images * 29 * 31, wide[3]});
    };
    const Tensor input = filled(narrow, dtype);
    const Tensor weight = filled({outputs, 1, 1, inputs}, dtype);
    const Tensor output = filled(wide, dtype);
    const Tensor output_grad = filled(wide, dtype);
    const Tensor scale = filled({inputs}, DType::kFloat32);
    const Tensor coefficients = filled({4, outputs}, DType::kFloat32);
    const Tensor sums = filled({2, outputs}, DType::kFloat32);
    sums.write(Values(2L * outputs, 300.0 * static_cast<double>(images)));
    const Tensor norm_grad(device(), dtype, wide);
    const Conv2dBatchNorm norm{output.view(), coefficients.view(), variant % 4 != 0, sums.view(),
                               images * 29 * 31};
    batch_norm_backward(context(), {as_matrix(output), norm.coefficients, as_matrix(output_grad),
                                    norm.relu, norm.grad_sums, norm.rows, as_matrix(norm_grad)});

    const auto gradients = [&](bool portable, bool with_norm) {
      const Tensor input_grad(device(), dtype, narrow, input.read());
      const Tensor weight_grad(device(), DType::kFloat32, weight.view().shape);
      Conv2dBackwardArgs args{input.view(),
                              weight.view(),
                              (with_norm ? output_grad : norm_grad).view(),
                              {},
                              {},
                              input_grad.view(),
                              variant % 3 != 0,
                              weight_grad.view()};
      if (with_norm) args.batch_norm = norm;
      if (variant % 3 != 1) args.prologue = {scale.view(), scale.view()};
      Context chosen =
          context(conv2d_backward_workspace({.device = device(), .portable = portable}, args));
      chosen.portable = portable;
      conv2d_backward(chosen, args);
      return std::pair{input_grad.read(), weight_grad.read()};
    };
    const auto expected = gradients(true, false);
    for (const bool with_norm : {true, false}) {
      const auto actual = gradients(false, with_norm);
      EXPECT_LT(relative_error(actual.first, expected.first), tolerance(dtype));
      EXPECT_LT(relative_error(actual.second, expected.second), tolerance(DType::kFloat16));
    }
  }
}

TEST_P(Conv2d, RefusesBadArguments) {
  const Tensor input(device(), DType::kFloat32, {1, 4, 4, 8});
  const Tensor weight(device(), DType::kFloat32, {8, 3, 3, 8});
  const Tensor output(device(), DType::kFloat32, {1, 2, 2, 8});
  const auto message = [&](const std::function<void(Conv2dArgs&)>& spoil) {
    Conv2dArgs args{input.view(), weight.view(), output.view()};
    spoil(args);
    return refusal([&] { conv2d(context(), args); });
  };
  EXPECT_EQ(message([](auto& args) { args.options.padding = {1, 0}; }),
            "conv2d: output has shape [1, 2, 2, 8], expected [1, 4, 2, 8]");
  EXPECT_EQ(message([](auto& args) { args.options.stride = {1, 0}; }),
            "conv2d: the stride in width is 0, expected 1 to 268435456");
  EXPECT_EQ(message([](auto& args) { args.options.dilation = {2, 1}; }),
            "conv2d: the kernel spans a height of 5, expected at most the padded input's 4");
  EXPECT_EQ(message([](auto& args) { args.options.groups = 2; }),
            "conv2d: input has 8 channels, expected 2 groups of the weight's 8");
  EXPECT_EQ(message([](auto& args) { args.output.data = const_cast<void*>(args.input.data); }),
            "conv2d: output overlaps input, expected separate memory");
  EXPECT_NE(message([](auto& args) { args.input.shape[0] = 1 << 28; }).find("2^31 pixels"),
            std::string::npos);
}

HOTLAYERS_ON_BACKENDS(Conv2d);

/// Walks the table as the hardware would, and finds the very pairs of the definition.
TEST(TapTable, DescribesTheConvolution) {
  std::mt19937 random(3);
  int described = 0;
  for (int i = 0; i < 300; ++i) {
    const Layer layer = random_layer(random);
    const bool transposed = i % 2 == 1;
    const conv::Walk walk(layer.problem(transposed ? Pass::kInputGrad : Pass::kForward));
    const auto table = conv::TapTable::of(walk);
    if (!table) continue;
    ++described;
    std::set<std::array<int64_t, 3>> expected;
    std::set<std::array<int64_t, 3>> actual;
    layer.for_each_pair([&](int64_t from, int64_t tap, int64_t to) {
      expected.insert({transposed ? to : from, tap, transposed ? from : to});
    });
    bool meets_padding = false;
    for (int slot = 0; slot < walk.slots() * walk.phases(); ++slot) {
      const int phase = slot % walk.phases();
      const auto at = walk.position(slot / walk.phases());
      const int target = walk.target(at, walk.phase(phase));
      for (int tap = table->begin.at(phase); tap < table->begin.at(phase + 1); ++tap) {
        const int source = walk.source(at, table->offset(table->taps.at(tap)));
        meets_padding |= source < 0;
        if (source >= 0 && target >= 0) actual.insert({source, table->taps.at(tap).index, target});
      }
    }
    ASSERT_EQ(actual, expected) << layer.problem(Pass::kForward);
    ASSERT_EQ(table->meets_padding, meets_padding) << layer.problem(Pass::kForward);
  }
  EXPECT_GT(described, 150);
}

TEST(Walk, WithGapsEachTapSeesWhatTheLeftmostOneDoesFromALaterSlot) {
  std::mt19937 random(4);
  for (int i = 0; i < 400; ++i) {
    Layer layer = random_layer(random);
    layer.options.stride = {1, 1};
    const Problem problem = layer.problem(i % 2 == 1 ? Pass::kInputGrad : Pass::kForward);
    const conv::Walk walk(problem, true);
    const auto table = conv::TapTable::of(walk);
    if (!table) continue;
    int targets = 0;
    for (int slot = 0; slot < walk.slots(); ++slot) {
      ASSERT_EQ(walk.targets_before(slot), targets) << problem;
      const auto at = walk.position(slot);
      if (walk.target(at, {}) == conv::Walk::kNone) continue;
      ASSERT_EQ(walk.target(at, {}), targets++) << problem;
      for (const auto tap : std::span(table->taps).first(walk.taps())) {
        ASSERT_EQ(walk.source(walk.position(slot + tap.x), table->offset({tap.y, 0})),
                  walk.source(at, table->offset(tap)))
            << problem;
      }
    }
    ASSERT_EQ(targets, conv::Walk(problem).slots()) << problem;
  }
}

}  // namespace
}  // namespace hotlayers::testing
