#pragma once

#include <hotlayers/context.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "core/workspace.h"
#include "ops/lstm/folded_projection.h"
#include "ops/lstm/loop_choice.h"
#include "ops/lstm/recurrence.h"
#include "ops/lstm/row_products.h"
#include "ops/lstm/stepwise.h"

namespace hotlayers::lstm_detail {

/// The steps from `first` to before `end`.
struct Window {
  int first, end;
  int64_t rows;
};

/// Windows of whole steps, each with about the rows that so many `steps` have on average.
std::vector<Window> cut_by_rows(const Problem& problem, int steps);

/// Runs one pass's loops over time, by a persistent kernel or step by step.
class TimeLoop {
 public:
  TimeLoop(Arena& arena, const Context& context, const Problem& whole, Pass pass,
           const LoopChoice& choice);

  /// Enough for the forward pass of this problem or a smaller one, by the `forced` config and by
  /// any that the rules could choose.
  static size_t most_forward_bytes(const Context& context, const Problem& problem,
                                   const std::optional<Target>& target,
                                   const std::optional<Config>& forced);

  const Config& config() const { return config_; }
  /// The products before and after the loop must come from these, as the config has them.
  const RowProducts& products() const { return products_; }

  /// Cuts this loop's own memory again, and all that was taken after it. The loop needs none of its
  /// own after a layer's last window.
  Arena idle_memory() const { return idle_memory_; }

  /// They follow each other in time, and there is at least one.
  const std::vector<Window>& windows() const { return windows_; }
  int64_t most_window_rows() const { return std::ranges::max(windows_, {}, &Window::rows).rows; }

  /// Takes a stack of layers through time, each a window behind the one before it. `enter` sees
  /// each window before its loop, and `leave` after it.
  void run(const Context& context, const Wave& stack, const std::function<void(Recurrence&)>& enter,
           const std::function<void(const Recurrence&)>& leave = nullptr) const;

 private:
  void run_wave(const Context& context, const Wave& wave) const;
  void loop(const Context& context, const Wave& wave) const;

  Pass pass_;
  Config config_;
  std::vector<Window> windows_;
  RowProducts products_;
  Arena idle_memory_;
  std::optional<FoldedProjection> folded_;
  std::optional<Plan> persistent_;
  std::byte* ring_ = nullptr;
  std::optional<Stepwise> stepwise_;
};

/// The persistent kernels, one function for each scope.
void recur_in_warps(const Context& context, const Wave& wave, const Plan& plan);
HOTLAYERS_HOPPER_ONLY void recur_in_cluster_warps(const Context& context, const Wave& wave,
                                                  const Plan& plan);
void recur_in_blocks(const Context& context, const Wave& wave, const Plan& plan);
HOTLAYERS_HOPPER_ONLY void recur_in_clusters(const Context& context, const Wave& wave,
                                             const Plan& plan);
void recur_in_grid(const Context& context, const Wave& wave, const Plan& plan, std::byte* ring);

}  // namespace hotlayers::lstm_detail
