#include "cards.h"
#include "harness.h"
#include "lstm_problems.h"
#include "ops/lstm/correlation.h"
#include "ops/lstm/step_tuning.h"
#include "ops/lstm/stepwise_plan.h"
#include "ops/lstm/tuning.h"
#include "ops/norm/tuning.h"

namespace hotlayers::testing {
namespace {

using namespace lstm_detail;

TEST(Tuning, ChoosesAnLstmPlanThatFitsTheCard) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 3600; ++trial) {
    const Target target{kCards.at(trial % kCards.size()), random() % 2 == 0, random() % 2 == 0};
    const Problem problem = lstm_problem(kFloatTypes.at(random() % 4), draw_size(random, 12),
                                         draw_size(random, 14), draw_size(random, 1));
    const Pass pass = random() % 2 == 0 ? Pass::kForward : Pass::kBackward;
    const Config config = choose_config(problem, pass, target);
    SCOPED_TRACE(concat("trial ", trial, ": ", config));
    if (config.scope == Scope::kStepwise) continue;
    EXPECT_TRUE(Plan(problem, pass, config, target).fits(target.device));
    EXPECT_TRUE(config.scope != Scope::kCluster ||
                uses_hopper_path(target.device, target.portable));
  }
}

TEST(Tuning, EveryStepperFitsTheCardOrItsPart) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 3600; ++trial) {
    const DeviceFacts card = trial % 4 == 0 ? kH100.part(16) : kCards.at(trial % kCards.size());
    const Target target{card, random() % 2 == 0, random() % 2 == 0};
    Problem problem = lstm_problem(kFloatTypes.at(random() % 4), draw_size(random, 12),
                                   draw_size(random, 22), draw_size(random, 1));
    problem.projects = random() % 3 == 0;
    if (problem.projects) problem.outputs = draw_size(random, 22);
    const Pass pass = random() % 2 == 0 ? Pass::kForward : Pass::kBackward;
    for (const Config& config : candidate_steppers(problem, pass, target)) {
      SCOPED_TRACE(concat("trial ", trial, ": ", config));
      EXPECT_GT(estimate_stepwise(problem, pass, config, target), 0);
      EXPECT_TRUE(config.splits == 1 || card.resident_clusters.at(config.splits) > 0);
      EXPECT_TRUE(config.stepper != Stepper::kFused || uses_hopper_path(card, target.portable));
      if (config.stepper != Stepper::kCooperative) continue;
      const CooperativePlan plan(problem, pass, config.columns, card);
      EXPECT_TRUE(problem.batch <= kProductThreads && plan.blocks <= card.multiprocessors &&
                  plan.shared_bytes <= card.shared_bytes_per_block &&
                  plan.split.parts <= kMostParts);
    }
  }
}

TEST(Tuning, ChoosesTheStepperThatMeasuredFastest) {
  const auto stepper = [](Pass pass, int batch, int units, int outputs = 0, bool tf32 = true) {
    Problem problem = lstm_problem(DType::kFloat32, batch, units, 1);
    problem.projects = outputs > 0;
    if (problem.projects) problem.outputs = outputs;
    const Config config = choose_config(problem, pass, {kH100, tf32});
    EXPECT_EQ(config.scope, Scope::kStepwise);
    return config.stepper;
  };
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    EXPECT_EQ(stepper(pass, 32, 2048, 640), Stepper::kCooperative);
    EXPECT_EQ(stepper(pass, 8, 2048), Stepper::kCooperative);
    EXPECT_EQ(stepper(pass, 128, 1024), Stepper::kFused);
    EXPECT_EQ(stepper(pass, 1024, 1024, 0, false), Stepper::kGemm);
  }
  EXPECT_EQ(stepper(Pass::kBackward, 4096, 2048), Stepper::kGemm);
}

TEST(Tuning, SplitsTheDepthOfAFloat32BackwardStepWithFewResults) {
  const auto parts = [](int batch, int units, DType dtype = DType::kFloat32, bool is_gru = false) {
    Problem problem = lstm_problem(dtype, batch, units, 1);
    problem.is_gru = is_gru;
    return backward_step_parts(problem);
  };
  EXPECT_EQ(parts(64, 2048), 8);
  EXPECT_EQ(parts(256, 2048), 2);
  EXPECT_EQ(parts(256, 2048, DType::kFloat32, true), 3);
  EXPECT_EQ(parts(4096, 2048), 1);
  EXPECT_EQ(parts(64, 128), 1);
  EXPECT_EQ(parts(64, 2048, DType::kFloat16), 1);
}

TEST(Tuning, SplitsAWideFloat32WeightGradientIntoWholeWaves) {
  const auto splits = [](DType dtype, int64_t rows, int right_width) {
    return Correlation{dtype, rows, 1, 4096, right_width}.splits();
  };
  EXPECT_EQ(splits(DType::kFloat32, 1 << 18, 1024), 1);
  EXPECT_GE(splits(DType::kFloat32, 1 << 18, 1032), 4);
  EXPECT_EQ(splits(DType::kFloat16, 1 << 18, 1032), 1);
  // Here the partial sums would outweigh the rows.
  EXPECT_EQ(splits(DType::kFloat32, 1 << 13, 1032), 1);
}

