#include <cub/device/device_radix_sort.cuh>

#include "gpu/sites.cuh"

namespace hotlayers::sparse {
namespace {

template <class Key>
__global__ void compute_keys(const __grid_constant__ Grid grid, SiteList sites,
                             SparseStatus* status, Key* keys, int32_t* rows) {
  const int64_t row = gpu::thread_index();
  if (row >= sites.capacity()) return;
  int64_t key = grid.cells;
  if (row < sites.count()) {
    key = grid.key(sites.load(row));
    if (key == grid.cells && status != nullptr) report_invalid_row(status, row);
  }
  keys[row] = static_cast<Key>(key);
  rows[row] = row;
}

}  // namespace

template <class Key>
PairSort<Key>::PairSort(Arena& arena, int size, int bits)
    : size_(size),
      bits_(bits),
      keys_{arena.take<Key>(size), arena.take<Key>(size)},
      values_{arena.take<int32_t>(size), arena.take<int32_t>(size)} {
  run(nullptr);  // Without storage, CUB only measures.
  cub_storage_ = arena.take(cub_bytes_);
}

template <class Key>
void PairSort<Key>::run(cudaStream_t stream) {
  cub::DoubleBuffer<Key> keys(keys_[current_], keys_[current_ ^ 1]);
  cub::DoubleBuffer<int32_t> values(values_[current_], values_[current_ ^ 1]);
  gpu::check(cub::DeviceRadixSort::SortPairs(cub_storage_, cub_bytes_, keys, values, size_, 0,
                                             bits_, stream));
  current_ ^= keys.selector;
}

template <class Key>
SortedKeys<Key> SiteSort<Key>::run(const SiteList& sites, SparseStatus* status,
                                   cudaStream_t stream) {
  gpu::launch_for_each(compute_keys<Key>, sites.capacity(), stream, grid_, sites, status,
                       pairs_.keys(), pairs_.values());
  if (!sites.sorted()) pairs_.run(stream);
  return pairs_.sorted();
}

template class PairSort<uint32_t>;
template class PairSort<uint64_t>;
template class SiteSort<uint32_t>;
template class SiteSort<uint64_t>;

}  // namespace hotlayers::sparse
