#include <hotlayers/lstm.h>

#include <cmath>
#include <numeric>

#include "harness.h"
#include "lstm_harness.h"
#include "ops/lstm/backward_buffers.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/row_products.h"

namespace hotlayers::testing {
namespace {

using enum LstmConfig::Direction;
using lstm_detail::Config;
using lstm_detail::Pass;
using lstm_detail::Plan;

class Lstm : public OnBackends {
 protected:
  LstmResults run(const LstmCase& each, DType dtype, const LstmChoices& choices = {}) {
    return LstmCall(each, device(), dtype)
        .run([&](size_t bytes) { return context(bytes); }, choices);
  }

  /// The CPU backend in float64 on a padded batch, which the first two tests check.
  static LstmResults exact(LstmCase each) {
    each.is_packed = each.skips_padding = false;
    std::vector<std::byte> workspace;
    return LstmCall(each, Device::cpu(), DType::kFloat64).run([&](size_t bytes) {
      workspace.resize(bytes);
      return Context{.device = Device::cpu(), .workspace = workspace};
    });
  }

  static void expect_close(const LstmResults& actual, const LstmResults& expected, double limit) {
    for (const auto& [name, values] : expected) {
      EXPECT_LE(relative_error(actual.at(name), values), limit) << name;
    }
  }

  LstmCase random_case(CellKind cell) {
    const auto draw = [&](int least, int most) {
      return std::uniform_int_distribution(least, most)(random_);
    };
    const LstmConfig config{
        .input_size = draw(3, 17),
        .hidden_size = draw(6, 40),
        .layers = draw(1, 3),
        .direction = static_cast<LstmConfig::Direction>(draw(0, 2)),
        .bias = draw(0, 1) == 1,
        .projection_size = draw(0, 2) == 0 && cell == CellKind::kLstm ? draw(5, 20) : 0};
    const int steps = draw(1, 6);
    return {config, steps, draw(2, 9), random_, cell};
  }

  std::vector<Config> candidates(const lstm_detail::Problem& problem, Pass pass,
                                 const lstm_detail::Target& target) const {
    std::vector<Config> configs = lstm_detail::candidate_steppers(problem, pass, target);
    if (steppers_only_) return configs;
    const std::vector<Plan> plans = lstm_detail::candidate_plans(problem, pass, target);
    EXPECT_FALSE(plans.empty());
    configs.insert(configs.end(), plans.begin(), plans.end());
    return configs;
  }

  /// Runs every plan that the rules choose among.
  void check_every_plan(const LstmCase& each, DType dtype, bool allow_tf32, bool gathers = false) {
    if constexpr (kHasCuda) {
      const LstmResults expected = exact(each);
      const LstmCall call(each, device(), dtype);
      const auto problem =
          lstm_detail::Problem::of(Check("test", context()), call.forward.inputs, each.cell);
      const lstm_detail::Target target{device_facts(device().index), allow_tf32};
      for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
        for (Config config : candidates(problem, pass, target)) {
          config.gathers = gathers && config.overlap == 1;
          const bool takes_windows = problem.directions == 1 && !gathers;
          if (config.overlap > 1 || takes_windows) config.window = each.steps / 3 + 1;
          SCOPED_TRACE(
              concat(dtype, pass == Pass::kForward ? ", forward, " : ", backward, ", config));
          LstmChoices choices{Config{}, Config{}, allow_tf32};
          (pass == Pass::kForward ? choices.forward : choices.backward) = config;
          LstmResults actual;
          ASSERT_NO_THROW(actual = run(each, dtype, choices));
          expect_close(actual, expected, 4 * tolerance(allow_tf32 ? DType::kFloat16 : dtype));
        }
      }
    }
  }