TEST(Tuning, FoldsAProjectionWhereTheWeightsFitAndTheStepsRepayIt) {
  const auto choice = [](DType dtype, int steps, int units, int outputs) {
    Problem problem = lstm_problem(dtype, 32, units, 1);
    problem.steps = steps;
    problem.outputs = outputs;
    problem.projects = true;
    const Config config = choose_config(problem, Pass::kForward, {kH100, true});
    EXPECT_EQ(config.folds, config.scope != Scope::kStepwise);
    EXPECT_TRUE(!config.folds || may_fold(problem));
    return config.folds;
  };
  EXPECT_TRUE(choice(DType::kFloat16, 128, 768, 256));
  EXPECT_TRUE(choice(DType::kFloat32, 128, 768, 256));
  EXPECT_FALSE(choice(DType::kFloat16, 1, 768, 256));
  EXPECT_FALSE(choice(DType::kFloat16, 128, 4096, 256));
  EXPECT_FALSE(choice(DType::kFloat64, 128, 64, 16));
}

TEST(Tuning, KeepsTheWidestLayersThatTheManualNamesOnTheChip) {
  for (const auto& [dtype, units] : {std::pair(DType::kFloat32, 1024), {DType::kFloat16, 1500}}) {
    const Config config = choose_config(lstm_problem(dtype, 32, units, 1), Pass::kForward, {kH100});
    EXPECT_EQ(config.scope, Scope::kGrid) << dtype;
  }
}

TEST(Tuning, CountsTheBytesOfAStepwiseLoopsCells) {
  const auto is_stepwise = [](Pass pass, int batch, int units) {
    const Problem problem = lstm_problem(DType::kFloat32, batch, units, 1);
    return choose_config(problem, pass, {kH100, true}).scope == Scope::kStepwise;
  };
  EXPECT_FALSE(is_stepwise(Pass::kForward, 256, 512));
  EXPECT_TRUE(is_stepwise(Pass::kForward, 256, 1024));
  EXPECT_TRUE(is_stepwise(Pass::kBackward, 512, 512));
  EXPECT_TRUE(is_stepwise(Pass::kBackward, 512, 384));
}

TEST(Tuning, TakesASingleStepInTilesUnlessItsBatchIsLarge) {
  const auto way = [](int batch, int units, StepFactors factors, DType dtype = DType::kFloat16) {
    const StepConfig config = choose_step(lstm_problem(dtype, batch, units, 1), factors, {kH100});
    if (config.is_staged) return "staged";
    return config.groups > 0 ? "tiles" : "cuBLAS";
  };
  for (const StepFactors factors : {StepFactors{}, {.has_wide_weights = true}, {.unaligned = 1}}) {
    EXPECT_EQ(choose_step(lstm_problem(DType::kFloat16, 1, 128, 1), factors, {kH100}).groups, 1);
    EXPECT_STREQ(way(512, 128, factors), "tiles");
    EXPECT_STREQ(way(4096, 2048, factors), factors.unaligned > 0 ? "staged" : "cuBLAS");
  }
  EXPECT_STREQ(way(16, 4096, {.has_wide_weights = true}), "tiles");
  EXPECT_STREQ(way(4096, 256, {.has_wide_weights = true}), "staged");
  EXPECT_STREQ(way(4096, 2048, {.unaligned = 1}, DType::kFloat32), "cuBLAS");
  EXPECT_STRNE(way(4096, 64, {}, DType::kFloat64), "staged");
  EXPECT_STREQ(way(4096, 2048, {.suit_gemm = false}), "tiles");
}

