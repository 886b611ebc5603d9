#pragma once

#include <hotlayers/sparse_map.h>

#include <optional>

#include "views.h"

namespace hotlayers::bindings {

SparseSites sites_of(const Tensor& indices, const std::optional<Tensor>& count,
                     bool sorted = false);

SparseMap map_of(const Tensor& storage, const SparseMapShape& shape);

/// A SparseStatus as an int32 tensor on the device of `like`.
Tensor new_status(const Tensor& like);
SparseStatus* status_of(const Tensor& status);

}  // namespace hotlayers::bindings
