#include "nybble/stream.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "backend/stream_state.h"
#include "backend/validate.h"
#include "base/status.h"

namespace nybble {

struct Event::State {
  std::shared_ptr<Device> device;
  std::unique_ptr<QueueEvent> event;
  bool timed;
  std::shared_ptr<KeptFailure> stream_failure;
  ForkGuard fork_guard;
};

struct Graph::State {
  std::shared_ptr<Device> device;
  std::vector<Weights> weights;
  std::vector<std::shared_ptr<const void>> scratch;
  std::unique_ptr<QueueGraph> graph;
};

namespace {

template <typename State>
absl::Status CheckUsable(const std::shared_ptr<State>& state, std::string_view what) {
  if (state == nullptr) return InvalidArgument("the %s is an empty handle", what);
  return state->fork_guard.Check();
}

template <typename State>
absl::Status CheckSameDevice(const std::shared_ptr<State>& state, std::string_view what,
                             const std::shared_ptr<Device>& device) {
  if (state == nullptr) return InvalidArgument("the %s is an empty handle", what);
  if (state->device == device) return absl::OkStatus();
  return InvalidArgument("the %s belongs to another backend than this %s", what,
                         device->Describe().name);
}

// Runs `function` on a usable stream's state, under its lock.
template <typename State, typename Function>
auto Locked(const std::shared_ptr<State>& state, const Function& function)
    -> decltype(function(*state)) {
  NYBBLE_RETURN_IF_ERROR(CheckUsable(state, "stream"));
  const std::lock_guard lock(state->mutex);
  return CatchOutOfMemory([&] { return function(*state); });
}

}  // namespace

absl::Status Event::Synchronize() const {
  NYBBLE_RETURN_IF_ERROR(CheckUsable(state_, "event"));
  NYBBLE_RETURN_IF_ERROR(state_->event->Synchronize());
  return state_->stream_failure->Take();
}

absl::StatusOr<double> Event::SecondsSince(const Event& earlier) const {
  NYBBLE_RETURN_IF_ERROR(CheckUsable(state_, "event"));
  NYBBLE_RETURN_IF_ERROR(CheckSameDevice(earlier.state_, "earlier event", state_->device));
  if (!state_->timed || !earlier.state_->timed) {
    return InvalidArgument("both events must be recorded with {.timed = true}");
  }
  NYBBLE_RETURN_IF_ERROR(earlier.Synchronize());
  NYBBLE_RETURN_IF_ERROR(Synchronize());
  return state_->event->SecondsSince(*earlier.state_->event);
}

Stream::State::State(std::shared_ptr<Device> device, std::unique_ptr<Queue> queue)
    : device(std::move(device)), queue(std::move(queue)) {}

Stream::State::~State() {
  if (fork_guard.HasForked()) return;
  if (capturing_thread != std::thread::id()) queue->EndCapture().IgnoreError();
  if (!queue->IsCapturedByApplication()) last_failure->Keep(queue->Synchronize());
}

bool Stream::State::IsCapturing() const {
  return capturing_thread != std::thread::id() || queue->IsCapturedByApplication();
}

absl::Status Stream::State::RefuseDuringCapture(std::string_view what) const {
  if (!IsCapturing()) return absl::OkStatus();
  return FailedPrecondition("%s is not allowed during a capture", what);
}

absl::Status Stream::State::GrowScratch(std::int64_t bytes) {
  if (bytes <= std::ssize(scratch.bytes)) return absl::OkStatus();
  if (IsCapturing()) {
    return FailedPrecondition(
        "scratch cannot grow from %d to %d bytes during a capture: call Reserve before it",
        scratch.bytes.size(), bytes);
  }
  absl::StatusOr<std::shared_ptr<std::byte>> memory = device->Allocate({.bytes = bytes});
  if (!memory.ok()) return WithContext("growing the stream's scratch", memory.status());
  scratch = {.bytes = {memory->get(), static_cast<std::size_t>(bytes)}, .owner = *memory};
  return absl::OkStatus();
}

absl::Status Stream::State::Enqueue(const Operation& operation, const Scratch& operation_scratch) {
  if (operation_scratch.owner != nullptr && IsCapturing() &&
      (captured_scratch.empty() || captured_scratch.back() != operation_scratch.owner)) {
    captured_scratch.push_back(operation_scratch.owner);
  }
  if (capturing_thread != std::thread::id()) {
    std::ranges::move(operation.weights(), std::back_inserter(captured_weights));
  }
  return queue->Enqueue(operation, operation_scratch);
}

Stream::Stream() = default;
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

absl::Status Stream::Run(const Operation& operation) {
  return Locked(state_, [&](State& state) -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(const Admission admission, Admit(*state.device, operation));
    if (!admission.has_work) return absl::OkStatus();
    if (admission.scratch_bytes == 0) return state.Enqueue(operation, {});
    NYBBLE_RETURN_IF_ERROR(state.GrowScratch(admission.scratch_bytes));
    return state.Enqueue(operation, state.scratch);
  });
}

