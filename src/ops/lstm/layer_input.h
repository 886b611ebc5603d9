#pragma once

#include <hotlayers/lstm.h>

#include "ops/lstm/packing.h"
#include "ops/lstm/row_products.h"

// What a window of layer `index` reads, in either pass.

namespace hotlayers::lstm_detail {

struct LayerInputs {
  const Context& context;
  const LstmInputs& inputs;
  const Problem& whole;
  const RowProducts& products;

  /// Gives [rows][padded inputs]. Past the first layer they come from all the `outputs` of the one
  /// below. They lie in `copy` if they need dropout, another layout, or zeros in place of padding
  /// that a product would read.
  void* rows_of(int index, const Recurrence& window, void* outputs, void* copy) const;

  /// Gives the window's gates the share of such `rows`.
  void multiply(int index, const Recurrence& window, void* rows, const InputWeights& weights) const;
};

}  // namespace hotlayers::lstm_detail
