#include "backends/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "backends/cpu/choice.h"
#include "backends/cpu/execute.h"
#include "backends/cpu/host.h"
#include "backends/cpu/layout.h"
#include "backends/cpu/nodes.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/queue.h"
#include "backends/cpu/thread_pool.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "nybble/borrowed_threads.h"
#include "nybble/buffer.h"
#include "nybble/compute_backend.h"
#include "nybble/extensions.h"

namespace nybble::cpu {
namespace {

constexpr int kMostThreads = 1024;
constexpr std::int64_t kHugePageBytes = std::int64_t{2} << 20;

class CpuReadProbe final : public ReadProbe {
 public:
  CpuReadProbe(const Kernels& kernels, ThreadPool& threads)
      : kernels_(kernels), threads_(threads) {}

  absl::Status Read(Stream& stream, std::span<const std::byte> bytes) override {
    auto* queue = dynamic_cast<CpuQueue*>(stream.queue());
    if (queue == nullptr || !queue->Uses(threads_)) {
      return InvalidArgument("the stream is empty, or belongs to another backend");
    }
    return CatchOutOfMemory([&] {
      return queue->Submit([this, bytes] {
        constexpr std::int64_t kPiece = 256 << 10;
        threads_.ForEach(CeilDiv(std::ssize(bytes), kPiece), kPiece, [&](std::int64_t piece) {
          kernels_.read(reinterpret_cast<const std::uint8_t*>(&bytes[piece * kPiece]),
                        std::min(kPiece, std::ssize(bytes) - piece * kPiece));
        });
        return absl::OkStatus();
      });
    });
  }

 private:
  const Kernels& kernels_;
  ThreadPool& threads_;
};

class CpuBorrowedThreads final : public BorrowedThreads {
 public:
  explicit CpuBorrowedThreads(const ThreadPool& pool) : pool_(pool) {}

  absl::Status Run(int threads, Team team, absl::FunctionRef<absl::Status()> work) override {
    if (threads < 1 || threads > kMostThreads) {
      return InvalidArgument("a team has from 1 to %d threads, not %d", kMostThreads, threads);
    }
    return CatchOutOfMemory([&] {
      std::optional<absl::Status> status;
      pool_.RunOnTeam(threads, team, [&] { status = CatchOutOfMemory(work); });
      return status ? *status : InvalidArgument("the team did not call member 0");
    });
  }

 private:
  const ThreadPool& pool_;
};

class CpuDevice final : public Device, MemoryGauge {
 public:
  CpuDevice(const std::vector<Isa>& isas, int threads)
      : threads_(threads), chooser_(isas, threads_) {}

  const DeviceDescription& Describe() const override { return description_; }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(const AllocationRequest& request) override {
    // Weights stream faster from huge pages.
    const bool huge = request.bytes >= 2 * kHugePageBytes;
    // The system may promise more than it has, and end the process when that is touched.
    void* memory = nullptr;
    if (request.bytes > largest_allocation_ ||
        posix_memalign(&memory, huge ? kHugePageBytes : Buffer::kAlignment, request.bytes) != 0) {
      return ResourceExhausted("cannot allocate %d bytes of host memory", request.bytes);
    }
    auto* start = static_cast<std::byte*>(memory);
    if (huge) {
      // Both are only advice.
      const std::span pages(start, request.bytes / kHugePageBytes * kHugePageBytes);
      madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
      if (nodes_ != 0) Spread(pages, nodes_);
    }
    if (request.kind != MemoryKind::kPinned) return std::shared_ptr<std::byte>(start, std::free);
    std::shared_ptr<std::byte> owner(start, [this](std::byte* freed) {
      pinned_.Remove(freed);
      std::free(freed);
    });
    pinned_.Add(std::span(start, request.bytes));
    return owner;
  }

  absl::StatusOr<std::int64_t> PackedExpertBytes(const WeightsInfo& info) const override {
    return Layout(info).bytes();
  }

