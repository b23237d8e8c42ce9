#include "nybble/mpi_communicator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/fork_guard.h"
#include "base/half.h"
#include "base/status.h"

namespace nybble {
namespace {

// MPI has no 16-bit floats, so those are summed in f32, this many at a time.
constexpr std::int64_t kWidenedValues = 1 << 18;
constexpr std::int64_t kMaxCount = INT_MAX;

// Any other call of MPI outside its lifetime aborts.
absl::Status CheckMpiIsRunning() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (initialized != 0 && finalized == 0) return absl::OkStatus();
  return FailedPrecondition("MPI %s", finalized != 0 ? "has been finalized" : "is not initialized");
}

absl::Status Check(int error, std::string_view doing) {
  if (error == MPI_SUCCESS) return absl::OkStatus();
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(error, text.data(), &length);
  return Unavailable("MPI, %s: %s", doing, std::string_view(text.data(), length));
}

std::int64_t Count(const TensorView& view) { return view.rows * view.columns; }

// The calls themselves, which block. Queued work shares it with the transport.
class Link {
 public:
  explicit Link(MPI_Comm own) : own_(own) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() {
    if (!fork_guard_.HasForked() && CheckMpiIsRunning().ok()) MPI_Comm_free(&own_);
  }

  using Call = int (Link::*)(const TensorView& from, const TensorView& to);

  // A host function cannot fail, so after a failure `to` is all NaN, and `Health` says why.
  void Run(Call call, const TensorView& from, const TensorView& to) {
    if (error_ == MPI_SUCCESS) {
      int finalized = 0;
      MPI_Finalized(&finalized);
      error_ = finalized == 0 ? (this->*call)(from, to) : MPI_ERR_COMM;
    }
    if (error_ != MPI_SUCCESS) std::memset(to.data, 0xFF, Count(to) * SizeOf(to.dtype));
  }

  absl::Status Health() const {
    NYBBLE_RETURN_IF_ERROR(CheckMpiIsRunning());
    return Check(error_, "in a collective");
  }

  int Sum(const TensorView& from, const TensorView& to) {
    const DType dtype = from.dtype;
    const std::int64_t size = SizeOf(dtype);
    const std::int64_t piece = dtype == DType::kF32 ? kMaxCount : kWidenedValues;
    for (std::int64_t done = 0; done < Count(from); done += piece) {
      const int count = static_cast<int>(std::min(piece, Count(from) - done));
      const auto* input = static_cast<const std::uint8_t*>(from.data) + done * size;
      auto* output = static_cast<std::uint8_t*>(to.data) + done * size;
      const int error = dtype == DType::kF32
                            ? MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, count,
                                            MPI_FLOAT, MPI_SUM, own_)
                            : SumWidened(dtype, input, output, count);
      if (error != MPI_SUCCESS) return error;
    }
    return MPI_SUCCESS;
  }

  int Gather(const TensorView& from, const TensorView& to) {
    const auto* start = static_cast<const std::byte*>(to.data);
    const auto* own = static_cast<const std::byte*>(from.data);
    const bool in_place = own >= start && own < start + Count(to) * SizeOf(to.dtype);
    const int bytes = static_cast<int>(Count(from) * SizeOf(from.dtype));
    return MPI_Allgather(in_place ? MPI_IN_PLACE : own, bytes, MPI_BYTE, to.data, bytes, MPI_BYTE,
                         own_);
  }

 private:
  int SumWidened(DType dtype, const std::uint8_t* input, std::uint8_t* output, int count) {
    for (int i = 0; i < count; ++i) widened_[i] = ReadFloat(input + 2 * i, dtype);
    const int error = MPI_Allreduce(MPI_IN_PLACE, widened_.data(), count, MPI_FLOAT, MPI_SUM, own_);
    for (int i = 0; i < count; ++i) WriteFloat(widened_[i], dtype, output + 2 * i);
    return error;
  }

  MPI_Comm own_;
  const ForkGuard fork_guard_;
  std::atomic<int> error_ = MPI_SUCCESS;
  std::vector<float> widened_ = std::vector<float>(kWidenedValues);
};

class MpiTransport final : public Transport {
 public:
  MpiTransport(std::shared_ptr<Link> link, int rank, int ranks)
      : link_(std::move(link)), rank_(rank), ranks_(ranks) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  absl::Status AllReduce(Stream& stream, const TensorView& from, const TensorView& to) override {
    return Enqueue(&Link::Sum, stream, from, to);
  }

  absl::Status AllGather(Stream& stream, const TensorView& from, const TensorView& to) override {
    if (const std::int64_t bytes = Count(from) * SizeOf(from.dtype); bytes > kMaxCount) {
      return Unimplemented("MPI gathers at most %d bytes from a rank, not %d", kMaxCount, bytes);
    }
    return Enqueue(&Link::Gather, stream, from, to);
  }

  absl::Status Health() const override { return link_->Health(); }

 private:
  absl::Status Enqueue(Link::Call call, Stream& stream, const TensorView& from,
                       const TensorView& to) {
    const auto run = [link = link_, call](std::span<const TensorView> views) {
      link->Run(call, views[0], views[1]);
    };
    NYBBLE_RETURN_IF_ERROR(stream.Run(HostFunction{.function = run, .views = {from, to}}));
    return Health();  // The CPU has run it already, unless it is capturing.
  }

  const std::shared_ptr<Link> link_;
  const int rank_;
  const int ranks_;
};

}  // namespace

absl::StatusOr<Communicator> AdoptMpiCommunicator(ComputeBackend& backend, MPI_Comm communicator) {
  constexpr std::string_view kDoing = "adopting a communicator";
  NYBBLE_RETURN_IF_ERROR(CheckMpiIsRunning());
  if (communicator == MPI_COMM_NULL) return InvalidArgument("the communicator is MPI_COMM_NULL");
  if (backend.Describe().host_threads == 0) {
    return Unimplemented("MPI serves backends that compute on the host, and %s does not",
                         backend.Describe().backend);
  }
  int joins_two_groups = 0;
  NYBBLE_RETURN_IF_ERROR(Check(MPI_Comm_test_inter(communicator, &joins_two_groups), kDoing));
  if (joins_two_groups != 0) return InvalidArgument("an inter-communicator is not one group");
  return CatchOutOfMemory([&]() -> absl::StatusOr<Communicator> {
    MPI_Comm own = MPI_COMM_NULL;
    NYBBLE_RETURN_IF_ERROR(Check(MPI_Comm_dup(communicator, &own), kDoing));
    auto link = std::make_shared<Link>(own);
    int rank = 0;
    int ranks = 0;
    NYBBLE_RETURN_IF_ERROR(Check(MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN), kDoing));
    NYBBLE_RETURN_IF_ERROR(Check(MPI_Comm_rank(own, &rank), kDoing));
    NYBBLE_RETURN_IF_ERROR(Check(MPI_Comm_size(own, &ranks), kDoing));
    absl::StatusOr<Communicator> adopted =
        Communicator::Create(backend, std::make_unique<MpiTransport>(link, rank, ranks));
    // A rank with no communicator could never tell the others.
    int failed = adopted.ok() ? 0 : 1;
    NYBBLE_RETURN_IF_ERROR(
        Check(MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_SUM, own), kDoing));
    if (failed == 0 || !adopted.ok()) return adopted;
    return Unavailable("%d of %d ranks could not make their communicators", failed, ranks);
  });
}

}  // namespace nybble