  bool steppers_only_ = false;
};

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

TEST_P(Lstm, EveryPlanThatGathersLeavesNoBitOfTheReserveToChance) {
  LstmCase each({8, 44, 1, kBoth}, 7, 5, random_);
  each.lengths = {0, 0, 1, 4, 2};
  std::vector<Config> configs{{}};
  if constexpr (kHasCuda) {
    if (device().is_cuda()) {
      const LstmCall call(each, device(), DType::kFloat16);
      const auto problem =
          lstm_detail::Problem::of(Check("test", context()), call.forward.inputs, each.cell);
      configs = candidates(problem, Pass::kForward, {device_facts(device().index)});
    }
  }
  for (Config config : configs) {
    config.gathers = true;
    // The reserve starts as NaN.
    const LstmCall call(each, device(), DType::kFloat16);
    call.run([&](size_t bytes) { return context(bytes); }, {config});
    EXPECT_TRUE(std::ranges::none_of(call.read("reserve"), [](double x) { return std::isnan(x); }))
        << config;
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

TEST_P(Lstm, LayersThatOverlapGiveWhatTheyDoInTurn) {
  for (int trial = 0; trial < 120; ++trial) {
    const bool projects = trial % 2 == 1 && trial < 90;
    const LstmConfig config{.input_size = 3 + trial % 22,
                            .hidden_size = 12,
                            .layers = 2 + trial % 5,
                            .direction = trial / 12 % 2 == 0 ? kForward : kReverse,
                            .projection_size = projects ? 5 : 0};
    // A large batch splits the rows of its weight gradients.
    LstmCase each(config, 7, trial % 29 == 0 ? 300 : 5, random_,
                  trial < 90 ? CellKind::kLstm : CellKind::kGru);
    each.dropout = trial % 11 < 4 ? 0.25 : 0;
    if (trial % 3 == 0) each = each.packed();
    each.skips_padding = trial % 3 == 1;
    const Config overlapped{.folds = projects && trial % 4 == 1,
                            .overlap = std::min(2 + trial % 5, 2 + trial / 5 % 3),
                            .window = 1 + (trial + 3) % 7};
    SCOPED_TRACE(concat("trial ", trial, ": ", overlapped));
    const LstmResults expected = run(each, DType::kFloat64, {Config{}, Config{}});
    expect_close(run(each, DType::kFloat64, {overlapped, overlapped}), expected,
                 tolerance(DType::kFloat64));

    // Without a reserve, the layers share their buffers.
    const LstmCall call(each, device(), DType::kFloat64);
    LstmArgs args = call.forward;
    args.reserve.reset();
    lstm_detail::run(context(lstm_detail::workspace(context(), args, each.cell, overlapped)), args,
                     each.cell, overlapped);
    for (const char* name : {"output", "final_hidden"}) {
      EXPECT_LE(relative_error(call.read(name), expected.at(name)), tolerance(DType::kFloat64));
    }
  }
}

TEST_P(Lstm, ABackwardPassInWindowsGivesWhatAWholeOneDoes) {
  for (int trial = 0; trial < 120; ++trial) {
    // A product writes the gradient of 8 inputs in place, and that of 5 through the operands.
    const LstmConfig config{
        trial % 13 < 6 ? 8 : 5, 12, 1 + trial / 24 % 3, trial % 2 == 0 ? kForward : kReverse, true,
        trial % 3 == 0 ? 7 : 0};
    LstmCase each(config, 7, 5, random_, trial % 3 == 1 ? CellKind::kGru : CellKind::kLstm);
    each.dropout = trial % 11 < 4 ? 0.25 : 0;
    if (trial % 5 == 0) each = each.packed();
    each.skips_padding = trial % 5 == 1;
    const Config cut{.folds = config.projection_size > 0 && trial % 24 >= 12,
                     .window = 1 + trial % 7};
    SCOPED_TRACE(concat("trial ", trial, ": ", cut));
    expect_close(run(each, DType::kFloat64, {Config{}, cut}),
                 run(each, DType::kFloat64, {Config{}, Config{}}), tolerance(DType::kFloat64));
  }
}

TEST_P(Lstm, WeightGradientsInPiecesAreTheWholeOnesAtScale) {
  for (int trial = 0; trial < 8; ++trial) {
    // A matrix takes several pieces in 16 bits, and one in the reference's float64.
    const LstmConfig config{trial % 4 == 3 ? 1603 : 11,
                            trial % 4 == 3 ? 301 : 901,
                            1 + trial / 7,
                            trial % 3 == 0 ? kBoth : kForward,
                            trial != 5,
                            trial == 2 ? 700 : 0};
    LstmCase each(config, 3, 4, random_, trial % 2 == 1 ? CellKind::kGru : CellKind::kLstm);
    for (double& weight : each.values.at("weights")) weight /= 4;
    each.dropout = 0.25;
    const DType dtype = trial == 1 ? DType::kFloat32 : DType::kFloat16;
    const Config alone{.gathers = trial % 3 == 0 && trial > 0};
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, dtype, {alone, alone}), exact(each), 4 * tolerance(dtype));
  }
}

TEST_P(Lstm, AnInputGradientInPiecesIsTheWholeOneAtScale) {
  for (int trial = 0; trial < 4; ++trial) {
    // With its gate of zeros, this weight_ih takes two pieces. One of the widths needs padding.
    const LstmConfig config{8000 + trial % 2, 200, 1 + trial / 3, kBoth};
    LstmCase each(config, 3, 4, random_, CellKind::kGru);
    for (double& weight : each.values.at("weights")) weight /= 8;
    const LstmCall call(each, device(), DType::kFloat32);
    const auto problem =
        lstm_detail::Problem::of(Check("test", context()), call.forward.inputs, each.cell);
    const Config alone{.gathers = trial == 2};
    Arena arena;
    const lstm_detail::BackwardBuffers buffers(arena, context(), problem, {alone}, true);
    ASSERT_LT(buffers.slots[0].input_weights.columns, config.input_size);
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, DType::kFloat32, {alone, alone}), exact(each),
                 4 * tolerance(DType::kFloat32));
  }
}

