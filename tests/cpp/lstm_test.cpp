#include <hotlayers/lstm.h>

#include <cmath>
#include <numeric>

#include "lstm_fixture.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/row_products.h"

namespace hotlayers::testing {
namespace {

using enum LstmConfig::Direction;
using lstm_detail::Config;
using lstm_detail::Pass;

using Lstm = LstmFixture;

TEST_P(Lstm, MatchesThePlainEquations) {
  for (int trial = 0; trial < 48; ++trial) {
    const LstmCase each = random_case(trial < 24 ? CellKind::kLstm : CellKind::kGru);
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    SCOPED_TRACE(concat("trial ", trial));
    const LstmResults actual = run(each, dtype);
    expect_close(actual, plain_lstm(each), 4 * tolerance(dtype));
    expect_close(actual, exact(each), 4 * tolerance(dtype));
  }
}

TEST_P(Lstm, GradientsMatchFiniteDifferences) {
  const auto dot = [](const Values& a, const Values& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  for (int trial = 0; trial < 16; ++trial) {
    const LstmCase each = random_case(trial < 8 ? CellKind::kLstm : CellKind::kGru);
    const LstmResults results = run(each, DType::kFloat64);
    for (const std::string name : {"input", "initial_hidden", "initial_cell", "weights"}) {
      if (each.cell == CellKind::kGru && name == "initial_cell") continue;
      const Values direction = random_values(random_, std::ssize(each.values.at(name)));
      const auto loss = [&](double distance) {
        LstmCase moved = each;
        for (size_t i = 0; double& value : moved.values.at(name))
          value += distance * direction[i++];
        double sum = 0;
        for (const auto& [result, values] : plain_lstm(moved)) {
          sum += dot(values, each.values.at(result + "_grad"));
        }
        return sum;
      };
      EXPECT_NEAR(dot(results.at(name + "_grad"), direction), (loss(1e-6) - loss(-1e-6)) / 2e-6,
                  1e-5)
          << name << " in trial " << trial;
    }
  }
}

TEST_P(Lstm, APackedBatchGivesWhatThePaddedOneDoes) {
  for (int trial = 0; trial < 32; ++trial) {
    const LstmCase each = random_case(trial < 16 ? CellKind::kLstm : CellKind::kGru).packed();
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, dtype), exact(each), 4 * tolerance(dtype));
  }
}

TEST_P(Lstm, AFoldedProjectionGivesWhatTheUnfoldedOneDoes) {
  const Config folded{.folds = true};
  for (int trial = 0; trial < 48; ++trial) {
    LstmCase each = random_case(CellKind::kLstm);
    while (each.config.projection_size == 0) each = random_case(CellKind::kLstm);
    if (trial >= 24) each = each.packed();
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    // Each pass chooses for itself, so either reserve must serve either backward pass.
    const int passes = trial % 3;
    const LstmChoices choices{passes == 1 ? Config{} : folded, passes == 2 ? Config{} : folded};
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, dtype, choices), exact(each), 4 * tolerance(dtype));
  }
}

TEST_P(Lstm, SkippingThePaddingChangesNoResult) {
  for (int trial = 0; trial < 48; ++trial) {
    LstmCase each = random_case(trial < 32 ? CellKind::kLstm : CellKind::kGru);
    std::ranges::shuffle(each.lengths, random_);
    for (double& length : each.lengths) {
      // Some batches have no whole sequence, some are empty, and some have no padding.
      length =
          std::array{length, std::floor(length / 2), length, 0.0, 1.0 * each.steps}.at(trial % 5);
    }
    const LstmResults expected = exact(each);
    each.skips_padding = true;
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, dtype), expected, 4 * tolerance(dtype));
  }
}

TEST_P(Lstm, GatheringTheRealRowsChangesNoResult) {
  for (int trial = 0; trial < 64; ++trial) {
    LstmCase each = random_case(trial < 48 ? CellKind::kLstm : CellKind::kGru);
    // This many rows take several tiles.
    if (trial % 7 == 0) each = LstmCase(each.config, 5, 150, random_, each.cell);
    std::ranges::shuffle(each.lengths, random_);
    if (trial % 11 < 2) each.lengths.assign(each.batch, trial % 11 * each.steps);
    each.dropout = trial % 5 == 0 ? 0.25 : 0;
    const LstmResults expected = exact(each);
    each.spoil_padding();
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    // Each pass chooses for itself, so either reserve must serve either backward pass.
    const bool folds = each.config.projection_size > 0 && trial / 4 % 2 == 0;
    const LstmChoices choices{Config{.folds = folds, .gathers = trial % 3 != 1},
                              Config{.folds = folds, .gathers = trial % 3 != 2}};
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, dtype, choices), expected, 4 * tolerance(dtype));
  }
}

