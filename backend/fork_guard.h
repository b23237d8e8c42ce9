#ifndef NYBBLE_BACKEND_FORK_GUARD_H_
#define NYBBLE_BACKEND_FORK_GUARD_H_

#include <pthread.h>

#include <atomic>

#include "absl/status/status.h"
#include "base/status.h"

namespace nybble {

// Tells whether the process has forked since it was made. A child inherits neither its parent's
// threads nor its GPU contexts, so handles from before the fork would hang or crash there.
class ForkGuard {
 public:
  bool HasForked() const { return generation_ != Generation(); }

  absl::Status Check() const {
    if (!HasForked()) return absl::OkStatus();
    return FailedPrecondition("this backend was created before a fork: create one in the child");
  }

 private:
  // A counter, because asking for the process id would cost a system call for each operation.
  static int Generation() {
    static std::atomic<int> generation = 0;
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { ++generation; });
    return generation.load(std::memory_order_relaxed);
  }

  int generation_ = Generation();
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_FORK_GUARD_H_
