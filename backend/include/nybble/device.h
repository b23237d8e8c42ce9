// What a backend implements. Applications use `ComputeBackend` and `Stream`, which validate every
// call, in the same way for every backend, before it reaches these hooks.

#ifndef NYBBLE_DEVICE_H_
#define NYBBLE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/buffer.h"
#include "nybble/export.h"
#include "nybble/operation.h"
#include "nybble/weights.h"
#include "nybble/weights_source.h"

namespace nybble {

// How products are computed under `Precision::kDefault`, which decides their error bound.
enum class Arithmetic : std::uint8_t {
  kF32,
  kF16,   // f16 operands, f32 sums.
  kInt8,  // Activations in 8 bits, with an f32 scale for each 32.
};

struct DeviceDescription {
  std::string backend = {};  // As `CreateBackend` knows it: "cuda".
  int index = 0;
  std::string name = {};  // "NVIDIA H100 80GB HBM3"
  std::int64_t memory_bytes = 0;
  Arithmetic arithmetic = Arithmetic::kF32;
  FieldSet fields = {};  // The optional fields that the backend honours.
  // Differs between two devices or builds of this backend unless they pack weights alike.
  std::string packing_id = {};
  int host_threads = 0;      // The threads that it computes with, if it computes on the host.
  absl::Status status = {};  // In a list of devices, why this one cannot be used.
};

struct StreamOptions {
  // A stream of the application's (a cudaStream_t or hipStream_t, where null is the default stream)
  // to use in place of a new one. It must outlive the `Stream`.
  std::optional<void*> adopt = {};
};

struct EventOptions {
  bool timed = false;  // Allows `Event::SecondsSince`, at some cost.
};

// Device memory that an operation may overwrite, at a multiple of `Buffer::kAlignment`.
struct Scratch {
  std::span<std::byte> bytes = {};
  std::shared_ptr<const void> owner = nullptr;  // Null if the application lent it.
};

// A point in a queue's work. Any thread may use it.
class NYBBLE_API QueueEvent {
 public:
  virtual ~QueueEvent();

  virtual absl::Status Synchronize() = 0;
  // Both events are timed, of one device, and have been reached.
  virtual absl::StatusOr<double> SecondsSince(const QueueEvent& earlier) const = 0;
};

// Captured work. It may be destroyed while a replay is still queued.
class NYBBLE_API QueueGraph {
 public:
  virtual ~QueueGraph();
};

// An ordered sequence of work. It is called by one thread at a time, is only given events and
// graphs of its own device, and is synchronized before it is destroyed.
class NYBBLE_API Queue {
 public:
  virtual ~Queue();

  // `operation` is valid, has something to do and has passed `Device::Plan`; `scratch` is as large
  // as that asked. The weights' and the scratch's memory must stay usable until the work is done,
  // even if their last owner lets go at once.
  virtual absl::Status Enqueue(const Operation& operation, const Scratch& scratch) = 0;
  // Waits for all the work, and reports a failure that was deferred.
  virtual absl::Status Synchronize() = 0;

  // The rest is optional, and Unimplemented by default.
  virtual absl::StatusOr<std::unique_ptr<QueueEvent>> Record(const EventOptions& options);
  virtual absl::Status Wait(const QueueEvent& event);
  virtual absl::Status BeginCapture();
  // Ends the capture, even when it fails.
  virtual absl::StatusOr<std::unique_ptr<QueueGraph>> EndCapture();
  virtual absl::Status Replay(const QueueGraph& graph);
  // Whether the application is capturing the stream that this queue adopted.
  virtual bool IsCapturedByApplication() const;
  virtual void* native_handle() const;
};

// A service that only some backends have. Each derived class has a `kName`.
class NYBBLE_API Extension {
 public:
  virtual ~Extension();
};

struct AllocationRequest {
  std::int64_t bytes = 0;  // Positive.
  MemoryKind kind = MemoryKind::kDevice;
  std::string_view weights_name = {};  // Set when the memory is for named weights.
};

// One device. Many threads call it at once. Every handle shares ownership of it, so it outlives its
// queues, events, graphs and memory.
class NYBBLE_API Device {
 public:
  virtual ~Device();

  virtual const DeviceDescription& Describe() const = 0;

  // Memory at a multiple of `Buffer::kAlignment`, which frees itself.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(const AllocationRequest& request) = 0;

  // The packed size of one expert of valid weights, or Unimplemented.
  virtual absl::StatusOr<std::int64_t> PackedExpertBytes(const WeightsInfo& info) const = 0;
  // Packs expert e at `experts + e * expert_bytes` in device memory, and is complete on return. The
  // bytes hold no addresses, so that they can be moved.
  virtual absl::Status Pack(const WeightsSource& source, std::byte* experts,
                            std::int64_t expert_bytes) = 0;
  // The inverse: fills `rows`, on the host, with all that `WeightsSource::ReadRows` gave.
  virtual absl::Status Unpack(const Weights& weights, std::span<std::byte> rows) = 0;

  // The scratch bytes that a valid operation needs, or Unimplemented. It reads no device memory.
  virtual absl::StatusOr<std::int64_t> Plan(const Operation& operation) const = 0;

  virtual absl::StatusOr<std::unique_ptr<Queue>> CreateQueue(const StreamOptions& options) = 0;

  // Null by default. The extension lives as long as the device.
  virtual Extension* FindExtension(std::string_view name);
};

}  // namespace nybble

#endif  // NYBBLE_DEVICE_H_
