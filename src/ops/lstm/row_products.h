#pragma once

#include <hotlayers/context.h>
#include <hotlayers/sparse_map.h>

#include <optional>
#include <span>

#include "core/gemm.h"
#include "core/workspace.h"
#include "ops/lstm/correlation.h"
#include "ops/lstm/recurrence.h"

namespace hotlayers::lstm_detail {

/// The products that take all the rows of a window at once.
///
/// cuBLAS must know their number on the host, so it multiplies a padded batch's padding too. If the
/// products *gather*, the device lists the real rows, and each product is a sparse convolution of
/// one tap over that list. It then neither reads nor writes the padding.
class RowProducts {
 public:
  RowProducts(Arena& arena, const Context& context, const Problem& problem, Pass pass,
              bool gathers);

  bool gathers() const { return real_rows_.has_value(); }

  /// Comes before the first product.
  void list_real_rows(const Context& context, const Lengths& lengths) const;

  /// c = a b, for a `batch` of matrices. The rows of a and c are those of the window.
  void multiply(const Context& context, const GemmOperand& a, const GemmOperand& b,
                const GemmOperand& c, int batch = 1) const;

  /// The memory that `correlate` needs for its partial sums.
  size_t partial_bytes(const Context& context, const Correlation& product) const;
  void correlate(const Context& context, const Correlation& product, void* left, void* right,
                 void* result, std::span<std::byte> partials) const;

  /// It may serve any other GEMM between these products.
  std::span<std::byte> gemm_workspace() const { return gemm_workspace_; }

 private:
  Problem problem_;
  std::optional<SparseMap> real_rows_;
  int32_t* first_slots_ = nullptr;
  std::span<std::byte> gemm_workspace_, gather_workspace_;
};

}  // namespace hotlayers::lstm_detail
