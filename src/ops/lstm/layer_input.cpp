#include "ops/lstm/layer_input.h"

#include "ops/lstm/dropout.h"
#include "ops/lstm/for_each.h"

namespace hotlayers::lstm_detail {

void* LayerInputs::rows_of(int index, const Recurrence& window, void* outputs, void* copy) const {
  const Lengths& lengths = window.lengths;
  if (index > 0) {
    void* own =
        advance(outputs, int64_t{lengths.skipped_rows} * window.padded_inputs(index), window.dtype);
    if (inputs.dropout == 0) return own;
    for_each(context, window.dtype, Dropout(whole, inputs, index - 1, own, copy).of(window));
    return copy;
  }
  const ConstTensorView input = window.part_of(inputs.input);
  const bool reads_padding =
      lengths.of_sequences != nullptr && !window.is_packed && !products.gathers();
  if (!reads_padding && suits_gemm(window, input)) return const_cast<void*>(input.data);
  Transfers in(Transfers::Way::kIn);
  in.add(rows_transfer(input, copy, lengths));
  for_each(context, window.dtype, in);
  return copy;
}

void LayerInputs::multiply(int index, const Recurrence& window, void* rows,
                           const InputWeights& weights) const {
  const int width = window.padded_inputs(index);
  const int gates = window.directions * window.padded_gates();
  products.multiply(context, {rows, window.rows(), width},
                    GemmOperand{weights.data, gates, width}.transposed(),
                    {window.gates, window.rows(), gates});
}

}  // namespace hotlayers::lstm_detail
