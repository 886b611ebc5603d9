#include <algorithm>
#include <cstring>

#include "ops/stack/copies.h"

namespace hotlayers::stacking {
namespace {

/// About what a thread takes of a tensor at a time.
constexpr int64_t kChunkBytes = 1 << 14;

/// A copy of a known size is one move, and not a call.
template <size_t kBytes = 0>
void copy_runs(const Copies& copies, int64_t tensor, int64_t first, int64_t end) {
  const Layout& layout = copies.layout;
  std::byte* separate = copies.separate[tensor];
  std::byte* stacked = copies.stacked + tensor * layout.pitch;
  for (int64_t run = first; run < end; ++run) {
    const Layout::Offsets offsets = layout.offsets_of(run);
    std::byte* from = separate + offsets.separate;
    std::byte* to = stacked + offsets.stacked;
    if (copies.way == Copies::Way::kUnstack) std::swap(from, to);
    std::memcpy(to, from, kBytes > 0 ? kBytes : layout.run);
  }
}

}  // namespace

void copy_cpu(const Copies& copies) {
  const int64_t run = copies.layout.run;
  const int64_t runs = copies.layout.runs();
  const int64_t tensors = std::ssize(copies.separate);
  const int64_t at_once = ceil_div(kChunkBytes, run);
  auto* copy = copy_runs<>;
  if (run == 2) copy = copy_runs<2>;
  if (run == 4) copy = copy_runs<4>;
#pragma omp parallel for collapse(2) if (tensors * runs * run > 4 * kChunkBytes)
  for (int64_t first = 0; first < runs; first += at_once) {
    for (int64_t tensor = 0; tensor < tensors; ++tensor) {
      copy(copies, tensor, first, std::min(first + at_once, runs));
    }
  }
}

}  // namespace hotlayers::stacking
