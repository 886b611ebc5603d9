// The memory of a pass follows from its sizes and the card's facts, so this needs no GPU.

#include <cmath>
#include <set>

#include "cards.h"
#include "harness.h"
#include "lstm_problems.h"
#include "ops/lstm/backward_buffers.h"
#include "ops/lstm/forward_loop.h"
#include "ops/lstm/memory_budget.h"
#include "ops/lstm/passes.h"
#include "ops/lstm/reserve_choice.h"
#include "ops/lstm/single_step.h"

namespace hotlayers::testing {
namespace {

using namespace lstm_detail;

constexpr Context kOnACard{.device = Device::any_cuda()};

/// A projection has half the units.
enum Layer { kLstm, kGru, kProjected };
enum Math { kHalf, kTf32, kExact };

struct TrainingStep {
  Layer layer;
  Math math;
  int steps, batch, inputs, units, layers = 1, directions = 1;
  /// Beyond the input and the weights, with torch 2.11 on Hopper.
  int64_t torch_peak = 0;

  Problem problem() const {
    return {.dtype = math == kHalf ? DType::kFloat16 : DType::kFloat32,
            .steps = steps,
            .batch = batch,
            .layers = layers,
            .directions = directions,
            .inputs = inputs,
            .units = units,
            .outputs = layer == kProjected ? units / 2 : units,
            .has_bias = true,
            .projects = layer == kProjected,
            .is_gru = layer == kGru};
  }

  friend std::ostream& operator<<(std::ostream& out, const TrainingStep& step) {
    return out << "layer " << step.layer << ", math " << step.math << ", "
               << Dims{step.steps, step.batch,  step.inputs,
                       step.units, step.layers, step.directions};
  }

  Target target() const { return {kH100, math == kTf32}; }
  Config fastest() const { return choose_config(problem(), Pass::kBackward, target()); }
  Config chosen() const { return choose_backward_loop(kOnACard, problem(), target()).config; }

  int64_t workspace(const Config& config) const {
    return static_cast<int64_t>(
        measure<BackwardBuffers>(kOnACard, problem(), LoopChoice{config, target()}, true));
  }

