#include <hotlayers/lstm.h>

#include <cmath>

#include "lstm_harness.h"
#include "ops/lstm/single_step.h"

namespace hotlayers::testing {
namespace {

using lstm_detail::StepConfig;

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
    const auto weights = check_weights(check, "", problem, args.inputs.weights);
    return plan_single_step(context(), problem, args, weights).has_value();
  }

  /// It allows TF32 for the staged kernel alone.
  void run_with(const StepConfig& config, const LstmArgs& args, CellKind cell) {
    const Check check("test", context());
    const auto problem = lstm_detail::Problem::of(check, args.inputs, cell);
    Context roomy = context(single_step_workspace(context(), problem));
    roomy.allow_tf32 = config.is_staged;
    run_single_step(roomy, problem, args, check_weights(check, "", problem, args.inputs.weights),
                    config);
  }

  static StepConfig config_of(int trial, DType dtype) {
    if (!device().is_cuda()) return {};
    if (trial >= 40 && dtype != DType::kFloat64) return {.is_staged = true};
    return {(1 << trial % 5) / 2};
  }

  /// One config for each way to multiply.
  static std::vector<StepConfig> ways() {
    if (!device().is_cuda()) return {{}};
    return {{}, {.groups = 1}, {.is_staged = true}};
  }

  int draw(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }

  /// Its sizes are multiples of 8 unless they `are_odd`.
  LstmCase random_step(CellKind cell, bool are_odd, int most_sequences) {
    const auto size = [&](int most) {
      return int64_t{8} * draw(1, most) + (are_odd ? draw(-7, 7) : 0);
    };
    const LstmConfig config{
        .input_size = size(40),
        .hidden_size = 8 + size(draw(0, 2) == 0 ? 20 : 3),
        .layers = draw(1, 3),
        .direction = static_cast<LstmConfig::Direction>(draw(0, 2)),
        .bias = draw(0, 1) == 1,
        .projection_size = cell == CellKind::kLstm && draw(0, 1) == 1 ? 8 + size(4) : 0};
    LstmCase each(config, 1, draw(1, most_sequences), random_, cell);
    each.dropout = draw(0, 2) == 0 ? 0.25 : 0;
    return each;
  }

  /// The loop over time in float64.
  LstmResults by_the_loop(const LstmCase& each) {
    return LstmCall(each, device(), DType::kFloat64)
        .run([&](size_t bytes) { return context(bytes); }, {lstm_detail::Config{}});
  }
};

TEST_P(LstmSingleStep, MatchesThePlainEquationsAndLeavesWhatTheBackwardPassNeeds) {
  for (int trial = 0; trial < 96; ++trial) {
    const CellKind cell = trial < 64 ? CellKind::kLstm : CellKind::kGru;
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    LstmCase each = random_step(cell, trial / 4 % 2 == 1, 22);
    each.recomputes_gates = trial % 5 == 0;
    SCOPED_TRACE(concat("trial ", trial));
    const LstmCall call(each, device(), dtype);
    ASSERT_TRUE(is_taken(call.forward, cell));
    const LstmResults actual = call.run([&](size_t bytes) { return context(bytes); });
    for (const LstmResults& expected :
         {each.dropout == 0 ? plain_lstm(each) : LstmResults{}, by_the_loop(each)}) {
      for (const auto& [name, values] : expected) {
        EXPECT_LE(relative_error(actual.at(name), values), 4 * tolerance(dtype)) << name;
      }
    }
  }
}

TEST_P(LstmSingleStep, EveryConfigIsRightWithAStateInPlaceOrAbsent) {
  for (int trial = 0; trial < 72; ++trial) {
    const CellKind cell = trial % 3 == 0 ? CellKind::kGru : CellKind::kLstm;
    const DType dtype = kFloatTypes.at(trial % kFloatTypes.size());
    const StepConfig config = config_of(trial, dtype);
    const DType precision = config.is_staged && dtype == DType::kFloat32 ? DType::kFloat16 : dtype;
    const bool has_state = draw(0, 2) > 0;
    LstmCase each = random_step(cell, draw(0, 1) == 1, device().is_cuda() ? 300 : 9);
    if (!has_state) {
      std::ranges::fill(each.values.at("initial_hidden"), 0);
      std::ranges::fill(each.values.at("initial_cell"), 0);
    }
    const LstmCall call(each, device(), dtype);
    LstmArgs args{call.forward.inputs, call.forward.output, call.view("initial_hidden")};
    if (cell == CellKind::kLstm) args.final_cell = call.view("initial_cell");
    if (!has_state) args.inputs.initial_hidden = args.inputs.initial_cell = std::nullopt;
    run_with(config, args, cell);
    for (const auto& [name, values] : by_the_loop(each)) {
      if (name.ends_with("grad")) continue;
      const std::string place = name == "output" ? name : "initial" + name.substr(5);
      EXPECT_LE(relative_error(call.read(place), values), 4 * tolerance(precision))
          << name << " in trial " << trial;
    }
  }
}

