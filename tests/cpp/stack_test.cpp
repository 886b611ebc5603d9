#include <hotlayers/stack.h>

#include <algorithm>
#include <cmath>

#include "core/common.h"
#include "harness.h"

namespace hotlayers::testing {
namespace {

class Stack : public OnBackends {
 protected:
  /// Stacks `count` tensors of [outer, inner] along the middle, and takes them apart again. Each
  /// starts `gap` elements after the end of the one before, which may misalign it.
  void check(DType dtype, int64_t count, int64_t outer, int64_t inner, int64_t gap) {
    SCOPED_TRACE(concat(count, " x ", Dims{outer, inner}, " ", dtype, ", gap ", gap));
    const int64_t pitch = outer * inner + gap;
    const Tensor source = random_tensor(device(), dtype, {count * pitch}, random_);
    const Tensor back(device(), dtype, {count * pitch}, Values(count * pitch));
    const auto parts_of = [&](const Tensor& tensor) {
      std::vector<TensorView> views;
      views.reserve(count);
      for (int64_t i = 0; i < count; ++i) {
        views.emplace_back(tensor.data<std::byte>() + i * pitch * size_of(dtype), dtype, device(),
                           Dims{outer, inner});
      }
      return views;
    };
    const std::vector<TensorView> parts = parts_of(source);
    const std::vector<ConstTensorView> inputs(parts.begin(), parts.end());
    const Tensor stacked(device(), dtype, stack_output_shape(inputs, -2));
    stack(context(), inputs, 1, stacked.view());
    unstack(context(), stacked.view(), -2, parts_of(back));

    const Values values = source.read();
    Values expected;
    Values restored(values.size());
    for (int64_t i = 0; i < outer * count * inner; ++i) {
      const int64_t at = i / inner % count * pitch + i / inner / count * inner + i % inner;
      expected.push_back(restored[at] = values[at]);
    }
    EXPECT_TRUE(stacked.read() == expected);
    EXPECT_TRUE(back.read() == restored);
  }
};

TEST_P(Stack, IsExactAndUnstackUndoesIt) {
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random_() % choices.size()];
  };
  for (int trial = 0; trial < 120; ++trial) {
    const int64_t count = pick({1, 2, 3, 8, 33, 70, 200});
    const int64_t inner = pick({1, 1, 2, 3, 8, 15, 63, 64, 300});
    const int64_t outer = std::min(pick({1, 5, 64, 333, 9000}), 40'000 / count / inner + 2);
    check(kFloatTypes.at(trial % 4), count, outer, inner, pick({0, 0, 1, 8}));
  }
}

TEST_P(Stack, TakesMoreTensorsThanOneLaunchDoes) {
  check(DType::kFloat16, 2500, 9, 1, 0);
  check(DType::kFloat32, 1025, 2, 40, 0);
}

TEST_P(Stack, RefusesBadArgumentsBeforeWriting) {
  const Tensor each(device(), DType::kFloat32, {2, 3}, Values(6));
  const Tensor output(device(), DType::kFloat32, {2, 2, 3});
  const auto refused = [&](const auto& spoil, int64_t axis = 0) {
    std::vector<ConstTensorView> inputs(2, each.view());
    spoil(inputs);
    return refusal([&] { stack(context(), inputs, axis, output.view()); });
  };
  EXPECT_EQ(refused([](auto& inputs) { inputs.clear(); }),
            "stack: inputs is empty, expected at least one tensor");
  EXPECT_EQ(refused([](auto& inputs) { inputs[1].shape[0] = 1; }),
            "stack: inputs[1] has shape [1, 3], expected [2, 3]");
  EXPECT_EQ(refused([](auto& inputs) { inputs[1].dtype = DType::kBool; }),
            "stack: inputs[1] is bool, expected float32");
  EXPECT_EQ(refused([](auto& inputs) { inputs[1].device = Device::cuda(3); }),
            concat("stack: inputs[1] is on cuda:3, expected ", device()));
  EXPECT_EQ(refused([&](auto& inputs) { inputs[1].data = output.view().data; }),
            "stack: output overlaps inputs[1], expected separate memory");
  EXPECT_EQ(refused([](auto&) {}, -4), "stack: axis is -4, expected -3 to 2");
  EXPECT_EQ(refused([](auto&) {}, 2), "stack: output has shape [2, 2, 3], expected [2, 3, 2]");
  EXPECT_EQ(refusal([&] { unstack(context(), output.view(), 2, std::vector(2, each.view())); }),
            "unstack: there are 2 outputs, expected 3");
  EXPECT_TRUE(std::ranges::all_of(output.read(), [](double x) { return std::isnan(x); }));
}

HOTLAYERS_ON_BACKENDS(Stack);

}  // namespace
}  // namespace hotlayers::testing