TEST(Tuning, GathersTheRealRowsOfALargeBatchWhoseLengthsAreOnTheDevice) {
  const auto gathers = [](int batch, int units, bool has_device_lengths = true, int inputs = 512) {
    Problem problem = lstm_problem(DType::kFloat16, batch, units, 2);
    problem.steps = 200;
    problem.inputs = inputs;
    problem.has_device_lengths = has_device_lengths;
    return choose_config(problem, Pass::kBackward, {kH100}).gathers;
  };
  EXPECT_TRUE(gathers(256, 512));
  EXPECT_TRUE(gathers(256, 4096));
  EXPECT_FALSE(gathers(256, 512, false));
  EXPECT_FALSE(gathers(2, 64));
  EXPECT_FALSE(gathers(100'000, 64));
  EXPECT_FALSE(gathers(256, 512, true, 1 << 20));
}

TEST(Tuning, KeepsANarrowLayersCellsInTheWarpsOfItsProducts) {
  const auto is_in_warps = [](DType dtype, int units, bool allow_tf32, Pass pass = Pass::kForward) {
    const Problem problem = lstm_problem(dtype, 32, units, 1);
    return choose_config(problem, pass, {kH100, allow_tf32}).in_warps;
  };
  EXPECT_TRUE(is_in_warps(DType::kFloat16, 128, false));
  EXPECT_TRUE(is_in_warps(DType::kFloat16, 256, false));
  EXPECT_FALSE(is_in_warps(DType::kFloat16, 257, false));
  EXPECT_TRUE(is_in_warps(DType::kFloat32, 64, true));
  EXPECT_FALSE(is_in_warps(DType::kFloat32, 129, true));
  EXPECT_FALSE(is_in_warps(DType::kFloat32, 64, false));
  EXPECT_FALSE(is_in_warps(DType::kFloat16, 64, false, Pass::kBackward));
}

TEST(Tuning, TradesRegistersOnlyInAClusterThatWouldSpill) {
  const auto plan = [](Scope scope, DType dtype, int units, bool allow_tf32 = true) {
    return Plan(lstm_problem(dtype, 8, units, 1), Pass::kForward, {scope, 64, 8, 1},
                {kH100, allow_tf32});
  };
  EXPECT_FALSE(plan(Scope::kCluster, DType::kFloat16, 256).trades_registers);
  EXPECT_TRUE(plan(Scope::kCluster, DType::kFloat16, 257).trades_registers);
  EXPECT_EQ(plan(Scope::kCluster, DType::kFloat16, 320).spilled_slices, 0);
  EXPECT_EQ(plan(Scope::kCluster, DType::kFloat16, 384).spilled_slices, 3);
  EXPECT_EQ(plan(Scope::kGrid, DType::kFloat16, 384).spilled_slices, 5);
  EXPECT_TRUE(plan(Scope::kCluster, DType::kFloat32, 192).trades_registers);
  EXPECT_FALSE(plan(Scope::kCluster, DType::kFloat32, 192, false).trades_registers);
}

TEST(Tuning, OverlapsLayersThatRunOneWayAndLeaveRoom) {
  const auto overlap = [](Pass pass, int steps, int batch, int directions, bool reverse = false) {
    Problem problem = lstm_problem(DType::kFloat16, batch, 128, directions);
    problem.steps = steps;
    problem.layers = 2;
    problem.reverse_only = reverse;
    return choose_config(problem, pass, {kH100}).overlap;
  };
  EXPECT_EQ(overlap(Pass::kForward, 1000, 1, 1), 2);
  EXPECT_EQ(overlap(Pass::kForward, 10, 1, 1), 1);
  EXPECT_EQ(overlap(Pass::kForward, 1000, 8192, 1), 1);
  EXPECT_EQ(overlap(Pass::kForward, 1000, 1, 2), 1);
  EXPECT_EQ(overlap(Pass::kForward, 1000, 1, 1, true), 2);
  EXPECT_EQ(overlap(Pass::kBackward, 1000, 1, 1), 2);
  EXPECT_EQ(overlap(Pass::kBackward, 50, 1, 1), 1);
}

TEST(Tuning, BlocksThatWaitForEachOtherFitAPartOfTheCard) {
  EXPECT_EQ(kH100.part(kH100.multiprocessors).resident_clusters, kH100.resident_clusters);
  int teams_of_several = 0;
  for (const int multiprocessors : {8, 16, 64}) {
    const DeviceFacts part = kH100.part(multiprocessors);
    for (const int units : {256, 512, 1024}) {
      const Problem problem = lstm_problem(DType::kFloat16, 64, units, 2);
      for (const Plan& plan : candidate_plans(problem, Pass::kForward, {part})) {
        EXPECT_NE(plan.scope, Scope::kCluster);
        EXPECT_LE(plan.resident_teams * plan.blocks, multiprocessors);
        teams_of_several += plan.blocks > 1 ? 1 : 0;
      }
      const norms::Config norm =
          norms::choose_config({false, false, 4096, int64_t{units} * 256, 8, 2}, part, false);
      if (norm.kernel == norms::Config::Kernel::kGeneral) continue;
      EXPECT_FALSE(norm.is_clustered());
      EXPECT_LE(norm.teams * norm.blocks, multiprocessors);
    }
  }
  EXPECT_GT(teams_of_several, 0);
}

TEST(Tuning, AnLstmsWorkspaceHoldsTheRingOfAnyPlanForFewerSequences) {
  int rings = 0;
  for (const DeviceFacts& card : kCards) {
    for (const int units : {17, 33, 129, 600, 1024}) {
      int64_t most = 0;
      for (const int batch : {1, 2, 9, 33, 500, 5000}) {
        Problem problem = lstm_problem(DType::kFloat16, batch, units, 1 + units % 2);
        problem.layers = 4;
        for (const Plan& plan : candidate_plans(problem, Pass::kForward, {card})) {
          most = std::max(most, plan.ring_bytes());
          rings += plan.ring_bytes() > 0 ? 1 : 0;
        }
        EXPECT_LE(most, most_ring_bytes(problem, card));
      }
    }
  }
  EXPECT_GT(rings, 0);
}

}  // namespace
}  // namespace hotlayers::testing