TEST_P(LstmSingleStep, ReadsRowsWithAnyStride) {
  for (const int64_t stride : {0, 16, 19}) {
    LstmCase each = one_step({8, 16}, 40);
    Values spread(size_t{40} * 19, NAN);
    for (int i = 0; i < 40 * 8; ++i) {
      double& value = each.values.at("input")[i];
      if (stride == 0) value = each.values.at("input")[i % 8];
      spread[i / 8 * stride + i % 8] = value;
    }
    const Tensor input(device(), DType::kFloat32, {std::ssize(spread)}, spread);
    LstmCall call(each, device(), DType::kFloat32);
    call.forward.inputs.input.data = input.view().data;
    call.forward.inputs.input.strides[1] = stride;
    ASSERT_TRUE(is_taken(call.forward));
    for (const StepConfig& config : ways()) {
      run_with(config, call.forward, each.cell);
      EXPECT_LE(relative_error(call.read("output"), plain_lstm(each).at("output")),
                tolerance(DType::kFloat32));
    }
  }
}

TEST_P(LstmSingleStep, LaterBlocksReadAStateAsItWasBeforeItsUpdateInPlace) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has blocks";
  const LstmCase each = one_step({8, 512}, 3000);
  const Values expected = by_the_loop(each).at("final_hidden");
  for (const StepConfig& config : ways()) {
    const LstmCall call(each, device(), DType::kFloat16);
    run_with(config, {call.forward.inputs, call.forward.output, call.view("initial_hidden")},
             each.cell);
    EXPECT_LE(relative_error(call.read("initial_hidden"), expected),
              4 * tolerance(DType::kFloat16));
  }
}

TEST_P(LstmSingleStep, TakesAnyStrideAlongTheLastAxis) {
  for (int trial = 0; trial < 24; ++trial) {
    const CellKind cell = trial % 3 == 0 ? CellKind::kGru : CellKind::kLstm;
    const LstmCase each = random_step(cell, trial % 5 == 0, 40);
    const LstmCall call(each, device(), DType::kFloat32);
    std::map<std::string, Tensor> tensors;
    // Every other element is NaN.
    const auto spread = [&](const std::string& name) {
      TensorView view = call.view(name);
      Values values;
      for (const double value : call.read(name)) values.insert(values.end(), {value, NAN});
      const Dims shape{std::ssize(values)};
      view.data =
          tensors.try_emplace(name, device(), view.dtype, shape, values).first->second.view().data;
      for (int axis = 0; axis < view.shape.size(); ++axis) view.strides[axis] *= 2;
      return view;
    };
    LstmArgs args{call.forward.inputs, spread("output"), spread("final_hidden")};
    args.inputs.input = spread("input");
    args.inputs.initial_hidden = spread("initial_hidden");
    if (cell == CellKind::kLstm) args.inputs.initial_cell = spread("initial_cell");
    const ConstTensorView weights = spread("weights");
    if (trial % 2 == 0) args.inputs.weights = {&weights, 1};
    ASSERT_TRUE(is_taken(args, cell));
    if (trial % 4 == 1) {
      run_with({}, args, cell);
    } else {
      lstm_detail::run(context(lstm_detail::workspace(context(), args, cell)), args, cell);
    }
    const LstmResults expected = by_the_loop(each);
    for (const char* name : {"output", "final_hidden"}) {
      Values actual = tensors.at(name).read();
      std::erase_if(actual, [](double x) { return std::isnan(x); });
      ASSERT_EQ(actual.size(), expected.at(name).size());
      EXPECT_LE(relative_error(actual, expected.at(name)), 4 * tolerance(DType::kFloat32))
          << name << " in trial " << trial;
    }
  }
}

