#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/common.h"

namespace hotlayers {

/// Cuts buffers from a workspace. Without one it only measures, so the code that lays out an
/// operator's scratch memory also gives its size.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  Arena() = default;
  explicit Arena(std::span<std::byte> workspace)
      : base_(workspace.data() + -reinterpret_cast<uintptr_t>(workspace.data()) % kAlignment) {}

  template <class T = std::byte>
  T* take(int64_t count) {
    std::byte* buffer = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(buffer);
  }

  std::span<std::byte> take_span(size_t bytes) {
    return {take(static_cast<int64_t>(bytes)), bytes};
  }

  /// A copy of an arena cuts the same memory again, for buffers that are used at another time. This
  /// leaves room for what such a `copy` has taken.
  void cover(const Arena& copy) { used_ = std::max(used_, copy.used_); }

  /// Allows for a workspace at any address.
  size_t bytes_needed() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  std::byte* base_ = nullptr;
  size_t used_ = 0;
};

/// The workspace that `Scratch(arena, args...)` takes.
template <class Scratch, class... Args>
size_t measure(const Args&... args) {
  Arena arena;
  [[maybe_unused]] const Scratch scratch(arena, args...);
  return arena.bytes_needed();
}

}  // namespace hotlayers