TEST_P(Lstm, GatheredProductsTouchNoPadding) {
  LstmCase each({8, 8}, 3, 3, random_);
  each.lengths = {1, 3, 0};
  const LstmCall call(each, device(), DType::kFloat32);
  const auto problem =
      lstm_detail::Problem::of(Check("test", context()), call.forward.inputs, each.cell);
  const Context roomy = context(1 << 24);
  Arena arena(roomy.workspace);
  const lstm_detail::RowProducts products(arena, roomy, problem, Pass::kForward, true);
  products.list_real_rows(roomy, pack_lengths(roomy, problem, call.forward.inputs.lengths,
                                              take_lengths(arena, problem), true));
  products.multiply(roomy, {call.view("input").data, 9, 8}, {call.view("weights").data, 8, 8},
                    {call.view("output").data, 9, 8});
  const Values output = call.read("output");
  for (size_t row = 0; row < 9; ++row) {
    EXPECT_EQ(std::isnan(output[row * 8]), row != 0 && row % 3 != 1) << row;
  }
}

TEST_P(Lstm, AWorkspaceSizedWithoutLengthsServesThemAtScale) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU gathers";
  const LstmCall call({{2048, 512}, 24, 150, random_}, device(), DType::kFloat16);
  const LstmResults expected = call.run([&](size_t bytes) { return context(bytes); });
  LstmArgs forward = call.forward;
  LstmBackwardArgs backward = call.backward;
  forward.inputs.lengths = backward.inputs.lengths = std::nullopt;
  const std::array sizes{lstm_workspace(context(), forward),
                         lstm_backward_workspace(context(), backward)};
  ASSERT_LT(sizes[0], lstm_workspace(context(), call.forward));
  ASSERT_LT(sizes[1], lstm_backward_workspace(context(), call.backward));
  expect_close(call.run([&, pass = 0](size_t) mutable { return context(sizes.at(pass++)); }),
               expected, 4 * tolerance(DType::kFloat16));
}

TEST_P(Lstm, SkippedPaddingTakesNoMemory) {
  LstmCase each({8, 32, 2}, 400, 64, random_);
  each.lengths.assign(each.batch, 1);
  each.lengths[9] = each.steps;
  each.skips_padding = true;
  LstmCall call(each, device(), DType::kFloat32);
  const Tensor reserve(device(), DType::kFloat32, {463, lstm_reserve_width(each.config)});
  call.backward.reserve = *(call.forward.reserve = reserve.view());
  expect_close(call.run([&](size_t bytes) { return context(bytes); }), exact(each),
               4 * tolerance(DType::kFloat32));

  // What it may have beyond a packed batch is a copy of the input and of the output.
  const LstmCall packed(each.packed(), device(), DType::kFloat32);
  constexpr size_t kCopies = 463 * (8 + 32) * sizeof(float) + 4096;
  EXPECT_LE(lstm_workspace(context(), call.forward),
            lstm_workspace(context(), packed.forward) + kCopies);
  EXPECT_LE(lstm_backward_workspace(context(), call.backward),
            lstm_backward_workspace(context(), packed.backward) + kCopies);
}

TEST_P(Lstm, SkipsEvenALittlePaddingIfTheReserveHasNoRoomForIt) {
  LstmCase each({8, 8, 2}, 4, 3, random_);
  each.lengths = {4, 3, 4};
  each.skips_padding = true;
  LstmCall call(each, device(), DType::kFloat32);
  const Tensor rows(device(), DType::kFloat32, {12, lstm_reserve_width(each.config)});
  call.forward.reserve = rows.view();
  call.forward.reserve->shape[0] = 11;
  call.backward.reserve = *call.forward.reserve;
  expect_close(call.run([&](size_t bytes) { return context(bytes); }), exact(each),
               4 * tolerance(DType::kFloat32));
  EXPECT_TRUE(std::isnan(rows.read().back()));
}

TEST_P(Lstm, RefusesToSkipPaddingByBadLengths) {
  LstmCase each({5, 12}, 4, 3, random_);
  each.lengths = {1, 4, 2};
  each.skips_padding = true;
  const LstmCall call(each, device(), DType::kFloat32);
  const auto refused = [&](const int32_t* lengths, Device where = Device::cpu(), int64_t rows = 7) {
    LstmArgs args = call.forward;
    args.inputs.lengths = ConstTensorView(lengths, DType::kInt32, where, {3});
    args.reserve =
        TensorView(nullptr, DType::kFloat32, device(), {rows, lstm_reserve_width(each.config)});
    return refusal([&] { lstm_workspace(context(), args); });
  };
  EXPECT_EQ(refused(std::array{1, 5, 1}.data()),
            "lstm: lengths[1] is 5, expected 0 to the input's 4 steps");
  EXPECT_EQ(refused(nullptr),
            "lstm: lengths is null, expected those of the batch whose padding is skipped");
  EXPECT_EQ(refused(nullptr, Device::cuda(0)),
            "lstm: lengths is on cuda:0, expected them on the host to skip padding");
  EXPECT_EQ(refused(std::array{1, 4, 2}.data(), Device::cpu(), 6),
            "lstm: reserve has shape [6, 80], expected [7, 80]");
}

