#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "ops/lstm/dropout.h"

namespace hotlayers::testing {
namespace {

TEST(Philox, GivesThePublishedAnswer) {
  const std::array<uint32_t, 4> expected{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1};
  EXPECT_EQ(lstm_detail::philox(0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E),
            expected);
}

}  // namespace
}  // namespace hotlayers::testing
