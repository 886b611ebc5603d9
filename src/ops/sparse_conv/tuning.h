#pragma once

#include <hotlayers/sparse_conv.h>

#include <compare>
#include <vector>

#include "core/device.h"
#include "gpu/gather_gemm/config.h"

namespace hotlayers::sparse {

/// What the choice of a kernel depends on.
struct ConvProblem {
  int64_t rows;
  int taps;
  int input_channels, output_channels;
  DType dtype;
  bool allow_tf32 = false;
  bool portable = false;

  static ConvProblem of(const Context& context, const SparseConvArgs& args);
  auto operator<=>(const ConvProblem&) const = default;
};

std::ostream& operator<<(std::ostream& out, const ConvProblem& problem);

/// Every config that can run the problem on the device.
std::vector<gpu::GemmConfig> candidate_configs(const ConvProblem& problem,
                                               const DeviceFacts& device);

/// The shipped rules.
gpu::GemmConfig choose_config(const ConvProblem& problem, const DeviceFacts& device);

}  // namespace hotlayers::sparse
