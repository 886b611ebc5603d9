#pragma once

#include <hotlayers/context.h>

#include "core/workspace.h"
#include "ops/norm/tuning.h"

namespace hotlayers::norms {

/// These throw InvalidArgument.
Forward check_arguments(const Context& context, const NormArgs& args, bool runs = true);
Backward check_arguments(const Context& context, const NormBackwardArgs& args, bool runs = true);

void run_on_cpu(const Forward& problem);
void run_on_cpu(const Backward& problem);

/// A GPU's workspace. All of it is of the type that the work is done in.
struct Scratch {
  Scratch(Arena& arena, const Problem& problem, const Config& config, bool trains = false);
  Scratch(Arena& arena, const Backward& problem, const Config& config)
      : Scratch(arena, problem, config, problem.trains()) {}

  /// Where the blocks of a row leave their sums for each other.
  int64_t exchange_bytes;
  void* exchange;
  /// [teams][2][width]: each team's share of the weight's and the bias's gradients.
  void* partials;
};

void run_on_gpu(const Context& context, const Forward& problem, const Config& config);
void run_on_gpu(const Context& context, const Backward& problem, const Config& config);

/// The kernels that those choose among, for both passes.
template <class Pass>
void run_portable(const Context& context, const Pass& problem, const Config& config,
                  const Scratch& scratch);
template <class Pass>
void run_on_hopper(const Context& context, const Pass& problem, const Config& config,
                   const Scratch& scratch);
void run_general(const Context& context, const Forward& problem, const Config& config,
                 const Scratch& scratch);
void run_general(const Context& context, const Backward& problem, const Config& config,
                 const Scratch& scratch);

/// The whole of a backward pass that `sums_columns`.
void run_few_rows(const Context& context, const Backward& problem, const Config& config);

/// On sm_90, the second stage of the parameters' gradients starts while the first is ending.
void add_partials_early(const Context& context, const Backward& problem, const Config& config,
                        const Scratch& scratch);

}  // namespace hotlayers::norms
