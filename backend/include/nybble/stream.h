#ifndef NYBBLE_STREAM_H_
#define NYBBLE_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/device.h"
#include "nybble/export.h"
#include "nybble/operation.h"

namespace nybble {

// A shared handle to a point in a stream's work, from `Stream::Record`.
class NYBBLE_API Event {
 public:
  Event() = default;

  // Blocks until the work before the event is done.
  absl::Status Synchronize() const;
  // Waits for two timed events of one backend, and returns the device's time between them.
  absl::StatusOr<double> SecondsSince(const Event& earlier) const;

 private:
  friend class Stream;
  struct State;
  std::shared_ptr<const State> state_;
};

// A shared handle to captured operations, from `Stream::EndCapture`. It keeps their weights and the
// stream's scratch alive, but not the memory that their views borrow. Because it uses that scratch,
// a replay must not run at the same time as other work from the stream that captured it.
class NYBBLE_API Graph {
 public:
  Graph() = default;

 private:
  friend class Stream;
  struct State;
  std::shared_ptr<const State> state_;
};

// Runs operations in order, asynchronously. One thread uses it at a time. It may outlive its
// backend. Its destructor waits for its work, and leaves a failure for the next wait on the backend
// or on one of the stream's events.
class NYBBLE_API Stream {
 public:
  // An empty handle, on which every call fails.
  Stream();
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  // Validates and queues: `stream.Run(Linear{.weights = w, .x = x, .y = y})`. The stream's scratch
  // grows if it has to.
  absl::Status Run(const Operation& operation);
  // The same with the application's scratch: device memory at a multiple of `Buffer::kAlignment`,
  // of at least `ComputeBackend::ScratchBytes`.
  absl::Status Run(const Operation& operation, std::span<std::byte> scratch);

  // Grows the stream's scratch now, to a size or to what an operation needs.
  absl::Status Reserve(std::int64_t scratch_bytes);
  absl::Status Reserve(const Operation& operation);

  // Blocks until all the work is done, and reports a deferred failure.
  absl::Status Synchronize();

  absl::StatusOr<Event> Record(const EventOptions& options = {});
  // Makes later work wait for an event of the same backend. The host does not wait.
  absl::Status Wait(const Event& event);

  // Between these two, operations are recorded and not run. Waits, events, replays and growth of
  // scratch on this stream, and loads and host calls on this thread, are FailedPrecondition.
  absl::Status BeginCapture();
  absl::StatusOr<Graph> EndCapture();
  absl::Status Replay(const Graph& graph);

  // The cudaStream_t or hipStream_t; null on a backend that has none.
  void* native_handle() const;
  // For extensions. Null for an empty handle.
  Queue* queue() const;

 private:
  friend class ComputeBackend;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace nybble

#endif  // NYBBLE_STREAM_H_
