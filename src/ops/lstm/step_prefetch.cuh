#pragma once

#include "gpu/async_copy.cuh"
#include "ops/lstm/steps.h"

namespace hotlayers::lstm_detail {

/// Brings an item's rows from device memory into L2, while its product runs.
template <class T>
__device__ void prefetch_rows(const Recurrence& layer, Pass pass, const Item& item) {
  if (!item.is_active()) return;
  gpu::prefetch_l2(static_cast<Gates<T>*>(layer.gates) + item.in_rows);
  if (pass == Pass::kForward) return;
  gpu::prefetch_l2(static_cast<T*>(layer.cells) + item.in_rows);
  if (layer.projects || item.unit >= layer.sequences.units) return;
  gpu::prefetch_l2(&layer.sequences.at<T>(item.position, item.sequence, item.direction, item.unit));
}

}  // namespace hotlayers::lstm_detail
