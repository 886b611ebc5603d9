#include "ops/sparse_conv/tuning.h"

#include "harness.h"

namespace hotlayers::testing {
namespace {

using gpu::GemmConfig;
using sparse::choose_config;
using sparse::ConvProblem;

const DeviceFacts kH100{"H100", 90, 132, 227 * 1024};
const std::array<DeviceFacts, 4> kCards{{kH100,
                                         {"A100", 80, 108, 163 * 1024},
                                         {"RTX 4090", 89, 128, 99 * 1024},
                                         {"RTX 5090", 120, 170, 99 * 1024}}};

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
      EXPECT_TRUE(config.kernel != GemmConfig::Kernel::kHopper ||
                  (card.architecture == 90 && !problem.portable));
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
  EXPECT_EQ(choice(3'500, 256), "hopper 128x64");
}

}  // namespace
}  // namespace hotlayers::testing
