#pragma once

#include <hotlayers/lstm.h>

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "harness.h"
#include "ops/lstm/passes.h"

namespace hotlayers::testing {

using lstm_detail::CellKind;

/// By the names of the arguments.
using LstmResults = std::map<std::string, Values>;

/// Random inputs, lengths and output gradients, which every type holds exactly.
struct LstmCase {
  LstmCase(const LstmConfig& config, int steps, int batch, std::mt19937& random,
           CellKind cell = CellKind::kLstm);

  /// With the longest sequences first. Its values stay padded, and a call packs them.
  LstmCase packed() const;
  /// Puts NaN past each length, in the input and in the output's gradient.
  void spoil_padding();

  LstmConfig config;
  CellKind cell;
  int steps, batch;
  double dropout = 0;
  bool is_packed = false, skips_padding = false, recomputes_gates = false;
  /// Without them, every length must be whole.
  bool gives_lengths = true;
  Values lengths;
  std::map<std::string, Dims> shapes;
  LstmResults values;
};

/// The forward pass without dropout, one sequence at a time.
LstmResults plain_lstm(const LstmCase& each);

struct LstmChoices {
  std::optional<lstm_detail::Config> forward, backward;
  bool allow_tf32 = false;
};

/// A case's tensors on a device, and the arguments that view them.
class LstmCall {
 public:
  LstmCall(const LstmCase& each, Device device, DType dtype);
  LstmCall(const LstmCall&) = delete;
  LstmCall& operator=(const LstmCall&) = delete;

  const TensorView& view(const std::string& name) const { return tensors_.at(name).view(); }
  /// The rows of a packed batch come padded with zeros.
  Values read(const std::string& name) const;

  /// Both passes. `context_with` gives a context with that much workspace.
  LstmResults run(const std::function<Context(size_t)>& context_with,
                  const LstmChoices& choices = {}) const;

  LstmArgs forward;
  LstmBackwardArgs backward;

 private:
  CellKind cell_;
  /// For a packed batch: whether each row of the padded one is among its own.
  std::vector<bool> is_real_;
  std::map<std::string, Tensor> tensors_;
  ConstTensorView weights_;
};

}  // namespace hotlayers::testing
