#pragma once

#include <bit>
#include <cstdint>

#include "gpu/runtime.cuh"
#include "ops/sparse_map/window.h"

namespace hotlayers::sparse {

/// Calls `body` with the narrowest key that numbers the grid's cells.
template <class Body>
decltype(auto) dispatch_key(const Grid& grid, const Body& body) {
  return grid.cells <= UINT32_MAX ? body(uint32_t{}) : body(uint64_t{});
}

/// A radix sort makes a pass for every eight bits, so it is told how many are in use.
inline int key_bits(const Grid& grid) {
  return std::bit_width(static_cast<uint64_t>(grid.cells) | 1);
}

/// All ones is -1, and also the identity of an unsigned minimum.
inline void reset_status(SparseStatus* status, cudaStream_t stream) {
  gpu::check(cudaMemsetAsync(status, 0xFF, sizeof(SparseStatus), stream));
}

__device__ inline void report_invalid_row(SparseStatus* status, int row) {
  atomicMin(reinterpret_cast<unsigned*>(&status->invalid_row), static_cast<unsigned>(row));
}

}  // namespace hotlayers::sparse
