#pragma once

#include <bit>
#include <cstdint>

#include "core/sites.h"
#include "core/workspace.h"
#include "gpu/runtime.cuh"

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

/// A stable radix sort of (key, index) pairs on their keys' low `bits`, with its buffers.
template <class Key>
class PairSort {
 public:
  PairSort(Arena& arena, int size, int bits);

  /// To be filled before `run`, and in order after it.
  Key* keys() const { return keys_[current_]; }
  int32_t* values() const { return values_[current_]; }
  SortedKeys<Key> sorted() const { return {keys(), values(), static_cast<unsigned>(size_)}; }

  void run(cudaStream_t stream);

 private:
  int size_, bits_;
  Key* keys_[2];
  int32_t* values_[2];
  int current_ = 0;
  size_t cub_bytes_ = 0;
  void* cub_storage_ = nullptr;
};

/// Sorts all of a list's capacity by cell. Rows outside the grid, and then those past the count,
/// come last, with the key `grid.cells`.
template <class Key>
class SiteSort {
 public:
  SiteSort(Arena& arena, const Grid& grid, int capacity)
      : grid_(grid), pairs_(arena, capacity, key_bits(grid)) {}

  /// Reports invalid rows to `status`, which has been reset, unless it is null.
  SortedKeys<Key> run(const SiteList& sites, SparseStatus* status, cudaStream_t stream);

 private:
  Grid grid_;
  PairSort<Key> pairs_;
};

}  // namespace hotlayers::sparse
