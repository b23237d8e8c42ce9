#ifndef NYBBLE_BACKEND_WEIGHT_CACHE_H_
#define NYBBLE_BACKEND_WEIGHT_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/status.h"
#include "nybble/format.h"
#include "nybble/weights.h"

namespace nybble {

// Weights on the device: packed if they have a shape, and otherwise as they were given.
struct CachedWeights {
  Format format;
  std::int64_t bytes;  // Before packing.
  Weights packed = {};
  std::shared_ptr<std::byte> unpacked = nullptr;
  bool has_fixed_shape = false;  // Else the latest use chose the shape of `packed`.
};

// A thread-safe map from names to weights. Entries are freed outside the lock, since freeing can
// wait for the device, and a call that has found one keeps it alive.
class WeightCache {
 public:
  using Entry = std::shared_ptr<const CachedWeights>;
  using Entries = std::map<std::string, Entry, std::less<>>;

  absl::StatusOr<Entry> Find(std::string_view name) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(name);
    if (found == entries_.end()) return Missing(name);
    return found->second;
  }

  std::size_t size() const {
    const std::lock_guard lock(mutex_);
    return entries_.size();
  }

  // Allocates nothing, so it cannot fail halfway.
  void Insert(Entries added) {
    const std::lock_guard lock(mutex_);
    entries_.merge(added);
    for (auto& [name, entry] : added) entries_.find(name)->second.swap(entry);
  }

  // Does nothing if another thread has changed the entry meanwhile.
  void Replace(std::string_view name, const Entry& expected, Entry entry) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(name);
    if (found != entries_.end() && found->second == expected) found->second.swap(entry);
  }

  absl::Status Remove(std::string_view name) {
    Entries::node_type removed;
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(name);
    if (found == entries_.end()) return Missing(name);
    removed = entries_.extract(found);
    return absl::OkStatus();
  }

  void Clear() {
    Entries removed;
    const std::lock_guard lock(mutex_);
    removed.swap(entries_);
  }

 private:
  static absl::Status Missing(std::string_view name) {
    return NotFound("no weights named \"%s\" are loaded", name);
  }

  mutable std::mutex mutex_;
  Entries entries_;
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_WEIGHT_CACHE_H_
