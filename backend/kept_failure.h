#ifndef NYBBLE_BACKEND_KEPT_FAILURE_H_
#define NYBBLE_BACKEND_KEPT_FAILURE_H_

#include <mutex>
#include <utility>

#include "absl/status/status.h"

namespace nybble {

// A deferred failure that nobody has been told of yet. Any thread may use it.
class KeptFailure {
 public:
  // The first one stays.
  void Keep(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    status_.Update(status);
  }

  absl::Status Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(status_, absl::OkStatus());
  }

 private:
  std::mutex mutex_;
  absl::Status status_;
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_KEPT_FAILURE_H_