  absl::Status Pack(const WeightsSource& source, std::byte* experts,
                    std::int64_t expert_bytes) override {
    return PackExperts(source, experts, expert_bytes, threads_);
  }

  absl::Status Unpack(const Weights& weights, std::span<std::byte> rows) override {
    UnpackExperts(weights.storage(), rows);
    return absl::OkStatus();
  }

  absl::StatusOr<std::int64_t> Plan(const Operation& operation) const override {
    NYBBLE_ASSIGN_OR_RETURN(const Choice choice, chooser_.Choose(operation));
    return ScratchBytes(operation, choice);
  }

  absl::StatusOr<std::unique_ptr<Queue>> CreateQueue(const StreamOptions& options) override {
    if (options.adopt) return Unimplemented("the CPU has no native streams to adopt");
    return std::make_unique<CpuQueue>(chooser_, pinned_, threads_);
  }

  Extension* FindExtension(std::string_view name) override {
    if (name == KernelControl::kName) return &chooser_;
    if (name == MemoryGauge::kName) return this;
    if (name == BorrowedThreads::kName) return &borrowed_threads_;
    return name == ReadProbe::kName ? &probe_ : nullptr;
  }

 private:
  absl::StatusOr<std::int64_t> FreeBytes() const override { return AvailableBytes(""); }

  ThreadPool threads_;
  Chooser chooser_;
  PinnedMemory pinned_;
  CpuBorrowedThreads borrowed_threads_{threads_};
  CpuReadProbe probe_{*chooser_.default_isa().kernels, threads_};
  const std::uint64_t nodes_ = NodesToSpreadOver();
  const std::int64_t largest_allocation_ = MemoryBytes(/*with_swap=*/true);
  const DeviceDescription description_ = {
      .backend = "cpu",
      .name = absl::StrFormat("%s (%s)", ProcessorName(), chooser_.default_isa().name),
      .memory_bytes = MemoryBytes(/*with_swap=*/false),
      .arithmetic =
          HasIntegerKernels(chooser_.default_isa()) ? Arithmetic::kInt8 : Arithmetic::kF32,
      .fields = {Field::kInputScale, Field::kBias, Field::kActivation, Field::kAccumulate,
                 Field::kPrecision, Field::kBatchInvariant, Field::kRowIds, Field::kNorm,
                 Field::kGating, Field::kExpertPlaces, Field::kRequireFinite},
      .packing_id = "panels of 16",
      .host_threads = threads_.threads(),
  };
};

// All that the processor has, or the one that NYBBLE_CPU_ISA names.
absl::StatusOr<std::vector<Isa>> AllowedIsas() {
  std::vector<Isa> isas = SupportedIsas();
  const char* wanted = std::getenv("NYBBLE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (wanted == nullptr || *wanted == '\0') return isas;
  std::string names;
  for (const Isa& isa : isas) {
    if (isa.name == absl::AsciiStrToLower(wanted)) return std::vector{isa};
    absl::StrAppendFormat(&names, "%s%s", names.empty() ? "" : ", ", isa.name);
  }
  return Unavailable("NYBBLE_CPU_ISA is \"%s\", but this processor runs only %s", wanted, names);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Device>> CreateDevice(const BackendOptions& options) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    return InvalidArgument("cannot use %d threads: the most is %d", options.threads, kMostThreads);
  }
  NYBBLE_ASSIGN_OR_RETURN(const std::vector<Isa> isas, AllowedIsas());
  return std::make_shared<CpuDevice>(isas, options.threads != 0 ? options.threads : UsableCores());
}

BackendFactory Factory() {
  return {.create = [](int index, const BackendOptions& options)
              -> absl::StatusOr<std::unique_ptr<ComputeBackend>> {
    if (index != 0) return Unavailable("there is no cpu:%d; all the cores are cpu:0", index);
    NYBBLE_ASSIGN_OR_RETURN(std::shared_ptr<Device> device, CreateDevice(options));
    return MakeBackend(std::move(device));
  }};
}

}  // namespace nybble::cpu
