#pragma once

#include "harness.h"
#include "lstm_harness.h"

namespace hotlayers::testing {

class LstmFixture : public OnBackends {
 protected:
  LstmResults run(const LstmCase& each, DType dtype, const LstmChoices& choices = {}) {
    return LstmCall(each, device(), dtype)
        .run([&](size_t bytes) { return context(bytes); }, choices);
  }

  /// The CPU backend in float64 on a padded batch, which the first two tests check.
  static LstmResults exact(LstmCase each) {
    each.is_packed = each.skips_padding = each.recomputes_gates = false;
    std::vector<std::byte> workspace;
    return LstmCall(each, Device::cpu(), DType::kFloat64).run([&](size_t bytes) {
      workspace.resize(bytes);
      return Context{.device = Device::cpu(), .workspace = workspace};
    });
  }

  static void expect_close(const LstmResults& actual, const LstmResults& expected, double limit) {
    for (const auto& [name, values] : expected) {
      EXPECT_LE(relative_error(actual.at(name), values), limit) << name;
    }
  }

  LstmCase random_case(CellKind cell) {
    const auto draw = [&](int least, int most) {
      return std::uniform_int_distribution(least, most)(random_);
    };
    const LstmConfig config{
        .input_size = draw(3, 17),
        .hidden_size = draw(6, 40),
        .layers = draw(1, 3),
        .direction = static_cast<LstmConfig::Direction>(draw(0, 2)),
        .bias = draw(0, 1) == 1,
        .projection_size = draw(0, 2) == 0 && cell == CellKind::kLstm ? draw(5, 20) : 0};
    const int steps = draw(1, 6);
    return {config, steps, draw(2, 9), random_, cell};
  }
};

}  // namespace hotlayers::testing
