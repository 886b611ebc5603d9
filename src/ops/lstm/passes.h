#pragma once

#include <hotlayers/lstm.h>

#include <optional>

#include "ops/lstm/tuning.h"

// The public functions, with a way for tests and tuning to force a GPU's config.

namespace hotlayers::recurrent {

void run(const Context& context, const LstmArgs& args, const std::optional<Config>& forced);
void run(const Context& context, const LstmBackwardArgs& args, const std::optional<Config>& forced);

/// The forward pass has one size for all configs.
inline size_t workspace(const Context& context, const LstmArgs& args,
                        const std::optional<Config>&) {
  return lstm_workspace(context, args);
}
size_t workspace(const Context& context, const LstmBackwardArgs& args,
                 const std::optional<Config>& forced);

}  // namespace hotlayers::recurrent
