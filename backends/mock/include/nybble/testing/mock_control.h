// The controls of the mock device, which `CreateBackend("mock")` makes. See docs/testing.md.
//
//   auto* mock = backend->FindExtension<nybble::testing::MockControl>();
//   mock->Inject({.call = CallKind::kAllocate, .nth = 3});

#ifndef NYBBLE_TESTING_MOCK_CONTROL_H_
#define NYBBLE_TESTING_MOCK_CONTROL_H_

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "nybble/device.h"
#include "nybble/export.h"
#include "nybble/format.h"
#include "nybble/operation.h"

namespace nybble::testing {

// What reaches a device. A host call is made of several of these.
enum class CallKind : std::uint8_t {
  kAllocate,
  kFree,
  kPack,
  kUnpack,
  kCreateStream,
  kRun,
  kSynchronize,  // Of a stream or an event.
  kRecord,
  kWait,
  kBeginCapture,
  kEndCapture,
  kReplay,
  kAllReduce,
  kAllGather,
};

struct MockCall {
  CallKind kind = CallKind::kRun;
  std::int64_t number = 0;  // From 1, on each device. Reports name calls by it.
  int stream = 0;           // From 1, on each device; 0 for a call on no stream.
  // For kRun. It keeps nothing alive and cannot be run: its weights are only a name and a shape.
  std::optional<Operation> operation = {};
  // Of the weights that it allocates, frees or packs, or of the first that it uses.
  std::string weights_name = {};
  std::int64_t bytes = 0;    // For kAllocate and kFree, and what a collective sends.
  absl::Status status = {};  // What the call returned.
};

// Such as: call 7, Linear(weights "ffn" Q4_K 64x256, x f16[1x256], y f32[1x64]) on stream 2
NYBBLE_API std::ostream& operator<<(std::ostream& out, const MockCall& call);
NYBBLE_API std::ostream& operator<<(std::ostream& out, CallKind kind);
NYBBLE_API std::string ToString(const Operation& operation);

// Makes calls fail. Freeing never does.
struct Fault {
  static constexpr std::int64_t kForever = std::numeric_limits<std::int64_t>::max();

  // A call matches if it agrees with each of these that is set.
  std::optional<CallKind> call = {};
  std::optional<OperationKind> operation = {};
  std::optional<std::string> weights_name = {};

  std::int64_t nth = 1;    // The first matching call to fail, counted from `Inject`.
  std::int64_t times = 1;  // How many fail from then on.
  // The call succeeds, its work is not done, and the next wait fails. Only kRun and kReplay match.
  bool deferred = false;
  // As on a GPU, Internal means that the device is lost.
  absl::StatusCode code = absl::StatusCode::kResourceExhausted;
};

struct MemoryUse {
  std::int64_t live_bytes = 0;  // Device memory: buffers, weights and scratch.
  std::int64_t peak_bytes = 0;
  std::int64_t pinned_bytes = 0;
};

// Any thread may use it.
class NYBBLE_API MockControl : public Extension {
 public:
  static constexpr std::string_view kName = "nybble.MockControl";

  virtual void Inject(const Fault& fault) = 0;
  virtual void ClearFaults() = 0;
  // Queued work is dropped, and every later call is Internal, for good.
  virtual void LoseDevice() = 0;
  // Makes them Unimplemented, for good.
  virtual void Disable(Format format) = 0;
  virtual void Disable(OperationKind kind) = 0;
  // Sees each valid operation before it is queued. A failure is returned in its place.
  virtual void Intercept(std::function<absl::Status(const Operation&)> interceptor) = 0;

  // 16 GiB at first. It also sets `Describe().memory_bytes`, which no thread may be reading.
  virtual void SetMemoryLimit(std::int64_t bytes) = 0;
  virtual MemoryUse Memory() const = 0;
  virtual void ResetPeak() = 0;

  // The last 10,000 calls, oldest first.
  virtual std::vector<MockCall> Calls() const = 0;
  // The first 100 mistakes that the device reported, even if the application ignored the status.
  // Then one for each fault that has neither fired nor been cleared, since it has tested nothing.
  virtual std::vector<absl::Status> Mistakes() const = 0;
  // Forgets both.
  virtual void ClearLog() = 0;
};

}  // namespace nybble::testing

#endif  // NYBBLE_TESTING_MOCK_CONTROL_H_
