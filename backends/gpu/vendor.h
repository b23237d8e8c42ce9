// All that the shared host layer needs from a GPU vendor.

#ifndef NYBBLE_BACKENDS_GPU_VENDOR_H_
#define NYBBLE_BACKENDS_GPU_VENDOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernel_arguments.h"
#include "nybble/buffer.h"
#include "nybble/device.h"

namespace nybble::gpu {

// One of the vendor's streams, events or graphs, which destroys itself on any thread.
using Handle = std::shared_ptr<void>;

struct Launch {
  const void* kernel = nullptr;
  std::int64_t blocks = 1;
  int threads = kBlockThreads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
  // The kernel may start before the previous one ends, and waits for it by itself.
  bool is_dependent = false;
  // It is so short that it should leave room for the product after it to start, and needs no cache.
  bool is_brief = false;
};

// Where work goes, and what it may use.
struct Target {
  void* stream;
  DeferredFaults* faults;
  std::span<std::byte> scratch;
  // What the vendor's library keeps for this stream. It starts empty, and lives as long as the
  // stream and its graphs.
  Handle* library_state;
};

// A product for the vendor's own kernels to consider.
struct ProductRequest {
  Product product;
  bool batch_invariant = false;
  std::string_view forced = {};  // A kernel or family that must be used.
  // The last product had the same input, and left it prepared in the same scratch.
  bool is_prepared = false;
  Precision precision = Precision::kDefault;
  // Earlier work may be writing the weights, so nothing may start before that has ended.
  bool weights_may_change = true;
};

struct ProductChoice {
  std::string_view kernel;
  std::int64_t scratch_bytes = 0;
  bool prepares = false;  // Its input is in scratch afterwards.
};

// One device of one vendor. Any thread may call it, between `Enter` and `Leave`.
class Vendor {
 public:
  virtual ~Vendor() = default;

  // Makes the device current, and lets this thread allocate while others capture. The result is
  // what `Leave` needs to put everything back.
  struct ThreadState {
    void* context = nullptr;
    int device = 0;
    int capture_mode = 0;
  };
  virtual absl::StatusOr<ThreadState> Enter() = 0;
  virtual void Leave(const ThreadState& earlier) = 0;

  // These three need no `Enter`. The description's `fields` are left to the host layer.
  virtual DeviceDescription Describe() const = 0;
  virtual int multiprocessors() const = 0;
  virtual std::vector<std::string> TunedKernelNames() const = 0;

  // The memory frees itself on any thread, once the device has finished all queued work.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(std::int64_t bytes,
                                                              MemoryKind kind) = 0;
  virtual bool IsPinned(const void* address) = 0;
  virtual absl::Status CopyBytes(void* to, const void* from, std::int64_t bytes, void* stream) = 0;
  virtual absl::Status SetBytes(void* to, std::uint8_t value, std::int64_t bytes, void* stream) = 0;

  virtual absl::StatusOr<Handle> CreateStream() = 0;
  virtual absl::Status SynchronizeStream(void* stream) = 0;
  virtual absl::Status CallOnHost(void (*function)(void*), void* argument, void* stream) = 0;

  virtual absl::StatusOr<Handle> RecordEvent(bool timed, void* stream) = 0;
  virtual absl::Status WaitForEvent(void* event, void* stream) = 0;
  virtual absl::Status SynchronizeEvent(void* event) = 0;
  virtual absl::StatusOr<double> SecondsBetween(void* earlier, void* later) = 0;

  virtual bool IsCapturing(void* stream) = 0;
  virtual absl::Status BeginCapture(void* stream) = 0;
  virtual absl::StatusOr<Handle> EndCapture(void* stream) = 0;
  virtual absl::Status LaunchGraph(void* graph, void* stream) = 0;

  virtual CommonKernels common_kernels() const = 0;
  virtual FormatKernels format_kernels(Format format) const = 0;
  virtual AttentionKernels attention_kernels() const = 0;
  // `arguments` points to the kernel's one parameter.
  virtual absl::Status LaunchKernel(const Launch& launch, const void* arguments, void* stream) = 0;

  // The vendor's fast kernels, and its library for dense products. An empty answer leaves
  // the work to the portable kernel.
  virtual std::optional<ProductChoice> ChooseTunedKernel(const ProductRequest& request) const = 0;
  virtual absl::Status RunTunedKernel(const ProductRequest& request, std::span<std::byte> scratch,
                                      void* stream) = 0;
  virtual std::optional<std::int64_t> LibraryGemmScratch(const GemmArguments& gemm) const = 0;
  virtual absl::Status RunLibraryGemm(const GemmArguments& gemm, const Target& target) = 0;

  // The sonames of its library with NCCL's interface, if it has one. It needs no `Enter`.
  virtual std::vector<std::string> CollectiveLibraries() const { return {}; }
};

// Runs `work`, which returns a Status or a StatusOr, with the vendor's device current.
template <typename Work>
auto OnDevice(Vendor& vendor, const Work& work) -> decltype(work()) {
  const absl::StatusOr<Vendor::ThreadState> earlier = vendor.Enter();
  if (!earlier.ok()) return earlier.status();
  const auto leave = [&](Vendor* entered) { entered->Leave(*earlier); };
  const std::unique_ptr<Vendor, decltype(leave)> scope(&vendor, leave);
  return work();
}

// Whether forcing `forced` allows the kernel called `name`.
constexpr bool Allows(std::string_view forced, std::string_view name) {
  return forced.empty() || name == forced ||
         (name.starts_with(forced) && name[forced.size()] == '/');
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_VENDOR_H_
