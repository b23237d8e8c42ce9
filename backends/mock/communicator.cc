#include <algorithm>
#include <memory>
#include <utility>

#include "backends/mock/group.h"
#include "backends/mock/lock.h"
#include "backends/mock/queue.h"
#include "base/status.h"
#include "nybble/testing/mock_communicator.h"

namespace nybble {
namespace mock {
namespace {

class MockTransport final : public Transport {
 public:
  MockTransport(std::shared_ptr<Group> group, int rank) : group_(std::move(group)), rank_(rank) {}

  ~MockTransport() override {
    const auto lock = Lock();
    group_->Leave(rank_);
  }

  int rank() const override { return rank_; }
  int ranks() const override { return group_->ranks(); }

  absl::Status AllReduce(Stream& stream, const TensorView& from, const TensorView& to) override {
    return Enqueue(CallKind::kAllReduce, stream, from, to);
  }
  absl::Status AllGather(Stream& stream, const TensorView& from, const TensorView& to) override {
    return Enqueue(CallKind::kAllGather, stream, from, to);
  }

  absl::Status Health() const override {
    const auto lock = Lock();
    return group_->health();
  }

 private:
  absl::Status Enqueue(CallKind kind, Stream& stream, const TensorView& from,
                       const TensorView& to) {
    Timeline* timeline = TimelineOf(stream.queue());
    if (timeline == nullptr) return InvalidArgument("the stream is not a mock device's own");
    Control& control = timeline->control();
    const MockCall call = {.kind = kind,
                           .stream = timeline->number(),
                           .bytes = from.rows * from.columns * SizeOf(from.dtype)};
    return control.Call(call, [&](const Control::Started& started) {
      Work work = {.call = Describe(started.call)};
      auto accesses = Resolve({{"from", from}, {"to", to, /*written=*/true}}, control);
      NYBBLE_RETURN_IF_ERROR(control.Report(work.call, accesses.status()));
      work.accesses = *std::move(accesses);
      work.join = [group = group_, rank = rank_, kind](Work& queued, Timeline& where) {
        group->Join(rank, kind, queued, where);
      };
      return Submit(*timeline, std::move(work));
    });
  }

  const std::shared_ptr<Group> group_;
  const int rank_;
};

}  // namespace
}  // namespace mock

absl::StatusOr<std::vector<Communicator>> testing::JoinMockDevices(
    std::span<ComputeBackend* const> backends, const MockGroupOptions& options) {
  if (backends.empty()) return InvalidArgument("a group needs at least one backend");
  return CatchOutOfMemory([&]() -> absl::StatusOr<std::vector<Communicator>> {
    std::vector<std::shared_ptr<mock::Control>> devices;
    for (ComputeBackend* backend : backends) {
      auto* control = dynamic_cast<mock::Control*>(
          backend != nullptr ? backend->FindExtension<MockControl>() : nullptr);
      const std::shared_ptr<mock::Control> device =
          control != nullptr ? control->shared_from_this() : nullptr;
      if (device == nullptr || std::ranges::count(devices, device) != 0) {
        return InvalidArgument("backend %d is not a mock, or is listed twice", devices.size());
      }
      devices.push_back(device);
    }
    // A deadline must fit in the clock.
    const auto patience =
        std::clamp<std::chrono::milliseconds>(options.patience, {}, std::chrono::years(1));
    const auto group = std::make_shared<mock::Group>(devices, patience);
    std::vector<Communicator> communicators(backends.size());
    for (int rank = 0; rank < group->ranks(); ++rank) {
      NYBBLE_ASSIGN_OR_RETURN(
          communicators[rank],
          Communicator::Create(*backends[rank],
                               std::make_unique<mock::MockTransport>(group, rank)));
    }
    return communicators;
  });
}

}  // namespace nybble
