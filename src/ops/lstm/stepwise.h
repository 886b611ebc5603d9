#pragma once

#include <hotlayers/context.h>

#include <optional>
#include <span>

#include "core/workspace.h"
#include "ops/lstm/steps.h"
#include "ops/lstm/stepwise_plan.h"

namespace hotlayers::lstm_detail {

/// A loop in which every step multiplies all the sequences together, by the config's Stepper.
class Stepwise {
 public:
  /// The forward pass takes the same memory for every stepper.
  Stepwise(Arena& arena, const Context& context, const Problem& problem, Pass pass,
           const Config& config, const std::optional<Target>& target);

  void run(const Context& context, Recurrence layer) const;

 private:
  void forward_by_gemms(const Context& context, const Recurrence& layer) const;
  void backward_by_gemms(const Context& context, const Recurrence& layer) const;

  Pass pass_;
  Config config_;
  std::optional<CooperativePlan> cooperative_;
  /// See backward_step_parts.
  int parts_ = 1;
  StepBuffers buffers_{};
  std::span<std::byte> gemm_workspace_;
};

/// Both take the `first` step of a pass, and all the others.
void cooperative_steps(const Context& context, const Step& first, Pass pass,
                       const CooperativePlan& plan);
HOTLAYERS_HOPPER_ONLY void fused_steps(const Context& context, const Step& first, Pass pass,
                                       FusedTile tile);

}  // namespace hotlayers::lstm_detail
