#pragma once

#include <hotlayers/lstm.h>

#include <optional>

#include "ops/lstm/tuning.h"

// The public functions of either cell, with a way for tests and tuning to force a GPU's config. A
// GRU's arguments are an LSTM's with no cell state and no projection.

namespace hotlayers::lstm_detail {

void run(const Context& context, const LstmArgs& args, CellKind cell,
         const std::optional<Config>& forced = {});
void run(const Context& context, const LstmBackwardArgs& args, CellKind cell,
         const std::optional<Config>& forced = {});

size_t workspace(const Context& context, const LstmArgs& args, CellKind cell,
                 const std::optional<Config>& forced = {});
size_t workspace(const Context& context, const LstmBackwardArgs& args, CellKind cell,
                 const std::optional<Config>& forced = {});

int64_t reserve_width_for(const Context& context, const LstmInputs& inputs, CellKind cell);

}  // namespace hotlayers::lstm_detail