  /// With the output, the reserve, and the gradients of the input and the weights.
  int64_t peak(const Problem& sizes, int64_t workspace) const {
    const int64_t row = sizes.reserve_width(layers) + int64_t{directions} * sizes.outputs + inputs;
    return workspace + (sizes.rows() * row + weights_size(sizes)) * size_of(sizes.dtype);
  }
};

TEST(LstmMemory, TrainingPeaksNoHigherThanTorchWasMeasuredTo) {
  const std::vector<TrainingStep> measured{
      {kLstm, kExact, 8, 256, 128, 256, 2, 1, 70'273'536},
      {kProjected, kHalf, 500, 8, 40, 1536, 1, 1, 169'449'536},
      {kProjected, kExact, 8, 256, 256, 256, 1, 2, 96'750'080},
      {kGru, kTf32, 8, 32, 40, 512, 1, 1, 21'598'976},
      {kLstm, kTf32, 8, 128, 384, 384, 1, 1, 41'629'184},
      {kGru, kTf32, 8, 128, 40, 384, 1, 1, 31'672'832},
      {kLstm, kTf32, 500, 8, 256, 512, 1, 1, 115'475'008},
      {kLstm, kExact, 32, 128, 192, 384, 1, 1, 94'123'520},
      {kLstm, kExact, 500, 32, 40, 256, 1, 1, 182'899'456},
      {kGru, kExact, 128, 32, 40, 768, 1, 1, 164'465'408},
      {kGru, kTf32, 32, 256, 40, 1024, 1, 1, 415'984'128},
      {kGru, kHalf, 128, 32, 40, 768, 2, 1, 153'086'720},
      {kLstm, kExact, 500, 1, 40, 384, 2, 1, 43'409'312},
      {kLstm, kExact, 32, 256, 128, 256, 3, 1, 250'636'800},
      {kLstm, kTf32, 32, 128, 512, 1024, 1, 2, 589'366'784},
      {kProjected, kTf32, 128, 256, 768, 768, 1, 1, 1'509'321'216},
      {kProjected, kExact, 500, 8, 1536, 1536, 2, 1, 731'988'544},
      {kProjected, kExact, 500, 128, 128, 128, 2, 1, 693'315'072},
      {kLstm, kExact, 500, 8, 128, 640, 2, 1, 220'185'152},
      {kLstm, kExact, 1000, 4, 128, 768, 2, 1, 268'067'360},
  };
  for (const TrainingStep& step : measured) {
    SCOPED_TRACE(concat("torch took ", step.torch_peak, ": ", step.chosen()));
    const int64_t budget = backward_budget(step.problem());
    EXPECT_LE(step.workspace(step.chosen()), budget);
    EXPECT_LE(budget, step.torch_peak - step.peak(step.problem(), 0));
  }
}

TEST(LstmMemory, TheFastestConfigGivesWayOnlyToOneThatKeepsTheBudget) {
  std::mt19937 random(6);
  int replaced = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    const TrainingStep step{static_cast<Layer>(trial % 3), static_cast<Math>(trial / 3 % 3),
                            draw_size(random, 10),         draw_size(random, 10),
                            draw_size(random, 9),          100 + draw_size(random, 11),
                            draw_size(random, 2),          trial % 4 == 0 ? 2 : 1};
    const Config chosen = step.chosen();
    if (concat(chosen) == concat(step.fastest())) continue;
    SCOPED_TRACE(concat("trial ", trial, ": ", chosen));
    ++replaced;
    EXPECT_GT(step.workspace(step.fastest()), backward_budget(step.problem()));
    EXPECT_LE(step.workspace(chosen), backward_budget(step.problem()));
  }
  EXPECT_GT(replaced, 30);
}

TEST(LstmMemory, AStackThatRunsOneWayGoesBackInWindowsIfItMust) {
  EXPECT_EQ((TrainingStep{kLstm, kTf32, 500, 64, 8, 320, 2}.chosen().window), 250);
  EXPECT_EQ((TrainingStep{kLstm, kTf32, 500, 64, 320, 320, 1}.chosen().window), 0);
  // At this width cuDNN takes far more.
  EXPECT_EQ((TrainingStep{kLstm, kHalf, 365, 256, 32, 128}.chosen().window), 0);
}

TEST(LstmMemory, OnlyALayerThatRunsOneWayAndAloneIsCutIntoMoreWindows) {
  const auto windows_offered = [](int directions, int overlap, Pass pass = Pass::kBackward) {
    Problem problem = lstm_problem(DType::kFloat16, 1, 128, directions);
    problem.steps = 1000;
    problem.layers = overlap;
    std::set<std::string> offered;
    choose_config(problem, pass, {kH100}, [&](const Config& config) {
      if (config.overlap == overlap && config.window > 0) offered.insert(concat(config));
      return false;
    });
    for (const Plan& plan : candidate_plans(problem, pass, {kH100})) {
      offered.erase(concat(plan));
    }
    return offered.size();
  };
  EXPECT_GT(windows_offered(1, 1), 0);
  EXPECT_EQ(windows_offered(2, 1), 0);
  EXPECT_EQ(windows_offered(1, 2), 0);
  EXPECT_EQ(windows_offered(1, 1, Pass::kForward), 0);
}

TEST(LstmMemory, AProjectionWiderThanHalfTheUnitsAddsOnlyItsWeightsToTheBudget) {
  const auto beside_weights = [](int outputs) {
    Problem problem = TrainingStep{kProjected, kHalf, 100, 8, 40, 512}.problem();
    problem.outputs = outputs;
    return backward_budget(problem) - weights_size(problem) * size_of(problem.dtype);
  };
  EXPECT_LT(beside_weights(128), beside_weights(256));
  EXPECT_EQ(beside_weights(504), beside_weights(256));
}

TEST(LstmMemory, TheBudgetOutweighsAFasterLoopUnlessCudnnWouldWin) {
  const TrainingStep step{kProjected, kHalf, 500, 1, 8, 2048};
  ASSERT_TRUE(step.fastest().folds);
  EXPECT_EQ(step.chosen().stepper, Stepper::kCooperative);

  const Problem large = TrainingStep{kLstm, kExact, 500, 256, 8, 4096}.problem();
  const auto is_slow = [](const Config& config) { return config.columns == kMaxColumns; };
  EXPECT_EQ(choose_config(large, Pass::kBackward, {kH100}, is_slow).stepper, Stepper::kGemm);
}

/// Wide layers with narrow inputs leave least room, so they are drawn most often.
TrainingStep draw_wide_step(std::mt19937& random, int trial) {
  const int units = 128 * (2 + draw_size(random, 5));
  return {static_cast<Layer>(trial % 3),
          static_cast<Math>(trial / 3 % 3),
          1 + draw_size(random, 9),
          draw_size(random, 9),
          trial % 7 == 0 ? draw_size(random, 13) : draw_size(random, 8),
          units,
          trial % 5 == 0 ? 2 + trial % 2 : 1,
          trial % 8 == 0 ? 2 : 1};
}

TEST(LstmMemory, EveryBackwardPassKeepsItsBudget) {
  std::mt19937 random(8);
  for (int trial = 0; trial < 60000; ++trial) {
    const TrainingStep step = draw_wide_step(random, trial);
    EXPECT_LE(step.workspace(step.chosen()), backward_budget(step.problem()))
        << step << ": " << step.chosen();
  }
}

/// Sequence i, counted from 1, has steps / i^`fall` steps.
class PackedBatch {
 public:
  PackedBatch(const Problem& padded, double fall) : problem_(padded) {
    for (int i = 1; i <= padded.batch; ++i) {
      lengths_.push_back(std::max(static_cast<int>(padded.steps / std::pow(i, fall)), 1));
      problem_.packed_rows += lengths_.back();
    }
    problem_.is_packed = true;
    problem_.packed_lengths = Integers(lengths_);
  }

