#pragma once

#include <hotlayers/error.h>

#include <optional>
#include <string>

#include "views.h"

namespace hotlayers::bindings {

/// Shows tensors as [rows, width] or [width], where a row is the last axes of the input.
class Flattener {
 public:
  Flattener(const char* op, const Tensor& input, int64_t axes) : op_(op), all_(sizes_of(input)) {
    if (axes < 1 || axes > std::ssize(all_)) {
      throw InvalidArgument(std::string(op_) + ": a row has " + std::to_string(axes) +
                            " axes, expected 1 to " + std::to_string(all_.size()));
    }
    row_ = all_.last(axes);
    rows_ = product(all_.first(all_.size() - row_.size()));
  }

  TensorView matrix(const char* name, const Tensor& tensor) {
    check_shape(op_, name, tensor, all_);
    return flat_view_of({op_, name}, tensor, row_.size(), copies_);
  }

  std::optional<TensorView> matrix(const char* name, const Optional& tensor) {
    return tensor ? std::optional(matrix(name, *tensor)) : std::nullopt;
  }

  std::optional<TensorView> vector(const char* name, const Optional& tensor) {
    if (!tensor) return std::nullopt;
    check_shape(op_, name, *tensor, row_);
    const TensorView view = flat_view_of({op_, name}, *tensor, row_.size(), copies_);
    return TensorView(view.data, view.dtype, view.device, {view.shape[1]});
  }

  const char* op() const { return op_; }
  Sizes all() const { return all_; }
  Sizes row() const { return row_; }
  int64_t rows() const { return rows_; }

 private:
  const char* op_;
  Sizes all_, row_;
  int64_t rows_;
  Tensors copies_;
};

}  // namespace hotlayers::bindings