TEST_P(Lstm, DeepProductsInPartsGiveWhatWholeOnesDoAtScale) {
  for (int trial = 0; trial < 8; ++trial) {
    // Only float32 is split, so the reference is not.
    LstmConfig config{5, trial < 6 ? 517 : 1030, 1, trial % 4 < 2 ? kBoth : kForward};
    config.projection_size = trial == 4 ? 100 : 0;
    if (trial == 5) config = {.input_size = 2048, .hidden_size = 40};
    LstmCase each(config, 3, 11, random_, trial % 2 == 1 ? CellKind::kGru : CellKind::kLstm);
    for (double& weight : each.values.at("weights")) weight /= 4;
    if (trial % 3 == 0) each = each.packed();
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, DType::kFloat32, {Config{}, Config{}}), exact(each),
                 4 * tolerance(DType::kFloat32));
  }
}

TEST_P(Lstm, EveryPlanIsRight) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has plans";
  check_every_plan({{8, 44, 1, kBoth}, 3, 3, random_}, DType::kFloat16, false);
  check_every_plan({{8, 44, 1, kBoth}, 3, 3, random_, CellKind::kGru}, DType::kFloat16, false);
  check_every_plan(LstmCase({8, 44, 1, kBoth}, 3, 3, random_).packed(), DType::kFloat16, false);
  check_every_plan({{8, 44, 1, kBoth, true, 12}, 3, 3, random_}, DType::kFloat16, false);
  check_every_plan({{8, 44, 2}, 3, 3, random_}, DType::kFloat16, false);
  check_every_plan({{8, 140, 1, kBoth}, 11, 9, random_}, DType::kFloat16, false);
  check_every_plan(LstmCase({8, 70, 2}, 19, 5, random_, CellKind::kGru).packed(), DType::kFloat32,
                   true);
  check_every_plan(LstmCase({8, 44, 2, kReverse}, 5, 3, random_, CellKind::kGru).packed(),
                   DType::kFloat16, false);
  check_every_plan({{8, 44, 2, kForward, true, 12}, 5, 3, random_}, DType::kFloat16, false);
}

TEST_P(Lstm, EveryPlanClearsThePaddingPastItsLongestSequence) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has plans";
  for (LstmCase each : {LstmCase({8, 44, 1, kBoth}, 7, 5, random_),
                        LstmCase({8, 44, 2}, 7, 5, random_, CellKind::kGru),
                        LstmCase({8, 44, 1, kBoth, true, 12}, 7, 5, random_)}) {
    each.lengths = {0, 0, 1, 4, 2};
    for (const bool gathers : {false, true})
      check_every_plan(each, DType::kFloat16, false, gathers);
  }
}