  const Problem& problem() const { return problem_; }

 private:
  Problem problem_;
  std::vector<int32_t> lengths_;
};

TEST(LstmMemory, APackedBatchsWindowsShareOutItsRowsUnlessLayersOverlap) {
  const PackedBatch batch(TrainingStep{kLstm, kHalf, 8, 8, 8, 8, 2}.problem(), 1);
  const auto windows = [&](int overlap) {
    Arena arena;
    const TimeLoop loop(arena, kOnACard, batch.problem(), Pass::kBackward,
                        {{.overlap = overlap, .window = 4}});
    std::string all;
    for (const auto [first, end, rows] : loop.windows()) all += concat(Dims{first, end, rows});
    return all;
  };
  // The lengths are 8, 4, 2, 2, 1, 1, 1 and 1.
  EXPECT_EQ(windows(1), "[0, 2, 12][2, 8, 8]");
  EXPECT_EQ(windows(2), "[0, 4, 16][4, 8, 4]");
}

TEST(LstmMemory, APackedBatchPeaksNoHigherThanTorchWasMeasuredTo) {
  const std::vector<std::pair<TrainingStep, double>> measured{
      {{kLstm, kHalf, 300, 128, 8, 1024, 1, 1, 769'368'576}, 0},
      {{kLstm, kHalf, 1000, 32, 449, 896, 1, 1, 180'686'396}, 0.6},
      {{kLstm, kTf32, 500, 32, 8, 1536, 1, 1, 878'350'848}, 0},
      {{kLstm, kExact, 2000, 32, 160, 160, 1, 1, 378'856'960}, 0},
      {{kLstm, kExact, 1000, 256, 40, 50, 1, 1, 459'555'520}, 0},
      {{kGru, kExact, 400, 128, 256, 50, 1, 1, 195'637'536}, 0},
      {{kGru, kTf32, 256, 32, 2560, 1280, 1, 1, 254'056'960}, 0.6},
      {{kProjected, kExact, 500, 128, 128, 128, 1, 1, 371'954'176}, 0},
  };
  for (const auto& [step, fall] : measured) {
    const PackedBatch batch(step.problem(), fall);
    const Problem& problem = batch.problem();
    const LoopChoice choice = choose_backward_loop(kOnACard, problem, step.target());
    SCOPED_TRACE(concat(step, ": ", choice.config));
    EXPECT_LE(measure<BackwardBuffers>(kOnACard, problem, choice, true), backward_budget(problem));
    EXPECT_LE(step.peak(problem, backward_budget(problem)), step.torch_peak);
  }
}

TEST(LstmMemory, ALayerThatCannotReachTorchsPeakComesAsNearAsItCan) {
  for (const TrainingStep& step : {TrainingStep{kLstm, kTf32, 2000, 32, 1792, 896, 2},
                                   TrainingStep{kLstm, kTf32, 1000, 1024, 10, 10}}) {
    const PackedBatch batch(step.problem(), 0);
    EXPECT_GT(choose_backward_loop(kOnACard, batch.problem(), step.target()).config.window, 0)
        << step;
  }
}

TEST(LstmMemory, APackedBatchKeepsItsBudget) {
  std::mt19937 random(10);
  int cut = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const int units = 8 * draw_size(random, 7);
    const TrainingStep step{static_cast<Layer>(trial % 3),
                            static_cast<Math>(trial / 3 % 3),
                            16 + draw_size(random, 9),
                            draw_size(random, 10),
                            draw_size(random, 9),
                            24 + units,
                            1 + trial % 5 / 3,
                            trial % 8 == 0 ? 2 : 1};
    const PackedBatch batch(step.problem(), trial % 4 * 0.25);
    const LoopChoice choice = choose_backward_loop(kOnACard, batch.problem(), step.target());
    cut += choice.config.window > 0 && step.units <= 128 ? 1 : 0;
    EXPECT_LE(measure<BackwardBuffers>(kOnACard, batch.problem(), choice, true),
              backward_budget(batch.problem()))
        << step << ", fall " << trial % 4 << ": " << choice.config;
  }
  EXPECT_GT(cut, 20);
}

/// With the reserve that lstm_reserve_width_for would give it.
Problem with_its_reserve(const Problem& problem, const Target& target) {
  return must_recompute_gates(kOnACard, problem, target) ? problem.with_recomputed_gates()
                                                         : problem;
}

int64_t backward_bytes(const Problem& problem, const Target& target) {
  const LoopChoice choice = choose_backward_loop(kOnACard, problem, target);
  return static_cast<int64_t>(measure<BackwardBuffers>(kOnACard, problem, choice, true));
}

TEST(LstmMemory, WithoutItsGatesAPackedBatchPeaksNoHigherThanTorchWasMeasuredTo) {
  const std::vector<std::pair<TrainingStep, double>> measured{
      {{kLstm, kExact, 1000, 256, 8, 8, 2, 1, 131'867'648}, 0},
      {{kGru, kTf32, 1000, 1024, 1, 9, 2, 2, 1'439'679'448}, 0},
      {{kLstm, kExact, 400, 4096, 3, 10, 3, 1, 1'398'163'456}, 0},
      {{kGru, kExact, 50, 1024, 128, 12, 2, 1, 104'643'776}, 0},
      {{kGru, kExact, 1000, 1024, 16, 17, 2, 1, 1'129'050'132}, 0},
      {{kGru, kExact, 1500, 256, 20, 20, 2, 1, 155'901'888}, 0.3},
      {{kLstm, kHalf, 200, 256, 100, 25, 2, 1, 68'586'136}, 0},
      {{kLstm, kHalf, 400, 1024, 33, 33, 5, 1, 953'423'104}, 0},
      {{kLstm, kTf32, 200, 1024, 300, 50, 2, 1, 1'009'142'528}, 0},
      {{kLstm, kExact, 2000, 256, 1, 64, 2, 1, 1'725'913'600}, 0},
      {{kLstm, kExact, 50, 1024, 1352, 121, 2, 1, 889'443'248}, 0},
      {{kLstm, kExact, 2, 1024, 1352, 256, 2, 1, 103'956'992}, 0},
      {{kLstm, kTf32, 2000, 32, 193, 384, 2, 1, 1'362'754'048}, 0},
      {{kLstm, kTf32, 500, 16, 2048, 768, 2, 1, 551'830'016}, 0},
      {{kLstm, kHalf, 1000, 4, 1, 2048, 1, 1, 206'790'976}, 0},
      {{kLstm, kTf32, 4000, 1, 513, 1024, 2, 1, 355'983'488}, 0.3},
  };
  for (const auto& [step, fall] : measured) {
    SCOPED_TRACE(step);
    const PackedBatch batch(step.problem(), fall);
    const auto peak = [&](const Problem& problem) {
      return step.peak(problem, backward_bytes(problem, step.target()));
    };
    EXPECT_GT(peak(batch.problem()), step.torch_peak);
    EXPECT_LE(peak(with_its_reserve(batch.problem(), step.target())), step.torch_peak);
  }
}

TEST(LstmMemory, FromEightUnitsOnBothPassesKeepBelowCudnn) {
  std::mt19937 random(11);
  constexpr int kTrials = 60000;
  int recomputed = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const TrainingStep step{static_cast<Layer>(trial % 3),
                            static_cast<Math>(trial / 3 % 3),
                            1 + draw_size(random, 13),
                            draw_size(random, 12),
                            draw_size(random, 12),
                            7 + draw_size(random, 11),
                            trial % 5 < 2 ? draw_size(random, 3) : 1,
                            trial % 7 < 2 ? 2 : 1};
    const PackedBatch batch(step.problem(), trial % 4 * 0.25);
    Problem problem = trial % 11 < 7 ? batch.problem() : step.problem();
    problem.has_initial_states = trial % 13 < 4;
    problem = with_its_reserve(problem, step.target());
    recomputed += problem.recomputes_gates ? 1 : 0;
    const ForwardRoom room(kOnACard, problem, step.target(), {}, true);
    EXPECT_LE(static_cast<int64_t>(room.bytes()), room_below_cudnn(problem, Pass::kForward))
        << "trial " << trial << ": " << step;
    EXPECT_LE(backward_bytes(problem, step.target()), room_below_cudnn(problem, Pass::kBackward))
        << "trial " << trial << ": " << step;
  }
  EXPECT_TRUE(recomputed > kTrials / 200 && recomputed < kTrials / 40) << recomputed;
}

TEST(LstmMemory, GatesStayInTheReserveIfLeavingThemOutSavesNothing) {
  // One step has no windows.
  const PackedBatch batch(TrainingStep{kGru, kHalf, 1, 4096, 1352, 256}.problem(), 0);
  Problem problem = batch.problem();
  problem.has_initial_states = true;
  ASSERT_GT(backward_bytes(problem, {kH100}), room_below_cudnn(problem, Pass::kBackward));
  EXPECT_FALSE(must_recompute_gates(kOnACard, problem, {kH100}));
}

TEST(LstmMemory, ABatchThatKeepsItsPaddingIsHeldToTorchsPackedOne) {
  const TrainingStep step{kLstm, kExact, 50, 1024, 8, 17, 1, 1, 54'294'864};
  const auto peak_with = [&](int short_by) {
    std::vector<int32_t> lengths(step.batch, step.steps - short_by);
    const LstmInputs inputs{
        .lengths = ConstTensorView(lengths.data(), DType::kInt32, Device::cpu(), {step.batch}),
        .skip_padding = true};
    const SortedBatch batch(step.problem(), inputs, std::nullopt);
    const Problem problem = with_its_reserve(batch.problem(), step.target());
    return step.peak(problem, backward_bytes(problem, step.target()));
  };
  EXPECT_LE(peak_with(0), step.torch_peak);
  // All but torch's scratch memory and its padded output shrink with the real rows.
  EXPECT_LE(peak_with(12), step.torch_peak * 82 / 100);
}

TEST(LstmMemory, RowsAreEitherGatheredOrHaveTheirGatesRecomputed) {
  Problem problem = TrainingStep{kProjected, kTf32, 1000, 1024, 8, 9, 3}.problem();
  ASSERT_TRUE(must_recompute_gates(kOnACard, problem, {kH100}));
  problem.has_device_lengths = true;
  EXPECT_FALSE(must_recompute_gates(kOnACard, problem, {kH100}));
  EXPECT_FALSE(may_gather(problem.with_recomputed_gates()));
}

TEST(LstmMemory, TrainingHasRoomForASingleStepsPathOnlyWithinTorchsPeak) {
  const auto has_room = [](int steps, int batch, bool is_training) {
    const Problem problem = TrainingStep{kLstm, kHalf, steps, batch, 8, 512}.problem();
    const auto view = [&](int64_t width) {
      return TensorView(nullptr, problem.dtype, Device::cpu(), {steps, batch, width});
    };
    LstmArgs args{{{8, 512}, view(8)}, view(512)};
    if (is_training) args.reserve = view(problem.reserve_width(1));
    const Context context{.device = Device::cpu()};
    return lstm_workspace(context, args) >= single_step_workspace(context, problem);
  };
  EXPECT_TRUE(has_room(2, 8192, false));
  EXPECT_TRUE(has_room(1, 512, true));
  EXPECT_FALSE(has_room(1, 8192, true));
  EXPECT_FALSE(has_room(2, 512, true));
}

TEST(LstmMemory, AForwardPassInTrainingPeaksBelowTorchsBackwardPass) {
  std::mt19937 random(9);
  int replaced = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const TrainingStep step = draw_wide_step(random, trial);
    const Problem problem = step.problem();
    SCOPED_TRACE(step);
    const auto room_for = [&](const Problem& sizes, bool is_training) {
      return ForwardRoom(kOnACard, sizes, step.target(), {}, is_training);
    };
    const auto config_in = [&](const ForwardRoom& room) {
      const LoopChoice choice = room.choose_loop(kOnACard, problem);
      EXPECT_LE(measure<ForwardLoop>(kOnACard, problem, choice), room.bytes());
      return concat(choice.config);
    };
    const std::string fastest = concat(choose_config(problem, Pass::kForward, step.target()));
    EXPECT_EQ(config_in(room_for(problem, false)), fastest);
    const ForwardRoom room = room_for(problem, true);
    replaced += config_in(room) == fastest ? 0 : 1;
    EXPECT_LE(room.bytes(),
              backward_budget(problem) + weights_size(problem) * size_of(problem.dtype));

    Problem smaller = problem;
    int& shrunk = trial % 2 == 0 ? smaller.steps : smaller.batch;
    shrunk = std::max(shrunk - draw_size(random, 6), 1);
    EXPECT_LE(room_for(smaller, true).bytes(), room.bytes());
  }
  EXPECT_GT(replaced, 5);
}

TEST(LstmMemory, AForwardPassThatMayGatherHasRoomForAnyConfig) {
  Problem problem = TrainingStep{kGru, kTf32, 50, 8, 8192, 512, 4}.problem();
  const auto bytes = [&](bool is_training) {
    return ForwardRoom(kOnACard, problem, Target{kH100}, {}, is_training).bytes();
  };
  EXPECT_LT(bytes(true), bytes(false));
  problem.has_device_lengths = true;
  EXPECT_EQ(bytes(true), bytes(false));
}

TEST(LstmMemory, AForwardPassHasRoomForItsStepperWhateverTheBudget) {
  const Problem problem = TrainingStep{kLstm, kHalf, 2, 8192, 8, 512}.problem();
  const size_t stepper = measure<ForwardLoop>(kOnACard, problem, LoopChoice{{}, Target{kH100}});
  ASSERT_GT(stepper, forward_budget(problem));
  EXPECT_EQ(ForwardRoom(kOnACard, problem, Target{kH100}, {}, true).bytes(), stepper);
}

TEST(LstmMemory, InputWeightsAreCutOnlyInTheFirstLayer) {
  const Problem problem = TrainingStep{kGru, kHalf, 2, 1, 8192, 512, 2, 2}.problem();
  constexpr int64_t kColumnBytes = int64_t{2} * kGates * 512 * 2;
  Arena arena;
  EXPECT_EQ(InputWeights(arena, problem).columns, 8192);
  EXPECT_EQ(InputWeights(arena, problem, 3000 * kColumnBytes).columns, 2816);
  EXPECT_EQ(InputWeights(arena, problem, 300 * kColumnBytes).columns, 1024);
}

TEST(LstmMemory, RowsThatAreGatheredStayGatheredAndHaveNoWindows) {
  std::mt19937 random(7);
  int gathered = 0;
  for (int trial = 0; trial < 300; ++trial) {
    Problem problem =
        lstm_problem(DType::kFloat16, 64 + draw_size(random, 10), 128 + draw_size(random, 10), 1);
    problem.inputs = draw_size(random, 8);
    problem.has_device_lengths = true;
    const bool gathers = choose_config(problem, Pass::kBackward, {kH100}).gathers;
    gathered += gathers ? 1 : 0;
    const Config chosen = choose_config(problem, Pass::kBackward, {kH100}, [&](const Config& each) {
      return each.window > 0 && each.gathers != gathers;
    });
    EXPECT_EQ(chosen.gathers, gathers) << "trial " << trial;
  }
  EXPECT_TRUE(gathered > 30 && gathered < 270) << gathered;
}

TEST(LstmMemory, AllThatABudgetDependsOnHasItsOwnCachedChoice) {
  int units = 333;
  const auto check = [&](auto field) {
    Problem problem = lstm_problem(DType::kFloat16, 3, units++, 1);
    for (const bool is_set : {false, true}) {
      problem.*field = is_set;
      const auto fits = [&](const Config& config) { return (config.window > 0) == is_set; };
      EXPECT_TRUE(fits(choose_loop(problem, Pass::kBackward, Target{kH100}, {}, fits).config));
    }
  };
  check(&Problem::has_bias);
  check(&Problem::has_initial_states);
  check(&Problem::recomputes_gates);
  check(&Problem::may_skip_padding);
  check(&Problem::padding_rows);
}

TEST(LstmMemory, ABatchThatWePackHasABudgetForItsPackedCopies) {
  const PackedBatch batch(lstm_problem(DType::kFloat16, 4, 256, 2), 0);
  Problem problem = batch.problem();
  const int64_t plain = backward_budget(problem);
  problem.skips_padding = problem.may_skip_padding = true;
  EXPECT_EQ(backward_budget(problem) - plain, 1000 * (problem.inputs + 2 * 2 * 256) * 2);
  // The input's gradient has that many more rows.
  problem.padding_rows = 1000;
  EXPECT_EQ(backward_budget(problem) - plain, 1000 * 2 * 2 * 256 * 2);
}

TEST(LstmMemory, ABackwardPassThatOverlapsTakesHardlyMoreMemory) {
  std::mt19937 random(5);
  const auto draw = [&](int bits) { return int64_t{7} + draw_size(random, bits); };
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
    const Config chosen = choose_config(problem, Pass::kBackward, {kH100, true});
    const Config alone{.folds = chosen.folds};
    Arena arena;
    // A lean pass is pressed by the budget, which then also decides whether layers overlap.
    if (BackwardBuffers(arena, context, problem, {alone}, true).is_lean) {
      const LoopChoice within = choose_backward_loop(kOnACard, problem, Target{kH100, true});
      EXPECT_LE(measure<BackwardBuffers>(kOnACard, problem, within, true), backward_budget(problem))
          << "trial " << trial << ": " << within.config;
      continue;
    }
    overlapped += chosen.overlap > 1 ? 1 : 0;
    EXPECT_LE(workspace(context, args, CellKind::kLstm, chosen),
              workspace(context, args, CellKind::kLstm, alone) + (3 << 20))
        << "trial " << trial << ": " << chosen;
  }
  EXPECT_GT(overlapped, 200);
}

TEST(LstmMemory, ABackwardPassHoldsNoMoreThanACopyOfItsWeights) {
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

}  // namespace
}  // namespace hotlayers::testing
