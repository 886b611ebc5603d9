// Every config that the rules choose among gives the right results.

#include <cmath>

#include "lstm_fixture.h"

namespace hotlayers::testing {
namespace {

using enum LstmConfig::Direction;
using lstm_detail::Config;
using lstm_detail::Pass;
using lstm_detail::Plan;

class LstmPlans : public LstmFixture {
 protected:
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

TEST_P(LstmPlans, EveryPlanThatGathersLeavesNoBitOfTheReserveToChance) {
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

TEST_P(LstmPlans, EveryPlanIsRight) {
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

TEST_P(LstmPlans, EveryPlanIsRightWithRecomputedGates) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has plans";
  for (LstmCase each : {LstmCase({8, 44, 1, kBoth}, 9, 5, random_),
                        LstmCase({5, 10}, 19, 150, random_, CellKind::kGru).packed(),
                        LstmCase({8, 140, 2, kReverse}, 11, 9, random_).packed(),
                        LstmCase({8, 44, 3, kForward, true, 12}, 7, 5, random_)}) {
    each.recomputes_gates = true;
    check_every_plan(each, DType::kFloat16, false);
    check_every_plan(each, DType::kFloat32, true);
  }
}

TEST_P(LstmPlans, EveryPlanClearsThePaddingPastItsLongestSequence) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has plans";
  for (LstmCase each : {LstmCase({8, 44, 1, kBoth}, 7, 5, random_),
                        LstmCase({8, 44, 2}, 7, 5, random_, CellKind::kGru),
                        LstmCase({8, 44, 1, kBoth, true, 12}, 7, 5, random_)}) {
    each.lengths = {0, 0, 1, 4, 2};
    for (const bool gathers : {false, true})
      check_every_plan(each, DType::kFloat16, false, gathers);
  }
}

TEST_P(LstmPlans, EveryPlanIsRightAtScale) {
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

TEST_P(LstmPlans, EveryStepperIsRight) {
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

TEST_P(LstmPlans, EveryStepperIsRightAtScale) {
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

HOTLAYERS_ON_BACKENDS(LstmPlans);

}  // namespace
}  // namespace hotlayers::testing
