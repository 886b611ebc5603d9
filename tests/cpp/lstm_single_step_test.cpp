#include <hotlayers/lstm.h>

#include <cmath>

#include "lstm_harness.h"
#include "ops/lstm/single_step.h"

namespace hotlayers::testing {
namespace {

class LstmSingleStep : public OnBackends {
 protected:
  LstmCase one_step(const LstmConfig& config, int batch, CellKind cell = CellKind::kLstm) {
    LstmCase each(config, 1, batch, random_, cell);
    each.lengths.assign(batch, 1);
    return each;
  }

  static bool is_taken(const LstmArgs& args, CellKind cell = CellKind::kLstm) {
    const Check check("test", context());
    const auto problem = lstm_detail::Problem::of(check, args.inputs, cell);
    return is_single_step(context(), problem, args,
                          check_weights(check, "", problem, args.inputs.weights));
  }
};

TEST_P(LstmSingleStep, MatchesThePlainEquationsAndLeavesWhatTheBackwardPassNeeds) {
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random_);
  };
  const auto context_with = [&](size_t bytes) { return context(bytes); };
  for (int trial = 0; trial < 48; ++trial) {
    const CellKind cell = trial < 24 ? CellKind::kLstm : CellKind::kGru;
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    // Every other round of the types has sizes that are no multiple of 8.
    const auto size = [&](int most) {
      return int64_t{8} * draw(1, most) + trial / 4 % 2 * draw(0, 7);
    };
    const LstmCase each = one_step({.input_size = size(40),
                                    .hidden_size = size(trial % 3 == 0 ? 36 : 4),
                                    .layers = draw(1, 3),
                                    .bias = draw(0, 1) == 1},
                                   draw(1, 22), cell);
    SCOPED_TRACE(concat("trial ", trial));
    LstmCall call(each, device(), dtype);
    call.forward.inputs.lengths.reset();
    call.backward.inputs.lengths.reset();
    // A small card packs the weights of a larger batch.
    ASSERT_TRUE(is_taken(call.forward, cell) || (device().is_cuda() && each.batch > 16));
    const LstmResults actual = call.run(context_with);
    // With lengths, it takes the loop over time.
    for (const LstmResults& expected :
         {plain_lstm(each), LstmCall(each, device(), DType::kFloat64).run(context_with)}) {
      for (const auto& [name, values] : expected) {
        EXPECT_LE(relative_error(actual.at(name), values), 4 * tolerance(dtype)) << name;
      }
    }
  }
}

TEST_P(LstmSingleStep, TakesAnyMixOfWideWeightsAndStates) {
  for (int trial = 0; trial < 32; ++trial) {
    const auto has = [&](int bit) { return (trial >> bit) % 2 == 1; };
    const CellKind cell = has(0) ? CellKind::kGru : CellKind::kLstm;
    const LstmCase each = one_step({has(1) ? 264 : 261, has(1) ? 40 : 35, 2}, 6, cell);
    const LstmCall narrow(each, device(), DType::kBFloat16);
    const LstmCall wide(each, device(), DType::kFloat32);
    const LstmCall& results = has(2) ? wide : narrow;
    LstmArgs args = results.forward;
    args.inputs = (has(3) ? wide : narrow).forward.inputs;
    args.inputs.weights = (has(4) ? wide : narrow).forward.inputs.weights;
    args.inputs.input = narrow.forward.inputs.input;
    args.output = narrow.forward.output;
    args.reserve.reset();
    const auto run = [&] {
      lstm_detail::run(context(lstm_detail::workspace(context(), args, cell)), args, cell);
      return std::pair(results.read("final_hidden"), narrow.read("output"));
    };
    args.inputs.lengths.reset();
    ASSERT_TRUE(is_taken(args, cell));
    const auto actual = run();
    args.inputs.lengths = narrow.forward.inputs.lengths;
    const auto expected = run();
    EXPECT_LE(relative_error(actual.first, expected.first), tolerance(DType::kBFloat16)) << trial;
    EXPECT_LE(relative_error(actual.second, expected.second), tolerance(DType::kBFloat16)) << trial;
  }
}

