#include "backends/gpu/gpu_queue.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "backend/cache_range.h"
#include "backends/gpu/fusion.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

using Faults = std::shared_ptr<DeferredFaults>;

absl::Status TakeFaults(const std::vector<Faults>& watched) {
  constexpr std::pair<std::uint32_t DeferredFaults::*, const char*> kMessages[] = {
      {&DeferredFaults::bad_offsets,
       "an earlier operation's offsets were out of range or order, and were clamped"},
      {&DeferredFaults::bad_id,
       "an earlier operation skipped an id, a position or a setting that was out of range"},
      {&DeferredFaults::cache_range, kCacheRangeMessage},
      {&DeferredFaults::norm_overflow, "a norm's values were so large that their squares pass f32"},
  };
  absl::Status status;
  for (const auto& [flag, message] : kMessages) {
    for (const Faults& faults : watched) {
      if (std::atomic_ref((*faults).*flag).exchange(0) == 0) continue;
      status.Update(absl::InvalidArgumentError(message));
    }
  }
  return status;
}

// The vendor's thread may not call its runtime, so this is destroyed later, on one of ours: the
// function may own device memory.
struct HostCall {
  HostFunction op;
  std::atomic<bool> has_run = false;

  static void Invoke(void* self) {
    auto& call = *static_cast<HostCall*>(self);
    call.op.function(call.op.views);
    call.has_run = true;
  }
};
using HostCalls = std::vector<std::unique_ptr<HostCall>>;

class GpuEvent final : public QueueEvent {
 public:
  GpuEvent(Vendor& vendor, Handle stream, Handle event, std::vector<Faults> watched)
      : vendor_(vendor),
        stream_(std::move(stream)),
        event_(std::move(event)),
        watched_(std::move(watched)) {}

  void* handle() const { return event_.get(); }

  absl::Status Synchronize() override {
    NYBBLE_RETURN_IF_ERROR(OnDevice(vendor_, [&] { return vendor_.SynchronizeEvent(handle()); }));
    return TakeFaults(watched_);
  }

  absl::StatusOr<double> SecondsSince(const QueueEvent& earlier) const override {
    return OnDevice(vendor_, [&] {
      return vendor_.SecondsBetween(static_cast<const GpuEvent&>(earlier).handle(), handle());
    });
  }

 private:
  Vendor& vendor_;
  Handle stream_;  // Null, unless the event needs it.
  Handle event_;
  std::vector<Faults> watched_;
};

struct GpuGraph final : QueueGraph {
  Faults faults;                                // Of the queue that captured it.
  std::shared_ptr<const HostCalls> host_calls;  // Null if there are none.
  Handle graph;
};

class GpuQueue final : public Queue {
 public:
  GpuQueue(Vendor& vendor, const Dispatcher& dispatcher, Handle stream, bool is_adopted,
           Faults faults)
      : vendor_(vendor),
        dispatcher_(dispatcher),
        stream_(std::move(stream)),
        is_adopted_(is_adopted),
        watched_({std::move(faults)}) {}

  absl::Status Enqueue(const Operation& operation, const Scratch& scratch) override {
    const Target target = {stream(), own_faults().get(), scratch.bytes, dispatcher_.forced()};
    const bool computes = operation.As<Upload>() == nullptr &&
                          operation.As<Download>() == nullptr &&
                          operation.As<HostFunction>() == nullptr;
    if (holds_ && computes) {
      held_.push_back({operation.Retain(), target});
      return absl::OkStatus();
    }
    LaunchHeld();
    absl::Status status = OnDevice(vendor_, [&] {
      if (const auto* op = operation.As<Upload>()) {
        return Transfer(op->to, op->from.data(), op->from);
      }
      if (const auto* op = operation.As<Download>())
        return Transfer(op->to.data(), op->from, op->to);
      if (const auto* op = operation.As<HostFunction>()) return CallOnHost(*op);
      return dispatcher_.Run(operation, target);
    });
    // Without that step between them, the next kernels could overlap the last.
    if (!status.ok()) holds_ = false;
    return status;
  }

  absl::Status Synchronize() override {
    NYBBLE_RETURN_IF_ERROR(OnDevice(vendor_, [&] { return vendor_.SynchronizeStream(stream()); }));
    queued_calls_.clear();
    replayed_calls_.clear();
    absl::Status status = TakeFaults(watched_);
    watched_.resize(1);
    return status;
  }

  absl::StatusOr<std::unique_ptr<QueueEvent>> Record(const EventOptions& options) override {
    NYBBLE_ASSIGN_OR_RETURN(Handle event,
                            OnDevice(vendor_, [&] { return RecordEvent(options.timed); }));
    return std::make_unique<GpuEvent>(vendor_, event_stream_, std::move(event), watched_);
  }

  absl::Status Wait(const QueueEvent& event) override {
    return OnDevice(vendor_, [&] {
      return vendor_.WaitForEvent(static_cast<const GpuEvent&>(event).handle(), stream());
    });
  }

