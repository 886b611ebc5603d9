#include "ops/sparse_conv/tuning.h"

#include "cards.h"
#include "core/tuning_cache.h"
#include "harness.h"
#include "ops/conv2d/tuning.h"
#include "ops/lstm/correlation.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/step_tuning.h"
#include "ops/lstm/stepwise_plan.h"
#include "ops/lstm/tuning.h"
#include "ops/norm/tuning.h"
#include "ops/sparse_conv/weight_grad_tuning.h"

namespace hotlayers::testing {
namespace {

using gpu::GemmConfig;
using sparse::choose_config;
using sparse::ConvProblem;

std::vector<ConvProblem> many_problems() {
  std::vector<ConvProblem> problems;
  for (const DType dtype : kFloatTypes) {
    for (const int taps : {1, 27, 343}) {
      for (const int channels : {1, 16, 32, 64, 100, 1024}) {
        for (const int rows : {0, 500'000})
          problems.push_back({rows, taps, channels, channels, dtype});
      }
    }
  }
  return problems;
}

TEST(Tuning, ChoosesWhatTheCardCanRun) {
  for (const DeviceFacts& card : kCards) {
    for (ConvProblem problem : many_problems()) {
      problem.portable = problem.taps == 27;
      const GemmConfig config = choose_config(problem, card);
      SCOPED_TRACE(concat(card.name, ": ", problem, ": ", config));
      EXPECT_LE(config.shared_bytes(problem.taps), card.shared_bytes_per_block);
      const auto [grad, blocks] = plan_weight_grad(problem, card);
      EXPECT_LE(grad.shared_bytes(size_of(problem.dtype)) + sparse::kQueueBytes,
                card.shared_bytes_per_block);
      EXPECT_GE(blocks, problem.taps);
      EXPECT_TRUE(config.kernel != GemmConfig::Kernel::kHopper ||
                  (card.architecture == 90 && !problem.portable));
    }
  }
}

TEST(Tuning, ChoosesWhatTheCardCanRunIn8Bits) {
  for (const DeviceFacts& card : kCards) {
    for (ConvProblem problem : many_problems()) {
      problem.dtype = DType::kInt8;
      const GemmConfig config = choose_config(problem, card);
      SCOPED_TRACE(concat(card.name, ": ", problem, ": ", config));
      EXPECT_TRUE(config.tile_rows > 0 && config.is_compiled_for(1));
      EXPECT_LE(config.shared_bytes(problem.taps), card.shared_bytes_per_block);
    }
  }
}

TEST(Tuning, ChoosesTheMeasuredWinnersOnAnH100) {
  const auto choice = [](int rows, int channels) {
    const std::string text =
        concat(choose_config({rows, 27, channels, channels, DType::kFloat16}, kH100));
    return text.substr(0, text.find(','));
  };
  EXPECT_EQ(choice(440'000, 16), "resident 32x16");
  EXPECT_EQ(choice(440'000, 32), "resident 32x32");
  EXPECT_EQ(choice(440'000, 64), "hopper 256x64");
  EXPECT_EQ(choice(440'000, 96), "hopper 256x96");
  EXPECT_EQ(choice(440'000, 128), "hopper 256x128");
  EXPECT_EQ(choice(440'000, 256), "hopper 128x256");
  EXPECT_EQ(choice(14'000, 256), "hopper 128x128");
  EXPECT_EQ(choice(8'000, 32), "hopper 128x64");
  const auto splits = [](int rows) {
    return choose_config({rows, 27, 256, 256, DType::kFloat16}, kH100).splits;
  };
  EXPECT_GT(splits(600), 1);
  EXPECT_EQ(splits(30'000), 1);
}

lstm_detail::Problem lstm_problem(DType dtype, int batch, int units, int directions) {
  return {.dtype = dtype,
          .steps = 250,
          .batch = batch,
          .directions = directions,
          .inputs = units,
          .units = units,
          .outputs = units};
}

TEST(Tuning, TheCacheTellsAMissFromAnEmptyPlanAndIsBounded) {
  TuningCache<int, std::optional<int>> cache;
  EXPECT_FALSE(cache.find(0).has_value());
  cache.insert(0, std::nullopt);
  EXPECT_TRUE(cache.find(0).has_value());
  for (int key = 1; key < 10'000; ++key) cache.insert(key, key);
  EXPECT_FALSE(cache.find(0).has_value());
}

int shared_bytes(const conv::ConvPlan& plan) {
  if (const auto* config = std::get_if<conv::HopperConfig>(&plan.config))
    return config->shared_bytes();
  return static_cast<int>(std::get<GemmConfig>(plan.config).shared_bytes(0));
}

int shared_bytes(const conv::WeightGradPlan& plan) {
  if (const auto* config = std::get_if<conv::HopperGradConfig>(&plan.config)) {
    return plan.stages * config->stage_bytes(plan.consumers) + conv::kHopperSpareBytes;
  }
  if (std::holds_alternative<conv::HaloGradConfig>(plan.config))
    return conv::HaloGradConfig::kSharedBytes;
  return std::get<gpu::WeightGradConfig>(plan.config).shared_bytes(size_of(plan.problem.dtype));
}

/// Each step of each tile is summed once, into memory of its own, where the last kernel looks.
void expect_exact_cover(const conv::GradSplit& split) {
  std::vector<int> next_step(split.tiles());
  int64_t last_offset = -1;
  for (int block = 0; block < split.blocks(); ++block) {
    split.for_each_part(block, [&](int tile, int first, int end) {
      EXPECT_TRUE(first == next_step[tile] && end > first && split.block_at(tile, first) == block);
      EXPECT_GT(split.partial_offset(block, tile), last_offset);
      next_step[tile] = end;
      last_offset = split.partial_offset(block, tile);
    });
  }
  EXPECT_EQ(next_step, std::vector(split.tiles(), split.steps));
  EXPECT_LT(last_offset, split.partial_offset(split.blocks(), split.tiles()));
}

TEST(Tuning, SharesRowsOfTapsWhereThatMeasuredFaster) {
  const auto layer = [](int size, int channels) {
    const conv::Axis axis{size, size, 3, 1, 1, 1};
    return conv::Problem{
        conv::Problem::Pass::kForward, 256, axis, axis, channels, channels, DType::kFloat16};
  };
  EXPECT_EQ(concat(plan_conv(layer(56, 64), kH100, false)), "hopper 64x256 with a halo");
  EXPECT_EQ(concat(plan_conv(layer(7, 512), kH100, false)), "hopper 128x192");
  const auto gradient = [&](int size, int channels) {
    return concat(plan_weight_grad(layer(size, channels), kH100, false));
  };
  EXPECT_EQ(gradient(56, 64), "hopper 576x64 by 3, 1 tiles on 132 blocks");
  EXPECT_EQ(gradient(14, 256), "hopper 128x256 by 2, 18 tiles on 126 blocks");
  EXPECT_EQ(gradient(7, 512), "hopper 576x64 by 3, 64 tiles on 128 blocks that finish");
}

TEST(Tuning, EveryDenseConvolutionPlanFitsTheCard) {
  std::mt19937 random(5);
  for (int i = 0; i < 720; ++i) {
    const auto draw = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
    const DeviceFacts& card = kCards.at(i % kCards.size());
    const int size = draw(40);
    const int reach = draw(3) - 1;
    const conv::Axis axis{size, size, 2 * reach + 1, 1, reach, 1};
    conv::Problem problem{conv::Problem::Pass::kForward, draw(64), axis, axis, draw(500), draw(500),
                          kFloatTypes.at(draw(4) - 1)};
    SCOPED_TRACE(concat(problem, " on ", card.name));
    for (const auto& plan : candidate_conv_plans(problem, card, false))
      EXPECT_LE(shared_bytes(plan), card.shared_bytes_per_block);
    problem.pass = conv::Problem::Pass::kWeightGrad;
    for (const auto& plan : candidate_weight_grad_plans(problem, card, false)) {
      EXPECT_LE(shared_bytes(plan), card.shared_bytes_per_block);
      expect_exact_cover(plan.split);
    }
  }
  for (const auto& config : conv::kPointwiseConfigs)
    EXPECT_LE(config.shared_bytes(), kH100.shared_bytes_per_block);
}

TEST(Tuning, ChoosesAnLstmPlanThatFitsTheCard) {
  using namespace lstm_detail;
  std::mt19937 random(3);
  for (int trial = 0; trial < 3600; ++trial) {
    const auto draw = [&](int bits) {
      return static_cast<int>(random() % (2U << random() % bits)) + 1;
    };
    const Target target{kCards.at(trial % kCards.size()), random() % 2 == 0, random() % 2 == 0};
    const Problem problem = lstm_problem(kFloatTypes.at(random() % 4), draw(12), draw(14), draw(1));
    const Pass pass = random() % 2 == 0 ? Pass::kForward : Pass::kBackward;
    const Config config = lstm_detail::choose_config(problem, pass, target);
    SCOPED_TRACE(concat("trial ", trial, ": ", config));
    if (config.scope == Scope::kStepwise) continue;
    EXPECT_TRUE(Plan(problem, pass, config, target).fits(target.device));
    EXPECT_TRUE(config.scope != Scope::kCluster ||
                uses_hopper_path(target.device, target.portable));
  }
}

TEST(Tuning, EveryStepperFitsTheCardOrItsPart) {
  using namespace lstm_detail;
  std::mt19937 random(4);
  for (int trial = 0; trial < 3600; ++trial) {
    const auto draw = [&](int bits) {
      return static_cast<int>(random() % (2U << random() % bits)) + 1;
    };
    const DeviceFacts card = trial % 4 == 0 ? kH100.part(16) : kCards.at(trial % kCards.size());
    const Target target{card, random() % 2 == 0, random() % 2 == 0};
    Problem problem = lstm_problem(kFloatTypes.at(random() % 4), draw(12), draw(22), draw(1));
    problem.projects = random() % 3 == 0;
    if (problem.projects) problem.outputs = draw(22);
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
  using namespace lstm_detail;
  const auto stepper = [](Pass pass, int batch, int units, int outputs = 0, bool tf32 = true) {
    Problem problem = lstm_problem(DType::kFloat32, batch, units, 1);
    problem.projects = outputs > 0;
    if (problem.projects) problem.outputs = outputs;
    const Config config = lstm_detail::choose_config(problem, pass, {kH100, tf32});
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

TEST(Tuning, GivesCublasItsWholeWorkspaceIfThereIsRoomOrItNeedsItBadly) {
  const auto is_whole = [](int batch, int units, DType dtype = DType::kFloat32) {
    lstm_detail::Problem problem = lstm_problem(dtype, batch, units, 1);
    problem.inputs = 40;  // Wide input weights would make the room.
    return takes_whole_workspace(problem);
  };
  EXPECT_TRUE(is_whole(1, 1536));
  EXPECT_TRUE(is_whole(256, 512));
  EXPECT_FALSE(is_whole(4, 1024));
  EXPECT_FALSE(is_whole(256, 2048, DType::kFloat16));
}

TEST(Tuning, SplitsAWideFloat32WeightGradientIntoWholeWaves) {
  const auto splits = [](DType dtype, int64_t rows, int right_width) {
    return lstm_detail::Correlation{dtype, rows, 1, 4096, right_width}.splits();
  };
  EXPECT_EQ(splits(DType::kFloat32, 1 << 18, 1024), 1);
  EXPECT_GE(splits(DType::kFloat32, 1 << 18, 1032), 4);
  EXPECT_EQ(splits(DType::kFloat16, 1 << 18, 1032), 1);
  // Here the partial sums would outweigh the rows.
  EXPECT_EQ(splits(DType::kFloat32, 1 << 13, 1032), 1);
}

TEST(Tuning, FoldsAProjectionWhereTheWeightsFitAndTheStepsRepayIt) {
  using namespace lstm_detail;
  const auto choice = [](DType dtype, int steps, int units, int outputs) {
    Problem problem = lstm_problem(dtype, 32, units, 1);
    problem.steps = steps;
    problem.outputs = outputs;
    problem.projects = true;
    const Config config = lstm_detail::choose_config(problem, Pass::kForward, {kH100, true});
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
  using namespace lstm_detail;
  for (const auto& [dtype, units] : {std::pair(DType::kFloat32, 1024), {DType::kFloat16, 1500}}) {
    const Config config =
        lstm_detail::choose_config(lstm_problem(dtype, 32, units, 1), Pass::kForward, {kH100});
    EXPECT_EQ(config.scope, Scope::kGrid) << dtype;
  }
}

TEST(Tuning, CountsTheBytesOfAStepwiseLoopsCells) {
  using namespace lstm_detail;
  const auto is_stepwise = [](Pass pass, int batch, int units) {
    const Problem problem = lstm_problem(DType::kFloat32, batch, units, 1);
    return lstm_detail::choose_config(problem, pass, {kH100, true}).scope == Scope::kStepwise;
  };
  EXPECT_FALSE(is_stepwise(Pass::kForward, 256, 512));
  EXPECT_TRUE(is_stepwise(Pass::kForward, 256, 1024));
  EXPECT_TRUE(is_stepwise(Pass::kBackward, 512, 512));
  EXPECT_TRUE(is_stepwise(Pass::kBackward, 512, 384));
}

TEST(Tuning, TakesASingleStepInTilesUnlessItsBatchIsLarge) {
  using namespace lstm_detail;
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
  using namespace lstm_detail;
  const auto gathers = [](int batch, int units, bool has_device_lengths = true, int inputs = 512) {
    Problem problem = lstm_problem(DType::kFloat16, batch, units, 2);
    problem.steps = 200;
    problem.inputs = inputs;
    problem.has_device_lengths = has_device_lengths;
    return lstm_detail::choose_config(problem, Pass::kBackward, {kH100}).gathers;
  };
  EXPECT_TRUE(gathers(256, 512));
  EXPECT_TRUE(gathers(256, 4096));
  EXPECT_FALSE(gathers(256, 512, false));
  EXPECT_FALSE(gathers(2, 64));
  EXPECT_FALSE(gathers(100'000, 64));
  EXPECT_FALSE(gathers(256, 512, true, 1 << 20));
}

TEST(Tuning, KeepsANarrowLayersCellsInTheWarpsOfItsProducts) {
  using namespace lstm_detail;
  const auto is_in_warps = [](DType dtype, int units, bool allow_tf32, Pass pass = Pass::kForward) {
    const Problem problem = lstm_problem(dtype, 32, units, 1);
    return lstm_detail::choose_config(problem, pass, {kH100, allow_tf32}).in_warps;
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
  using namespace lstm_detail;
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
  using namespace lstm_detail;
  const auto overlap = [](Pass pass, int steps, int batch, int directions, bool reverse = false) {
    Problem problem = lstm_problem(DType::kFloat16, batch, 128, directions);
    problem.steps = steps;
    problem.layers = 2;
    problem.reverse_only = reverse;
    return lstm_detail::choose_config(problem, pass, {kH100}).overlap;
  };
  EXPECT_EQ(overlap(Pass::kForward, 1000, 1, 1), 2);
  EXPECT_EQ(overlap(Pass::kForward, 10, 1, 1), 1);
  EXPECT_EQ(overlap(Pass::kForward, 1000, 8192, 1), 1);
  EXPECT_EQ(overlap(Pass::kForward, 1000, 1, 2), 1);
  EXPECT_EQ(overlap(Pass::kForward, 1000, 1, 1, true), 2);
  EXPECT_EQ(overlap(Pass::kBackward, 1000, 1, 1), 2);
  EXPECT_EQ(overlap(Pass::kBackward, 50, 1, 1), 1);
}

TEST(Tuning, ABackwardPassThatOverlapsTakesHardlyMoreMemory) {
  using namespace lstm_detail;
  std::mt19937 random(5);
  const auto draw = [&](int bits) {
    return static_cast<int64_t>(8 + random() % (2U << random() % bits));
  };
  int overlapped = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const LstmConfig config{draw(10),      draw(10),
                            2 + trial % 4, LstmConfig::Direction::kForward,
                            true,          trial % 3 == 0 ? draw(8) : 0};
    const DType dtype = kFloatTypes.at(trial % 7 % 3);
    const int64_t steps = 100 + draw(12);
    const int64_t batch = draw(7) - 7;
    const auto view = [&](int64_t width) {
      return TensorView(nullptr, dtype, Device::cpu(), {steps, batch, width});
    };
    const TensorView weights = view(0);
    LstmBackwardArgs args{
        {config, view(config.input_size)},
        view(config.projection_size > 0 ? config.projection_size : config.hidden_size),
        view(lstm_reserve_width(config))};
    args.weight_grads = {&weights, 1};
    const Context context{.device = Device::cpu()};
    const auto problem =
        Problem::of(Check("test", context).as_query(), args.inputs, CellKind::kLstm);
    const Config chosen = lstm_detail::choose_config(problem, Pass::kBackward, {kH100, true});
    overlapped += chosen.overlap > 1 ? 1 : 0;
    EXPECT_LE(workspace(context, args, CellKind::kLstm, chosen),
              workspace(context, args, CellKind::kLstm, Config{.folds = chosen.folds}) + (3 << 20))
        << "trial " << trial << ": " << chosen;
  }
  EXPECT_GT(overlapped, 200);
}

TEST(Tuning, ABackwardPassHoldsNoMoreThanACopyOfItsWeights) {
  using namespace lstm_detail;
  for (int trial = 0; trial < 72; ++trial) {
    const int64_t units = std::array{700, 1024, 2048}.at(trial % 3);
    const LstmConfig config{
        std::array<int64_t, 3>{40, units, 2 * units}.at(trial / 3 % 3), units, 1 + trial / 9 % 2,
        trial / 18 % 2 == 0 ? LstmConfig::Direction::kForward : LstmConfig::Direction::kBoth};
    const DType dtype = trial < 36 ? DType::kFloat16 : DType::kFloat32;
    const auto view = [&](int64_t width) {
      return TensorView(nullptr, dtype, Device::cpu(), {4, 1, width});
    };
    const TensorView weights = view(0);
    LstmBackwardArgs args{{config, view(config.input_size)},
                          view(units * (1 + trial / 18 % 2)),
                          view(lstm_reserve_width(config))};
    args.weight_grads = {&weights, 1};
    EXPECT_LE(lstm_backward_workspace({.device = Device::cpu()}, args),
              lstm_weights_size(config) * size_of(dtype) + (6 << 20))
        << "trial " << trial;
  }
}

TEST(Tuning, HalvesTheBackwardPassOfOneWideLayerWithANarrowInput) {
  using namespace lstm_detail;
  const auto window = [](int inputs, int directions = 1, Pass pass = Pass::kBackward) {
    Problem problem = lstm_problem(DType::kFloat16, 64, 384, directions);
    problem.inputs = inputs;
    return lstm_detail::choose_config(problem, pass, {kH100}).window;
  };
  EXPECT_EQ(window(40), 125);
  EXPECT_EQ(window(384), 0);
  EXPECT_EQ(window(40, 2), 0);
  EXPECT_EQ(window(40, 1, Pass::kForward), 0);
}

TEST(Tuning, BlocksThatWaitForEachOtherFitAPartOfTheCard) {
  using namespace lstm_detail;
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
  using namespace lstm_detail;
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

TEST(Tuning, ChoosesANormKernelThatFitsTheCardAndCoversTheRow) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 3600; ++trial) {
    const auto draw = [&](int count) { return static_cast<int>(random() % count); };
    const DeviceFacts& card = kCards.at(trial % kCards.size());
    const int vector_width = std::array{1, 4, 8}.at(draw(3));
    const norms::Problem problem{
        draw(2) == 0,      false,
        1 + draw(100'000), int64_t{vector_width} * (1 + draw(1 << draw(20))),
        vector_width,      2 + 2 * draw(6)};
    const norms::Config config = norms::choose_config(problem, card, draw(2) == 0);
    SCOPED_TRACE(concat("trial ", trial, ": ", config));
    if (config.kernel == norms::Config::Kernel::kGeneral) {
      // A row takes at most one block of each multiprocessor, and a Jetson has few.
      EXPECT_GT(problem.width, std::min(200'000, 2'500 * card.multiprocessors));
      continue;
    }
    EXPECT_GE(config.blocks * config.row_threads * config.columns, problem.width);
    EXPECT_LE(config.threads, norms::kMaxThreads);
    if (config.is_direct()) {
      EXPECT_TRUE(!problem.backward && problem.vector_width > 1 && config.blocks == 1);
      EXPECT_NE(config.columns, norms::kUsualColumns);
      EXPECT_GE(int64_t{config.teams} * config.threads / config.row_threads, problem.rows);
    } else if (config.columns == norms::kMoreColumns) {
      EXPECT_TRUE(!problem.backward && problem.vector_width == 1 && config.row_threads >= 32);
    } else if (!problem.backward) {
      EXPECT_EQ(config.columns, norms::kUsualColumns);
    }
    EXPECT_EQ(config.threads % 32, 0);
    EXPECT_LT(config.shared_bytes, card.shared_bytes_per_block);
    EXPECT_TRUE(config.blocks == 1 || config.is_clustered() ||
                config.teams * config.blocks <= card.multiprocessors);
  }
}

TEST(Tuning, SumsANormsColumnsOnlyIfNothingThatItReadsIsOverwritten) {
  std::array<float, 6> memory{};
  const auto rows = [&](int at) {
    return norms::Rows{&memory.at(at), 64, 1, DType::kFloat32, true};
  };
  const auto sums_columns = [&](int input_grad, int weight_grad) {
    norms::Backward problem{{Norm::kLayer, 64, 64, rows(0), {}, &memory[1], &memory[2]}, rows(3)};
    problem.input_grad = rows(input_grad);
    problem.weight_grad = rows(weight_grad);
    return norms::choose_config(norms::problem_of(problem), kH100, false).sums_columns;
  };
  EXPECT_TRUE(sums_columns(4, 5));
  for (const int matrix : {0, 3}) EXPECT_FALSE(sums_columns(matrix, 5));
  for (const int statistic : {1, 2}) EXPECT_FALSE(sums_columns(4, statistic));
}

}  // namespace
}  // namespace hotlayers::testing
