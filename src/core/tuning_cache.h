#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace hotlayers {

/// The autotuner's winners, for the life of the process. Keys put sizes in buckets, which bounds
/// its growth.
template <class Key, class Config>
class TuningCache {
 public:
  std::optional<Config> find(const Key& key) const {
    const std::scoped_lock lock(mutex_);
    const auto entry = winners_.find(key);
    return entry == winners_.end() ? std::nullopt : std::optional(entry->second);
  }

  /// The first winner stays, so threads that tuned at once go on with the same kernel.
  Config insert(const Key& key, const Config& winner) {
    const std::scoped_lock lock(mutex_);
    return winners_.try_emplace(key, winner).first->second;
  }

 private:
  mutable std::mutex mutex_;
  std::map<Key, Config> winners_;
};

}  // namespace hotlayers
