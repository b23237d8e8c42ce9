#ifndef NYBBLE_BACKEND_STREAM_STATE_H_
#define NYBBLE_BACKEND_STREAM_STATE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "backend/fork_guard.h"
#include "backend/kept_failure.h"
#include "nybble/device.h"
#include "nybble/stream.h"
#include "nybble/weights.h"

namespace nybble {

// Shared between a `Stream` and its backend, whose `Synchronize` may come from another thread.
struct Stream::State {
  State(std::shared_ptr<Device> device, std::unique_ptr<Queue> queue);
  ~State();

  // These need `mutex`.
  bool IsCapturing() const;
  absl::Status RefuseDuringCapture(std::string_view what) const;
  absl::Status GrowScratch(std::int64_t bytes);
  absl::Status Enqueue(const Operation& operation, const Scratch& operation_scratch);

  const std::shared_ptr<Device> device;
  const std::unique_ptr<Queue> queue;
  const ForkGuard fork_guard;
  // What the destructor's wait found, for the next wait on the backend or on one of its events.
  const std::shared_ptr<KeptFailure> last_failure = std::make_shared<KeptFailure>();

  // The thread that began Nybble's capture, if one is under way.
  std::atomic<std::thread::id> capturing_thread;

  std::mutex mutex;  // Guards `queue` and what follows.
  Scratch scratch;
  // Any graph, the application's too, may still use these.
  std::vector<std::shared_ptr<const void>> captured_scratch;
  std::vector<Weights> captured_weights;  // Of the capture under way.
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_STREAM_STATE_H_
