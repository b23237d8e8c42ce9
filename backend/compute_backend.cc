// Streams, memory and questions about operations. The host calls and packing have their own files.

#include "nybble/compute_backend.h"

#include <thread>
#include <utility>

#include "backend/backend_state.h"
#include "backend/validate.h"
#include "base/status.h"

namespace nybble {
namespace {

class PlainBackend final : public ComputeBackend {
 public:
  explicit PlainBackend(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  const std::shared_ptr<Device>& device() const override { return device_; }

 private:
  std::shared_ptr<Device> device_;
};

}  // namespace

std::unique_ptr<ComputeBackend> MakeBackend(std::shared_ptr<Device> device) {
  if (device == nullptr) return nullptr;
  return std::make_unique<PlainBackend>(std::move(device));
}

absl::StatusOr<std::shared_ptr<std::byte>> AllocateShared(const std::shared_ptr<Device>& device,
                                                          const AllocationRequest& request) {
  if (request.bytes == 0) return std::shared_ptr<std::byte>();
  struct Owner {
    std::shared_ptr<Device> device;
    std::shared_ptr<std::byte> memory;  // Freed first.
  };
  const auto owner = std::make_shared<Owner>(Owner{device, nullptr});
  NYBBLE_ASSIGN_OR_RETURN(owner->memory, device->Allocate(request));
  return std::shared_ptr<std::byte>(owner, owner->memory.get());
}

std::vector<std::shared_ptr<Stream::State>> ComputeBackend::State::LiveStreams() {
  std::vector<std::shared_ptr<Stream::State>> live;
  const std::lock_guard lock(mutex);
  for (const KnownStream& stream : streams) {
    if (auto state = stream.state.lock()) live.push_back(std::move(state));
  }
  return live;
}

void ComputeBackend::State::ForgetDestroyedStreams() {
  std::erase_if(streams, [&](const KnownStream& stream) {
    // A destructor that is still waiting holds it too, and so does an event.
    if (stream.last_failure.use_count() > 1) return false;
    orphaned_failure.Update(stream.last_failure->Take());
    return true;
  });
}

absl::Status ComputeBackend::State::CheckMayBlock(std::string_view call) {
  NYBBLE_RETURN_IF_ERROR(fork_guard.Check());
  for (const auto& stream : LiveStreams()) {
    if (stream->capturing_thread == std::this_thread::get_id()) {
      return FailedPrecondition("%s is not allowed during a capture", call);
    }
  }
  return absl::OkStatus();
}

absl::Status ComputeBackend::State::RunAndWait(const std::shared_ptr<Device>& device,
                                               const std::function<absl::Status(Stream&)>& work) {
  Stream stream;
  if (const std::lock_guard lock(mutex); !idle_streams.empty()) {
    stream = std::move(idle_streams.back());
    idle_streams.pop_back();
  }
  if (stream.state_ == nullptr) {
    NYBBLE_ASSIGN_OR_RETURN(std::unique_ptr<Queue> queue, device->CreateQueue({}));
    stream.state_ = std::make_shared<Stream::State>(device, std::move(queue));
  }
  absl::Status status = work(stream);
  status.Update(stream.Synchronize());
  stream.state_->scratch = {};  // An idle backend holds only what the application asked for.
  const std::lock_guard lock(mutex);
  idle_streams.push_back(std::move(stream));
  return status;
}

ComputeBackend::ComputeBackend() : state_(std::make_unique<State>()) {}

ComputeBackend::~ComputeBackend() = default;

absl::Status ComputeBackend::Synchronize() {
  NYBBLE_RETURN_IF_ERROR(state_->CheckMayBlock("Synchronize"));
  absl::Status status;
  for (const auto& stream : state_->LiveStreams()) {
    const std::lock_guard lock(stream->mutex);
    if (!stream->IsCapturing()) status.Update(stream->queue->Synchronize());
  }
  // Even with no stream to wait for, a lost device must show.
  status.Update(state_->RunAndWait(device(), [](Stream&) { return absl::OkStatus(); }));
  const std::lock_guard lock(state_->mutex);
  status.Update(std::exchange(state_->orphaned_failure, absl::OkStatus()));
  for (const auto& stream : state_->streams) status.Update(stream.last_failure->Take());
  return status;
}

absl::StatusOr<Buffer> ComputeBackend::Allocate(std::int64_t bytes, MemoryKind kind) {
  NYBBLE_RETURN_IF_ERROR(state_->fork_guard.Check());
  if (bytes < 0) return InvalidArgument("cannot allocate %d bytes", bytes);
  if (kind > MemoryKind::kPinned) {
    return InvalidArgument("%d is not a kind of memory", static_cast<int>(kind));
  }
  return CatchOutOfMemory([&]() -> absl::StatusOr<Buffer> {
    NYBBLE_ASSIGN_OR_RETURN(auto memory, AllocateShared(device(), {.bytes = bytes, .kind = kind}));
    return Buffer(std::move(memory), bytes, kind);
  });
}

absl::StatusOr<Stream> ComputeBackend::CreateStream(const StreamOptions& options) {
  NYBBLE_RETURN_IF_ERROR(state_->fork_guard.Check());
  return CatchOutOfMemory([&]() -> absl::StatusOr<Stream> {
    NYBBLE_ASSIGN_OR_RETURN(std::unique_ptr<Queue> queue, device()->CreateQueue(options));
    Stream stream;
    stream.state_ = std::make_shared<Stream::State>(device(), std::move(queue));
    const std::lock_guard lock(state_->mutex);
    state_->ForgetDestroyedStreams();
    state_->streams.push_back({stream.state_, stream.state_->last_failure});
    return stream;
  });
}

absl::Status ComputeBackend::Supports(const Operation& operation) const {
  return ScratchBytes(operation).status();
}

absl::StatusOr<std::int64_t> ComputeBackend::ScratchBytes(const Operation& operation) const {
  NYBBLE_ASSIGN_OR_RETURN(const Admission admission, Admit(*device(), operation));
  return admission.scratch_bytes;
}

}  // namespace nybble