TEST_P(Lstm, CarriesItsStateInPlace) {
  LstmCase each({5, 12, 2}, 4, 3, random_);
  each.lengths.assign(3, 4);
  const LstmCall call(each, device(), DType::kFloat32);
  LstmArgs args{call.forward.inputs, call.forward.output, call.view("initial_hidden"),
                call.view("initial_cell")};
  args.inputs.lengths.reset();
  args.inputs.input.shape[0] = args.output.shape[0] = 1;
  for (int step = 0; step < each.steps; ++step) {
    lstm(context(lstm_workspace(context(), args)), args);
    args.inputs.input.data =
        static_cast<const float*>(args.inputs.input.data) + args.inputs.input.strides[0];
    args.output.data = static_cast<float*>(args.output.data) + args.output.strides[0];
  }
  expect_close({{"output", call.read("output")},
                {"final_hidden", call.read("initial_hidden")},
                {"final_cell", call.read("initial_cell")}},
               plain_lstm(each), tolerance(DType::kFloat32));
}

TEST_P(Lstm, DropsTheSameElementsOnEveryBackend) {
  LstmCase each({5, 12, 3, kBoth}, 4, 3, random_);
  each.dropout = 0.4;
  const LstmResults results = run(each, DType::kFloat32);
  expect_close(results, exact(each), tolerance(DType::kFloat32));
  EXPECT_GT(relative_error(results.at("output"), plain_lstm(each).at("output")), 0.01);
}

TEST_P(Lstm, RefusesBadArgumentsBeforeWriting) {
  const LstmCall call({{5, 12}, 4, 3, random_}, device(), DType::kFloat32);
  const Context roomy = context(lstm_workspace(context(), call.forward));
  const auto refused = [&](const auto& spoil) {
    LstmArgs args = call.forward;
    spoil(args);
    return refusal([&] { lstm(roomy, args); });
  };
  EXPECT_EQ(refused([](LstmArgs& args) { args.inputs.config.layers = 0; }),
            "lstm: layers is 0, expected 1 to 4096");
  EXPECT_EQ(refused([](LstmArgs& args) { args.inputs.config.bias = false; }),
            "lstm: weights has shape [912], expected [816]");
  EXPECT_EQ(refused([](LstmArgs& args) { args.inputs.weights = {}; }),
            "lstm: weights has 0 tensors, expected 4, or one flat one");
  EXPECT_EQ(refused([](LstmArgs& args) { args.output.shape[1] = 2; }),
            "lstm: output has shape [4, 2, 12], expected [4, 3, 12]");
  EXPECT_EQ(refused([](LstmArgs& args) {
              args.reserve =
                  TensorView(args.output.data, args.output.dtype, args.output.device, {16});
            }),
            "lstm: reserve has shape [16], expected [4, 3, 80]");
  EXPECT_EQ(refused([](LstmArgs& args) { args.inputs.dropout = NAN; }),
            "lstm: dropout is nan, expected 0 to 1");
  EXPECT_EQ(refused([](LstmArgs& args) {
              args.inputs.dropout = 0.5;
              args.inputs.dropout_seed.reset();
            }),
            "lstm: dropout is 0.5, expected a dropout_seed with it");
  EXPECT_NE(refusal([&] { lstm(context(16), call.forward); }).find("workspace"), std::string::npos);
  EXPECT_TRUE(std::ranges::all_of(call.read("output"), [](double x) { return std::isnan(x); }));
}

TEST_P(Lstm, RefusesLengthsThatDoNotDescribeAPackedBatch) {
  LstmCase each({5, 12}, 4, 3, random_);
  each.lengths = {4, 2, 1};
  const LstmCall call(each.packed(), device(), DType::kFloat32);
  const auto refused = [&](const int32_t* lengths) {
    LstmArgs args = call.forward;
    args.inputs.lengths = ConstTensorView(lengths, DType::kInt32, Device::cpu(), {3});
    return refusal([&] { lstm_workspace(context(), args); });
  };
  const std::string order = ", as a packed batch has its longest sequences first";
  EXPECT_EQ(refused(std::array{2, 4, 1}.data()), "lstm: lengths[1] is 4, expected 0 to 2" + order);
  EXPECT_EQ(refused(std::array{4, 4, -1}.data()),
            "lstm: lengths[2] is -1, expected 0 to 4" + order);
  EXPECT_EQ(refused(std::array{4, 2, 2}.data()),
            "lstm: the lengths add up to 8, expected the input's 7 rows");
  EXPECT_EQ(refused(nullptr), "lstm: lengths is null, expected those of the packed batch");

  LstmArgs args = call.forward;
  args.inputs.lengths.reset();
  EXPECT_EQ(refusal([&] { lstm_workspace(context(), args); }),
            "lstm: input has shape [7, 5] and no lengths, expected three axes, or the lengths of a "
            "packed batch");
}

HOTLAYERS_ON_BACKENDS(Lstm);

}  // namespace
}  // namespace hotlayers::testing