TEST_P(LstmSingleStep, GivesCublasNoWeightsThatItCannotRead) {
  if (!device().is_cuda()) GTEST_SKIP() << "only the GPU has cuBLAS";
  const LstmCall call(one_step({8, 256}, 4000), device(), DType::kFloat32);
  const Check check("test", context());
  const auto problem = lstm_detail::Problem::of(check, call.forward.inputs, CellKind::kLstm);
  const auto takes_cublas = [&](const Dims& strides) {
    auto weights = check_weights(check, "", problem, call.forward.inputs.weights);
    weights[0].recurrent.strides = strides;
    const auto config = plan_single_step(context(), problem, call.forward, weights);
    return config && config->groups == 0 && !config->is_staged;
  };
  EXPECT_TRUE(takes_cublas({256, 1}));
  EXPECT_FALSE(takes_cublas({0, 1}));
  EXPECT_FALSE(takes_cublas({512, 2}));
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
    args.inputs.lengths.reset();
    ASSERT_TRUE(is_taken(args, cell));
    const lstm_detail::Config loop;
    lstm_detail::run(context(lstm_detail::workspace(context(), args, cell, loop)), args, cell,
                     loop);
    const Values hidden = results.read("final_hidden");
    const Values output = narrow.read("output");
    for (const StepConfig& config : ways()) {
      SCOPED_TRACE(concat("trial ", trial, ": ", config.groups, ", ", config.is_staged));
      run_with(config, args, cell);
      EXPECT_LE(relative_error(results.read("final_hidden"), hidden), tolerance(DType::kBFloat16));
      EXPECT_LE(relative_error(narrow.read("output"), output), tolerance(DType::kBFloat16));
    }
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

TEST_P(LstmSingleStep, IsRightIfABatchHasOtherRowsThanOneForEachSequence) {
  LstmCase each = one_step({8, 16, 2}, 4);
  each.lengths = {1, 1, 0, 0};
  LstmCase skipping = each;
  skipping.lengths = {0, 1, 0, 1};
  skipping.skips_padding = true;
  LstmCase longer({8, 16, 2}, 3, 4, random_);
  longer.lengths.assign(4, 1);
  longer.skips_padding = true;
  for (const LstmCase& one : {each.packed(), skipping, longer}) {
    const LstmResults actual =
        LstmCall(one, device(), DType::kFloat64).run([&](size_t bytes) { return context(bytes); });
    for (const auto& [name, values] : by_the_loop(one)) {
      EXPECT_LE(relative_error(actual.at(name), values), tolerance(DType::kFloat64)) << name;
    }
  }
}

TEST_P(LstmSingleStep, TrainsInAWorkspaceThatWasSizedForMoreSteps) {
  const LstmCase each = one_step({8, 64}, 256);
  const LstmCall call(each, device(), DType::kFloat32);
  LstmArgs longer = call.forward;
  longer.inputs.input.shape[0] = longer.output.shape[0] = 2;
  longer.reserve = TensorView(nullptr, DType::kFloat32, device(), {2, 256, 5 * 64});
  const size_t bytes = lstm_workspace(context(), longer);
  lstm(context(bytes), call.forward);
  EXPECT_LE(relative_error(call.read("output"), plain_lstm(each).at("output")),
            tolerance(DType::kFloat32));
}

TEST_P(LstmSingleStep, IsNotPackedToSkipItsPadding) {
  LstmCase each = one_step({8, 16}, 4);
  each.lengths = {0, 1, 0, 0};
  each.skips_padding = true;
  const LstmCall call(each, device(), DType::kFloat32);
  const LstmInputs& inputs = call.forward.inputs;
  const auto problem = lstm_detail::Problem::of(Check("test", context()), inputs, each.cell);
  EXPECT_FALSE(lstm_detail::SortedBatch(problem, inputs, call.forward.reserve).problem().is_packed);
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
  // A state of another type would overwrite its neighbours before they are read.
  const Tensor wide(device(), DType::kFloat32, {1, 3, 16});
  EXPECT_FALSE(takes(plain, [&](auto& args, auto&) {
    args.final_cell = wide.view();
    args.inputs.initial_cell->data = wide.view().data;
  }));
  EXPECT_FALSE(takes(plain, [](auto& args, auto& call) {
    args.final_cell = call.view("initial_cell");
    args.inputs.initial_cell->strides[1] = 0;
  }));
}

HOTLAYERS_ON_BACKENDS(LstmSingleStep);

}  // namespace
}  // namespace hotlayers::testing