  absl::Status BeginCapture() override {
    NYBBLE_RETURN_IF_ERROR(OnDevice(vendor_, [&] { return vendor_.BeginCapture(stream()); }));
    is_capturing_ = true;
    holds_ = !is_adopted_ && !is_handle_known_;
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<QueueGraph>> EndCapture() override {
    StopHolding();
    is_capturing_ = false;
    absl::StatusOr<Handle> captured =
        OnDevice(vendor_, [&] { return vendor_.EndCapture(stream()); });
    HostCalls calls = std::exchange(captured_calls_, {});
    NYBBLE_RETURN_IF_ERROR(std::exchange(held_failure_, {}));
    if (!captured.ok()) return captured.status();
    auto graph = std::make_unique<GpuGraph>();
    graph->faults = own_faults();
    if (!calls.empty()) graph->host_calls = std::make_shared<HostCalls>(std::move(calls));
    graph->graph = *std::move(captured);
    return graph;
  }

  absl::Status Replay(const QueueGraph& queue_graph) override {
    const auto& graph = static_cast<const GpuGraph&>(queue_graph);
    const auto keep = [](auto& kept, const auto& item) {
      if (item != nullptr && std::ranges::count(kept, item) == 0) kept.push_back(item);
    };
    keep(watched_, graph.faults);
    keep(replayed_calls_, graph.host_calls);
    return OnDevice(vendor_, [&] { return vendor_.LaunchGraph(graph.graph.get(), stream()); });
  }

  // The application can also capture a stream of ours, through its native handle.
  bool IsCapturedByApplication() const override {
    if (is_capturing_ || !(is_adopted_ || is_handle_known_)) return false;
    return OnDevice(vendor_,
                    [&]() -> absl::StatusOr<bool> { return vendor_.IsCapturing(stream()); })
        .value_or(false);
  }

  void* native_handle() const override {
    is_handle_known_ = true;
    return StopHolding();
  }

  // Returns the stream, on which others may launch for the rest of the capture.
  void* StopHolding() const {
    LaunchHeld();
    holds_ = false;
    return stream();
  }

 private:
  void LaunchHeld() const {
    if (held_.empty()) return;
    held_failure_.Update(OnDevice(vendor_, [&] {
      return CatchOutOfMemory([&] { return RunFused(vendor_, dispatcher_, held_); });
    }));
    held_.clear();
  }

  void* stream() const { return stream_.get(); }
  const Faults& own_faults() const { return watched_.front(); }

  // An event that depends on its stream gets one that only follows this, and is never captured.
  absl::StatusOr<Handle> RecordEvent(bool timed) {
    if (!vendor_.EventsDependOnStreams()) return vendor_.RecordEvent(timed, stream());
    if (event_stream_ == nullptr) {
      NYBBLE_ASSIGN_OR_RETURN(event_stream_, vendor_.CreateStream());
    }
    NYBBLE_ASSIGN_OR_RETURN(const Handle point, vendor_.RecordEvent(/*timed=*/false, stream()));
    NYBBLE_RETURN_IF_ERROR(vendor_.WaitForEvent(point.get(), event_stream_.get()));
    return vendor_.RecordEvent(timed, event_stream_.get());
  }

  absl::Status Transfer(void* to, const void* from, std::span<const std::byte> host) {
    if (vendor_.IsCapturing(stream()) && !vendor_.IsPinned(host.data())) {
      return FailedPrecondition("host memory that is not pinned cannot be copied during a capture");
    }
    return vendor_.CopyBytes(to, from, std::ssize(host), stream());
  }

  absl::Status CallOnHost(const HostFunction& op) {
    std::erase_if(queued_calls_, [](const auto& call) { return call->has_run.load(); });
    HostCalls* owner = &queued_calls_;
    if (vendor_.IsCapturing(stream()))
      owner = is_capturing_ ? &captured_calls_ : &application_calls_;
    HostCall& call = *owner->emplace_back(std::make_unique<HostCall>());
    call.op = op;
    return vendor_.CallOnHost(&HostCall::Invoke, &call, stream());
  }

  Vendor& vendor_;
  const Dispatcher& dispatcher_;
  const Handle stream_;
  Handle event_stream_;
  const bool is_adopted_;
  mutable std::atomic<bool> is_handle_known_ = false;
  bool is_capturing_ = false;
  // A capture holds operations back, to fuse them, unless the application can launch between them.
  mutable bool holds_ = false;
  mutable std::vector<HeldOperation> held_;
  mutable absl::Status held_failure_;  // For `EndCapture` to report.
  // This queue's own faults, then those of graphs replayed since the last wait.
  std::vector<Faults> watched_;

  HostCalls queued_calls_;
  HostCalls captured_calls_;     // In Nybble's capture, whose graph takes them over.
  HostCalls application_calls_;  // In the application's graphs, which may replay at any time.
  std::vector<std::shared_ptr<const HostCalls>> replayed_calls_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> CreateGpuQueue(Vendor& vendor, const Dispatcher& dispatcher,
                                                      const StreamOptions& options) {
  return OnDevice(vendor, [&]() -> absl::StatusOr<std::unique_ptr<Queue>> {
    NYBBLE_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> memory,
                            vendor.Allocate(sizeof(DeferredFaults), MemoryKind::kPinned));
    Handle stream(Handle(), options.adopt.value_or(nullptr));  // Owns nothing.
    if (!options.adopt) {
      NYBBLE_ASSIGN_OR_RETURN(stream, vendor.CreateStream());
    }
    return std::make_unique<GpuQueue>(vendor, dispatcher, std::move(stream),
                                      options.adopt.has_value(),
                                      Faults(memory, new (memory.get()) DeferredFaults{}));
  });
}

void* StreamForLaunch(Queue& queue) {
  const auto* own = dynamic_cast<const GpuQueue*>(&queue);
  return own != nullptr ? own->StopHolding() : queue.native_handle();
}

}  // namespace nybble::gpu
