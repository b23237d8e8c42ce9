#include "nybble/device.h"

#include "base/status.h"

namespace nybble {
namespace {

absl::Status NoEvents() { return Unimplemented("this backend has no events"); }
absl::Status NoGraphs() { return Unimplemented("this backend has no graphs"); }

}  // namespace

QueueEvent::~QueueEvent() = default;
QueueGraph::~QueueGraph() = default;
Queue::~Queue() = default;
Extension::~Extension() = default;
Device::~Device() = default;

absl::StatusOr<std::unique_ptr<QueueEvent>> Queue::Record(const EventOptions& /*options*/) {
  return NoEvents();
}
absl::Status Queue::Wait(const QueueEvent& /*event*/) { return NoEvents(); }
absl::Status Queue::BeginCapture() { return NoGraphs(); }
absl::StatusOr<std::unique_ptr<QueueGraph>> Queue::EndCapture() { return NoGraphs(); }
absl::Status Queue::Replay(const QueueGraph& /*graph*/) { return NoGraphs(); }
bool Queue::IsCapturedByApplication() const { return false; }
void* Queue::native_handle() const { return nullptr; }

Extension* Device::FindExtension(std::string_view /*name*/) { return nullptr; }

}  // namespace nybble
