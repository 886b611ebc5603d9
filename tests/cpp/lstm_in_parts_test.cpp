// A pass that takes its steps, its weights or its gates in parts gives the same results.

#include <hotlayers/gru.h>

#include <cmath>

#include "lstm_fixture.h"
#include "lstm_problems.h"
#include "ops/lstm/backward_buffers.h"

namespace hotlayers::testing {
namespace {

using enum LstmConfig::Direction;
using lstm_detail::Config;

using LstmInParts = LstmFixture;

TEST_P(LstmInParts, LayersThatOverlapGiveWhatTheyDoInTurn) {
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

TEST_P(LstmInParts, ABackwardPassInWindowsGivesWhatAWholeOneDoes) {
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

TEST_P(LstmInParts, RecomputedGatesGiveWhatKeptOnesDo) {
  for (int trial = 0; trial < 240; ++trial) {
    LstmCase each = random_case(trial % 3 == 0 ? CellKind::kGru : CellKind::kLstm);
    // A single step has its own path, and a longest sequence may end early.
    if (trial % 13 == 0) each = LstmCase(each.config, 1, 1, random_, each.cell);
    for (double& length : each.lengths) length = std::floor(length / (trial % 7 == 0 ? 2 : 1));
    each.dropout = trial % 11 < 4 ? 0.25 : 0;
    if (trial % 5 == 0) each = each.packed();
    each.skips_padding = trial % 5 > 2;
    const LstmResults expected = run(each, DType::kFloat64);
    each.recomputes_gates = true;
    each.spoil_padding();
    const auto draw_config = [&] {
      Config config{.folds = each.config.projection_size > 0 && random_() % 2 == 0};
      config.window = static_cast<int>(random_() % 4);
      const bool may_overlap = each.config.direction != kBoth && each.config.layers > 1;
      if (config.window > 0 && may_overlap && random_() % 2 == 0) config.overlap = 2;
      return config;
    };
    const Config forward = draw_config();
    const Config backward = draw_config();
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    SCOPED_TRACE(concat("trial ", trial, ": ", forward, "; ", backward));
    expect_close(run(each, dtype, {forward, backward}), expected, 4 * tolerance(dtype));
  }
}

TEST_P(LstmInParts, GatesRecomputedInChunksAreTheKeptOnesAtScale) {
  for (int trial = 0; trial < 6; ++trial) {
    const LstmConfig config{5, 9, 2, trial < 5 ? kBoth : kForward, true, trial % 3 == 2 ? 4 : 0};
    LstmCase each(config, 30, 1200, random_, trial % 3 == 1 ? CellKind::kGru : CellKind::kLstm);
    each.dropout = 0.25;
    if (trial == 1) each = each.packed();
    each.skips_padding = trial == 3;
    const LstmResults expected = run(each, DType::kFloat64);
    each.recomputes_gates = true;
    const Config plain{.folds = trial == 2, .window = trial % 2 * 13};
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, DType::kFloat64, {plain, plain}), expected, tolerance(DType::kFloat64));
  }
}

TEST_P(LstmInParts, ANarrowLayersWeightGradientsAreRightInEveryTileAndSplit) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU finds them together";
  constexpr std::array kTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat32};
  const auto size = [&](int bits) { return int64_t{8} * draw_size(random_, bits); };
  for (int trial = 0; trial < 52; ++trial) {
    // The last ones have so many products that they take large tiles.
    const bool is_large = trial >= 48;
    LstmConfig config{72, 104, 1, static_cast<LstmConfig::Direction>(trial % 3), trial % 7 != 0};
    if (!is_large) {
      // Lengths, or a last layer whose units need padding, leave the gradients to cuBLAS.
      config.input_size = size(5) - trial % 2;
      config.hidden_size = size(4) - (trial % 11 == 0 ? 3 : 0);
      config.layers = 1 + trial % 5 / 3;
    }
    LstmCase each(config, 5, is_large ? 6000 : draw_size(random_, 7) + 1, random_,
                  trial % 5 == 1 ? CellKind::kGru : CellKind::kLstm);
    each.dropout = trial % 9 < 3 ? 0.25 : 0;
    each.gives_lengths = trial % 13 == 0;
    if (!each.gives_lengths) each.lengths.assign(each.batch, each.steps);
    const LstmResults expected = exact(each);
    each.recomputes_gates = trial % 5 == 2;
    const bool is_cut = !is_large && (config.direction != kBoth || each.recomputes_gates);
    const bool allow_tf32 = trial % 4 == 3;
    const DType dtype = kTypes.at(trial % 4);
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(
        run(each, dtype, {Config{}, Config{.window = is_cut ? trial / 4 % 4 : 0}, allow_tf32}),
        expected, 4 * tolerance(allow_tf32 ? DType::kFloat16 : dtype));
  }
}

