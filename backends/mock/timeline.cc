#include "backends/mock/timeline.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "backend/overlap.h"
#include "backends/mock/lock.h"
#include "base/status.h"

namespace nybble::mock {
namespace {

std::map<std::int64_t, Timeline*>& AllTimelines() {
  static auto* const timelines = new std::map<std::int64_t, Timeline*>();
  return *timelines;
}

std::int64_t NewTimelineId() {
  static std::int64_t last_id = 0;
  return ++last_id;
}

bool IsPinned(const Access& access) {
  return access.allocation != nullptr && access.allocation->kind == MemoryKind::kPinned;
}

// Of the elements of a view in host memory.
std::size_t HashOf(const TensorView& view) {
  const std::int64_t run = view.column_stride == 1 ? view.columns : 1;
  std::size_t hash = 0;
  for (std::int64_t row = 0; row < view.rows; ++row) {
    for (std::int64_t column = 0; column < view.columns; column += run) {
      const std::string_view bytes(static_cast<const char*>(view.Address(row, column)),
                                   run * SizeOf(view.dtype));
      hash = hash * 31 + std::hash<std::string_view>()(bytes);
    }
  }
  return hash;
}

absl::Status CheckApart(const Work& work, const Work& queued, std::string_view device) {
  const auto verb = [](const Access& access) { return access.written ? "writing" : "reading"; };
  for (const Access& mine : work.accesses) {
    for (const Access& theirs : queued.accesses) {
      if (!(mine.written || theirs.written) || !MayOverlap(mine.view, theirs.view)) continue;
      return FailedPrecondition(
          "%s \"%s\" races with %s of %s %s \"%s\": no event or wait lies between them", verb(mine),
          mine.name, queued.call, device, verb(theirs), theirs.name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckMemoryIsLive(const Work& work) {
  for (const Access& access : work.accesses) {
    if (access.allocation != nullptr && access.allocation->freed()) {
      return FailedPrecondition("%s lies in %s too early", access.name,
                                access.allocation->ToString());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckForRaces(const Work& work, const Clock& clock) {
  for (const auto& [id, timeline] : AllTimelines()) {
    if (!timeline->control().health().ok()) continue;
    const auto ordered = clock.find(id);
    const std::int64_t first = ordered != clock.end() ? ordered->second - timeline->steps_run_ : 0;
    for (std::int64_t i = std::max<std::int64_t>(first, 0); i < std::ssize(timeline->queued_);
         ++i) {
      if (const std::optional<Work>& queued = timeline->queued_[i].work) {
        NYBBLE_RETURN_IF_ERROR(CheckApart(work, *queued, timeline->control().description().name));
      }
    }
  }
  return absl::OkStatus();
}

Timeline::Timeline(std::shared_ptr<Control> control, int number)
    : control_(std::move(control)), id_(NewTimelineId()), number_(number) {
  AllTimelines()[id_] = this;
}

Timeline::~Timeline() {
  const auto lock = Lock();
  AllTimelines().erase(id_);
}

std::shared_ptr<Timeline> Timeline::Find(std::int64_t id) {
  const auto found = AllTimelines().find(id);
  return found != AllTimelines().end() ? found->second->weak_from_this().lock() : nullptr;
}

void Timeline::Append(Step step) {
  queued_.push_back(std::move(step));
  clock_[id_] = steps();
}

void Timeline::Push(Work work) {
  if (work.join) work.join(work, *this);
  Step step;
  for (const Access& access : work.accesses) {
    if (IsPinned(access) && !access.written) step.watched.push_back({access, HashOf(access.view)});
  }
  step.work = std::move(work);
  Append(std::move(step));
}

Timeline::Mark Timeline::Record() {
  const auto reached_at = std::make_shared<Time>();
  Append({.reached_at = reached_at});
  return {shared_from_this(), clock_, reached_at};
}

void Timeline::Wait(const Mark& mark) {
  if (mark.timeline.get() == this) return;
  for (const auto& [id, steps] : mark.clock) clock_[id] = std::max(clock_[id], steps);
  std::erase_if(clock_, [](const auto& entry) { return !AllTimelines().contains(entry.first); });
  Append({.awaited = mark});
}

void Timeline::RunUntil(const Mark& mark) { RunSteps(mark.clock.at(id_)); }

void Timeline::RunAll() { RunSteps(steps()); }

absl::Status Timeline::TakeFailure() {
  const absl::Status failure = std::exchange(failure_, absl::OkStatus());
  return control_->health().ok() ? failure : control_->health();
}

// It works on copies, because another thread may take the step meanwhile.
void Timeline::RunWhatNextAwaits() {
  const Step& step = queued_.front();
  if (const std::optional<Mark> awaited = step.awaited) {
    awaited->timeline->RunUntil(*awaited);
  } else if (step.work && step.work->meet && control_->health().ok()) {
    const std::function<void()> meet = step.work->meet;
    meet();
  }
}

void Timeline::RunSteps(std::int64_t count) {
  while (steps_run_ < count) {
    const std::int64_t next = steps_run_;
    RunWhatNextAwaits();
    if (steps_run_ != next) continue;
    const Step step = std::move(queued_.front());
    queued_.pop_front();
    ++steps_run_;
    // What follows may read the results of the work that failed.
    if (step.awaited) failure_.Update(step.awaited->timeline->failure_);
    if (step.reached_at != nullptr) *step.reached_at = std::chrono::steady_clock::now();
    if (step.work && control_->health().ok()) failure_.Update(control_->Suffer(RunWork(step)));
  }
}

std::vector<Timeline::WatchedInput*> Timeline::InputsWrittenBy(const Work& work) {
  std::vector<WatchedInput*> inputs;
  for (const Access& access : work.accesses) {
    if (!IsPinned(access) || !access.written) continue;
    for (const auto& [id, timeline] : AllTimelines()) {
      for (Step& step : timeline->queued_) {
        for (WatchedInput& input : step.watched) {
          if (input.access.allocation == access.allocation &&
              MayOverlap(input.access.view, access.view)) {
            inputs.push_back(&input);
          }
        }
      }
    }
  }
  return inputs;
}

absl::Status Timeline::RunWork(const Step& step) {
  const Work& work = *step.work;
  NYBBLE_RETURN_IF_ERROR(control_->Report(work.call, CheckMemoryIsLive(work)));
  for (const WatchedInput& input : step.watched) {
    if (!input.changed_by_host && HashOf(input.access.view) == input.hash) continue;
    return control_->Report(
        work.call, FailedPrecondition("the host changed %s, in %s, before the work was done",
                                      input.access.name, input.access.allocation->ToString()));
  }
  // This step is ordered before those that read what it writes, so its changes are allowed.
  const std::vector<WatchedInput*> later_inputs = InputsWrittenBy(work);
  for (WatchedInput* input : later_inputs) {
    input->changed_by_host |= HashOf(input->access.view) != input->hash;
  }
  absl::Status status = work.run();
  for (WatchedInput* input : later_inputs) input->hash = HashOf(input->access.view);
  return status;
}

}  // namespace nybble::mock
