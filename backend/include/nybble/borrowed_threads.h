#ifndef NYBBLE_BORROWED_THREADS_H_
#define NYBBLE_BORROWED_THREADS_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "nybble/device.h"
#include "nybble/export.h"

namespace nybble {

// Makes a backend that computes on the host use the application's threads. Two pools that each spin
// while they wait would otherwise take the cores from one another.
class NYBBLE_API BorrowedThreads : public Extension {
 public:
  static constexpr std::string_view kName = "nybble.BorrowedThreads";

  // Calls `member(0)` once and `member(1)`, `member(2)` and so on at most once, each on a thread of
  // its own, and returns when they have. It may use fewer threads than were asked for.
  using Team = absl::FunctionRef<void(absl::FunctionRef<void(int number)> member)>;

  // Runs `work` as member 0 of a team of `threads`, and returns its status. The other members help
  // with all that it asks of this backend, and return when it does. Several teams may run at once.
  // `work` must not throw.
  virtual absl::Status Run(int threads, Team team, absl::FunctionRef<absl::Status()> work) = 0;
};

}  // namespace nybble

#endif  // NYBBLE_BORROWED_THREADS_H_
