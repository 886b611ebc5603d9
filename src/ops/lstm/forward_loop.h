#pragma once

#include <hotlayers/context.h>

#include <array>
#include <optional>
#include <vector>

#include "core/workspace.h"
#include "ops/lstm/packing.h"
#include "ops/lstm/time_loop.h"

namespace hotlayers::lstm_detail {

/// The part of a forward pass's workspace whose layout follows from its config.
struct ForwardLoop {
  /// The weights of a layer in flight.
  struct Slot {
    InputWeights input_weights;
    LoopWeights weights;

    Slot(Arena& arena, const Problem& problem)
        : input_weights(arena, problem), weights(arena, problem, Pass::kForward) {}
  };

  ForwardLoop(Arena& arena, const Context& context, const Problem& problem,
              const LoopChoice& choice);

  TimeLoop loop;
  std::vector<Slot> slots;
  /// If the reserve lacks the gates: those of each slot's window, and room for one window's input.
  std::array<void*, kMaxOverlap> gates{};
  void* operands = nullptr;
};

/// The memory that a forward pass sets aside for its ForwardLoop, which serves smaller problems
/// too. That is enough for any config, except in training, where it keeps to the budget. If the
/// reserve lacks the gates, it has room for one config of this problem alone.
class ForwardRoom {
 public:
  ForwardRoom(const Context& context, const Problem& problem, const std::optional<Target>& target,
              const std::optional<Config>& forced, bool is_training);

  size_t bytes() const { return bytes_; }
  /// The fastest that has room.
  LoopChoice choose_loop(const Context& context, const Problem& problem) const;

 private:
  LoopChoice fastest_within(const Context& context, const Problem& problem, size_t bytes) const;

  std::optional<Target> target_;
  std::optional<Config> forced_;
  size_t bytes_ = 0;
  bool holds_any_ = true;
};

}  // namespace hotlayers::lstm_detail