TEST_P(LstmSingleStep, RoundsWideFactorsButNotAWideState) {
  for (const int size : {8, 5}) {
    LstmCase each = one_step({.input_size = size, .hidden_size = size, .bias = false}, 3);
    for (double& value : each.values.at("initial_cell")) value *= 1.001;
    const Values expected = plain_lstm(each).at("final_cell");
    // Rounding to bfloat16 takes this back.
    for (const char* name : {"weights", "initial_hidden"}) {
      for (double& value : each.values.at(name)) value *= 1.001;
    }
    const LstmCall narrow(each, device(), DType::kBFloat16);
    const LstmCall wide(each, device(), DType::kFloat32);
    LstmArgs args{wide.forward.inputs, narrow.forward.output, wide.forward.final_hidden,
                  wide.forward.final_cell};
    args.inputs.input = narrow.forward.inputs.input;
    args.inputs.lengths.reset();
    lstm(context(lstm_workspace(context(), args)), args);
    EXPECT_LE(relative_error(wide.read("final_cell"), expected), tolerance(DType::kFloat32));
  }
}

TEST_P(LstmSingleStep, FillsThePaddingOfTheReserve) {
  LstmCall call(one_step({5, 3, 2}, 2), device(), DType::kFloat32);
  call.forward.inputs.lengths.reset();
  lstm(context(lstm_workspace(context(), call.forward)), call.forward);
  for (const double value : call.read("reserve")) EXPECT_FALSE(std::isnan(value));
}

TEST_P(LstmSingleStep, OnAGpuPacksWhatNeitherCublasNorOneKernelSuits) {
  LstmCall few(one_step({5, 12}, 3), device(), DType::kFloat16);
  LstmCall many(one_step({5, 100}, 2000), device(), DType::kFloat16);
  few.forward.final_hidden = few.view("initial_hidden");
  for (LstmCall* call : {&few, &many}) {
    call->forward.inputs.lengths.reset();
    EXPECT_EQ(is_taken(call->forward), !device().is_cuda());
  }
}

TEST_P(LstmSingleStep, IsRightWhereverItsResultsLie) {
  const LstmCase each = one_step({16, 16, 2}, 3);
  const LstmResults expected = plain_lstm(each);
  const auto expect_right = [&](const std::string& hidden, const std::string& cell,
                                const std::string& output, bool is_single) {
    const LstmCall call(each, device(), DType::kFloat32);
    LstmArgs args{call.forward.inputs, call.view(output), call.view(hidden), call.view(cell)};
    args.inputs.lengths.reset();
    EXPECT_EQ(is_taken(args), is_single) << hidden << ", " << cell << ", " << output;
    lstm(context(lstm_workspace(context(), args)), args);
    for (const auto& [name, place] :
         {std::pair("final_hidden", hidden), {"final_cell", cell}, {"output", output}}) {
      EXPECT_LE(relative_error(call.read(place), expected.at(name)), tolerance(DType::kFloat32));
    }
  };
  expect_right("initial_hidden", "initial_cell", "output", true);
  expect_right("final_hidden", "initial_cell", "output", true);
  expect_right("initial_cell", "initial_hidden", "output", false);
  expect_right("final_hidden", "final_cell", "input", false);
}

TEST_P(LstmSingleStep, LeavesOtherCallsToTheLoopOverTime) {
  const auto takes = [&](const LstmConfig& config, const auto& change, int steps = 1) {
    const LstmCall call({config, steps, 3, random_}, device(), DType::kFloat16);
    LstmArgs args = call.forward;
    args.inputs.lengths.reset();
    change(args, call);
    return is_taken(args);
  };
  const auto as_it_is = [](auto&, auto&) {};
  const LstmConfig plain{8, 16};
  EXPECT_TRUE(takes(plain, as_it_is));
  EXPECT_FALSE(takes(plain, as_it_is, 2));
  for (const LstmConfig& config : {LstmConfig{8, 16, 1, LstmConfig::Direction::kBoth},
                                   {.input_size = 8, .hidden_size = 16, .projection_size = 8}}) {
    EXPECT_FALSE(takes(config, as_it_is));
  }
  EXPECT_FALSE(takes(plain, [](auto& args, auto& call) { args.inputs = call.forward.inputs; }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto&) { args.inputs.dropout = 0.5; }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto&) { args.inputs.initial_hidden.reset(); }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto&) { args.inputs.initial_cell.reset(); }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto&) { args.final_hidden.reset(); }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto&) { args.inputs.input.strides[1] = 0; }));
  // A state of another type would overwrite its neighbours before they are read.
  const Tensor wide(device(), DType::kFloat32, {1, 3, 16});
  EXPECT_FALSE(takes(plain, [&](auto& args, auto&) {
    args.final_cell = wide.view();
    args.inputs.initial_cell->data = wide.view().data;
  }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto&) { args.inputs.initial_cell->strides[1] = 0; }));
}

HOTLAYERS_ON_BACKENDS(LstmSingleStep);

}  // namespace
}  // namespace hotlayers::testing
