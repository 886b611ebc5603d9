// Which narrow layers find their weight gradients in one kernel, and how it splits their rows.

#include "harness.h"
#include "lstm_problems.h"
#include "ops/lstm/fused_weight_grads.h"

namespace hotlayers::testing {
namespace {

using namespace lstm_detail;

TEST(LstmFusedGrads, EverySplitHasRowsAndTheirSumsTakeLittleMemory) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    Problem problem = lstm_problem(DType::kFloat16, 1, draw_size(random, 7), 1 + trial % 2);
    problem.inputs = draw_size(random, 8);
    const int64_t rows = draw_size(random, 22);
    const FusedGradsPlan plan(problem, 0, rows);
    SCOPED_TRACE(concat("trial ", trial));
    EXPECT_EQ(ceil_div(rows, int64_t{plan.split_rows}), plan.splits);
    EXPECT_LE(plan.partial_bytes(), (2 << 20) + rows * plan.directions * plan.gates);
  }
}

TEST(LstmFusedGrads, TakesOnlyAPaddedBatchWithoutAProjectionOrFloat64) {
  const auto pays = [](const auto& change) {
    Problem problem = lstm_problem(DType::kFloat32, 4, 16, 1);
    change(problem);
    return FusedGradsPlan::pays(problem, 0);
  };
  EXPECT_TRUE(pays([](Problem&) {}));
  EXPECT_FALSE(pays([](Problem& problem) { problem.is_packed = true; }));
  EXPECT_FALSE(pays([](Problem& problem) { problem.projects = true; }));
  EXPECT_FALSE(pays([](Problem& problem) { problem.dtype = DType::kFloat64; }));
}

TEST(LstmFusedGrads, TakesOnlyOutputsWhoseRowsAreAlignedAndEvenlySpaced) {
  const auto takes = [](const Sequences& outputs, const int32_t* lengths = nullptr) {
    return are_evenly_spaced({{lstm_problem(DType::kFloat16, 4, 16, 1), {lengths}}, outputs});
  };
  alignas(16) std::array<int32_t, 2> memory{};
  EXPECT_TRUE(takes({memory.data(), 96, 24, 1, 16}));
  EXPECT_FALSE(takes({memory.data(), 96, 24, 1, 16}, memory.data()));
  EXPECT_FALSE(takes({&memory[1], 96, 24, 1, 16}));
  EXPECT_FALSE(takes({memory.data(), 16, 48, 1, 16}));
  EXPECT_FALSE(takes({memory.data(), 128, 32, 2, 16}));
  EXPECT_FALSE(takes({memory.data(), 68, 17, 1, 16}));
  EXPECT_FALSE(takes({memory.data(), 96, 24, 1, 13}));
  EXPECT_FALSE(takes({memory.data(), int64_t{4} << 31, int64_t{1} << 31, 1, 16}));
}

}  // namespace
}  // namespace hotlayers::testing
