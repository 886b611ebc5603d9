#include "ops/sparse_conv/tuning.h"

#include "cards.h"
#include "core/tuning_cache.h"
#include "harness.h"
#include "ops/conv2d/tuning.h"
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