TEST_P(Lstm, EveryPlanIsRightAtScale) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has plans";
  // More steps than the grid's ring has slots, weights past the registers, and waves of teams.
  for (const LstmCase& each :
       {LstmCase({8, 100, 1, kBoth}, 40, 19, random_),
        LstmCase({8, 100, 1, kBoth}, 40, 19, random_, CellKind::kGru),
        LstmCase({8, 300, 1, kReverse}, 5, 17, random_),
        LstmCase({8, 40, 1, kBoth}, 3, 600, random_),
        LstmCase({8, 100, 1, kBoth, true, 30}, 40, 19, random_).packed(),
        LstmCase({8, 40, 1, kBoth}, 3, 600, random_, CellKind::kGru).packed()}) {
    check_every_plan(each, DType::kFloat16, false);
    check_every_plan(each, DType::kFloat32, false);
  }
  check_every_plan({{8, 60, 3}, 40, 11, random_}, DType::kFloat16, false);
  check_every_plan(LstmCase({8, 60, 3}, 20, 19, random_).packed(), DType::kFloat16, false);
  check_every_plan(LstmCase({8, 60, 3, kReverse, true, 20}, 20, 19, random_).packed(),
                   DType::kFloat16, false);
  check_every_plan({{8, 100, 1, kBoth}, 20, 70, random_}, DType::kFloat16, false, true);
  for (const int units : {7, 20, 64, 128}) {
    check_every_plan({{8, units, 1, kBoth}, 20, 5, random_}, DType::kFloat32, true);
    check_every_plan({{8, 2 * units}, 20, 5, random_, CellKind::kGru}, DType::kBFloat16, false);
  }
  check_every_plan({{8, 200}, 9, 9, random_}, DType::kBFloat16, false);
  check_every_plan({{8, 200}, 9, 9, random_}, DType::kFloat32, true);
  // With 64 units a block, these have the most slices that a cluster's registers hold, and one on
  // either side.
  for (const int units : {280, 320, 340}) {
    check_every_plan({{8, units}, 4, 9, random_, CellKind::kGru}, DType::kFloat16, false);
    check_every_plan({{8, units / 2}, 4, 9, random_}, DType::kFloat32, true);
  }
}

TEST_P(Lstm, EveryStepperIsRight) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has a choice";
  steppers_only_ = true;
  for (int trial = 0; trial < 24; ++trial) {
    LstmCase each = random_case(trial % 5 < 3 ? CellKind::kLstm : CellKind::kGru);
    // This many sequences take several tiles, of which the later ones end early.
    if (trial % 2 == 0) each = LstmCase(each.config, 4, 150, random_, each.cell);
    for (int i = 60; i < each.batch; ++i) each.lengths[i] = std::min(each.lengths[i], 2.0);
    if (trial % 3 == 0) each = each.packed();
    if (trial % 3 == 1) std::ranges::shuffle(each.lengths, random_);
    SCOPED_TRACE(concat("trial ", trial));
    const DType dtype =
        std::array{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat32}.at(trial /
                                                                                           2 % 4);
    check_every_plan(each, dtype, trial / 2 % 4 == 3, trial % 3 == 1);
  }
}

TEST_P(Lstm, EveryStepperIsRightAtScale) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has a choice";
  steppers_only_ = true;
  // More tasks than blocks, more weights than shared memory holds, and more trips than stages.
  LstmCase wide({8, 1100, 1, kBoth, true, 700}, 3, 5, random_);
  // As in torch's initialisation, a wide layer has small weights, or any rounding would explode.
  for (double& weight : wide.values.at("weights")) weight /= 4;
  check_every_plan(wide, DType::kFloat32, true);
  for (const LstmCase& each : {LstmCase({8, 300, 1, kBoth}, 4, 70, random_, CellKind::kGru),
                               LstmCase({8, 150, 1, kBoth, true, 70}, 3, 37, random_),
                               LstmCase({8, 24, 1, kBoth, true, 8}, 4, 256, random_).packed()}) {
    check_every_plan(each, DType::kFloat16, false);
    check_every_plan(each, DType::kFloat32, true);
    check_every_plan(each, DType::kFloat32, false);
  }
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