absl::Status Stream::Run(const Operation& operation, std::span<std::byte> scratch) {
  return Locked(state_, [&](State& state) -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(const Admission admission, Admit(*state.device, operation));
    if (!admission.has_work) return absl::OkStatus();
    NYBBLE_RETURN_IF_ERROR(ValidateLentMemory("the scratch", scratch, admission.scratch_bytes));
    return state.Enqueue(operation, {.bytes = scratch.first(admission.scratch_bytes)});
  });
}

absl::Status Stream::Reserve(std::int64_t scratch_bytes) {
  if (scratch_bytes < 0) return InvalidArgument("cannot reserve %d bytes", scratch_bytes);
  return Locked(state_, [&](State& state) { return state.GrowScratch(scratch_bytes); });
}

absl::Status Stream::Reserve(const Operation& operation) {
  return Locked(state_, [&](State& state) -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(const Admission admission, Admit(*state.device, operation));
    return state.GrowScratch(admission.scratch_bytes);
  });
}

absl::Status Stream::Synchronize() {
  return Locked(state_, [](State& state) {
    NYBBLE_RETURN_IF_ERROR(state.RefuseDuringCapture("Synchronize"));
    return state.queue->Synchronize();
  });
}

absl::StatusOr<Event> Stream::Record(const EventOptions& options) {
  return Locked(state_, [&](State& state) -> absl::StatusOr<Event> {
    NYBBLE_RETURN_IF_ERROR(state.RefuseDuringCapture("Record"));
    NYBBLE_ASSIGN_OR_RETURN(std::unique_ptr<QueueEvent> recorded, state.queue->Record(options));
    Event event;
    event.state_ = std::make_shared<Event::State>(
        Event::State{state.device, std::move(recorded), options.timed, state.last_failure, {}});
    return event;
  });
}

absl::Status Stream::Wait(const Event& event) {
  return Locked(state_, [&](State& state) {
    NYBBLE_RETURN_IF_ERROR(CheckSameDevice(event.state_, "event", state.device));
    NYBBLE_RETURN_IF_ERROR(state.RefuseDuringCapture("Wait"));
    return state.queue->Wait(*event.state_->event);
  });
}

absl::Status Stream::BeginCapture() {
  return Locked(state_, [](State& state) {
    NYBBLE_RETURN_IF_ERROR(state.RefuseDuringCapture("BeginCapture"));
    NYBBLE_RETURN_IF_ERROR(state.queue->BeginCapture());
    state.capturing_thread = std::this_thread::get_id();
    return absl::OkStatus();
  });
}

absl::StatusOr<Graph> Stream::EndCapture() {
  return Locked(state_, [](State& state) -> absl::StatusOr<Graph> {
    if (state.capturing_thread.exchange({}) == std::thread::id()) {
      return FailedPrecondition("EndCapture without BeginCapture");
    }
    std::vector<Weights> weights = std::exchange(state.captured_weights, {});
    NYBBLE_ASSIGN_OR_RETURN(std::unique_ptr<QueueGraph> captured, state.queue->EndCapture());
    Graph graph;
    graph.state_ = std::make_shared<Graph::State>(Graph::State{
        state.device, std::move(weights), state.captured_scratch, std::move(captured)});
    return graph;
  });
}

absl::Status Stream::Replay(const Graph& graph) {
  return Locked(state_, [&](State& state) {
    NYBBLE_RETURN_IF_ERROR(CheckSameDevice(graph.state_, "graph", state.device));
    NYBBLE_RETURN_IF_ERROR(state.RefuseDuringCapture("Replay"));
    return state.queue->Replay(*graph.state_->graph);
  });
}

void* Stream::native_handle() const {
  return state_ != nullptr ? state_->queue->native_handle() : nullptr;
}

Queue* Stream::queue() const { return state_ != nullptr ? state_->queue.get() : nullptr; }

}  // namespace nybble