TEST_P(LstmInParts, ANarrowLayersWeightGradientsAreRightWhereverItsOutputLies) {
  LstmCase each({8, 16}, 3, 4, random_);
  each.lengths.assign(4, 3);
  each.gives_lengths = false;
  const Values expected = exact(each).at("weights_grad");
  const Tensor room(device(), DType::kFloat16, {1024});
  // The rows have gaps, come batch first, have strided units, or are out of line in either way.
  const std::vector<std::pair<Dims, int>> layouts{
      {{96, 24, 1}, 0}, {{16, 48, 1}, 0}, {{128, 32, 2}, 0}, {{68, 17, 1}, 0}, {{64, 16, 1}, 1}};
  for (const auto& [strides, first] : layouts) {
    LstmCall call(each, device(), DType::kFloat16);
    call.forward.output.data = lstm_detail::advance(room.view().data, first, DType::kFloat16);
    call.forward.output.strides = strides;
    call.backward.output = call.forward.output;
    const LstmResults results = call.run([&](size_t bytes) { return context(bytes); });
    EXPECT_LE(relative_error(results.at("weights_grad"), expected), 4 * tolerance(DType::kFloat16))
        << strides;
  }
}

TEST_P(LstmInParts, WeightGradientsInPiecesAreTheWholeOnesAtScale) {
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
    each.recomputes_gates = trial < 3 || trial == 7;
    const DType dtype = trial == 1 ? DType::kFloat32 : DType::kFloat16;
    // Chunks add up their gradients, so they take them whole.
    const Config alone{.window = trial == 0 ? 2 : 0, .gathers = trial % 3 == 0 && trial > 0};
    SCOPED_TRACE(concat("trial ", trial));
    expect_close(run(each, dtype, {alone, alone}), exact(each), 4 * tolerance(dtype));
  }
}

TEST_P(LstmInParts, AnInputGradientInPiecesIsTheWholeOneAtScale) {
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

TEST_P(LstmInParts, DeepProductsInPartsGiveWhatWholeOnesDoAtScale) {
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

TEST_P(LstmInParts, OnlyALargeCallOnAGpuIsAdvisedToLeaveOutItsGates) {
  const auto widths = [&](int64_t batch, bool has_lengths) {
    LstmInputs inputs{{16, 9, 3}, {nullptr, DType::kFloat32, device(), {1000, batch, 16}}};
    if (has_lengths) inputs.lengths = ConstTensorView(nullptr, DType::kInt32, device(), {batch});
    const GruInputs gru{{16, 9, 5}, inputs.input, {}, {}, inputs.lengths};
    inputs.config.projection_size = 4;
    return std::pair(lstm_reserve_width_for(context(), inputs),
                     gru_reserve_width_for(context(), gru));
  };
  // Each layer keeps 16 cells, and 64 gates or none. All but the last keep their outputs.
  const std::pair<int64_t, int64_t> whole{3 * 80 + 2 * 8, 5 * 80 + 4 * 16};
  const std::pair<int64_t, int64_t> narrow{3 * 16 + 2 * 8, 5 * 16 + 4 * 16};
  EXPECT_EQ(widths(4, false), whole);
  EXPECT_EQ(widths(1024, false), device().is_cuda() ? narrow : whole);
  // Its products gather, which saves more time.
  EXPECT_EQ(widths(1024, true), whole);
}

HOTLAYERS_ON_BACKENDS(LstmInParts);

}  // namespace
}  // namespace hotlayers::testing
