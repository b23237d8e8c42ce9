#ifndef NYBBLE_BACKENDS_CPU_QUEUE_H_
#define NYBBLE_BACKENDS_CPU_QUEUE_H_

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backend/kept_failure.h"
#include "backends/cpu/choice.h"
#include "backends/cpu/pinned_memory.h"
#include "backends/cpu/thread_pool.h"
#include "nybble/device.h"

namespace nybble::cpu {

// Does each piece of work at once, on the caller's thread, unless it is capturing.
class CpuQueue final : public Queue {
 public:
  // Returns what the next wait must report.
  using Work = std::function<absl::Status()>;

  CpuQueue(const Chooser& chooser, const PinnedMemory& pinned, ThreadPool& threads)
      : chooser_(chooser), pinned_(pinned), threads_(threads) {}

  bool Uses(const ThreadPool& threads) const { return &threads == &threads_; }
  absl::Status Submit(Work work);

  absl::Status Enqueue(const Operation& operation, const Scratch& scratch) override;
  absl::Status Synchronize() override;
  absl::StatusOr<std::unique_ptr<QueueEvent>> Record(const EventOptions& options) override;
  absl::Status Wait(const QueueEvent& event) override;
  absl::Status BeginCapture() override;
  absl::StatusOr<std::unique_ptr<QueueGraph>> EndCapture() override;
  absl::Status Replay(const QueueGraph& graph) override;

 private:
  absl::Status Run(const Work& work);

  const Chooser& chooser_;
  const PinnedMemory& pinned_;
  ThreadPool& threads_;
  // Shared with the events, since waiting for one is a wait too.
  std::shared_ptr<KeptFailure> failure_ = std::make_shared<KeptFailure>();
  std::optional<std::vector<Work>> captured_;
};

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_QUEUE_H_
