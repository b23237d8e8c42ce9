// A vendor's builds of the shared kernels, and how one is launched.

#ifndef NYBBLE_BACKENDS_GPU_KERNEL_LAUNCHER_H_
#define NYBBLE_BACKENDS_GPU_KERNEL_LAUNCHER_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/recurrent_arguments.h"
#include "backends/gpu/runtime.h"

namespace nybble::gpu {

// A kernel and its argument, which compile together only if their types agree. It borrows the
// argument.
class KernelCall {
 public:
  template <typename Arguments>
  KernelCall(Kernel<Arguments> kernel, const Arguments& arguments)
      : kernel_(reinterpret_cast<void*>(kernel)),
        arguments_(std::as_bytes(std::span(&arguments, 1))),
        call_([](void* address, const void* copy) {
          reinterpret_cast<Kernel<Arguments>>(address)(*static_cast<const Arguments*>(copy));
        }) {}

  // These two are what a runtime takes.
  void* kernel() const { return kernel_; }
  std::span<const std::byte> arguments() const { return arguments_; }

  // Runs a kernel that was compiled for the host, on a copy of `arguments()`.
  void CallOnHost(const void* copy) const { call_(kernel_, copy); }

 private:
  void* kernel_;
  std::span<const std::byte> arguments_;
  void (*call_)(void* address, const void* copy);
};

struct Launch {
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
  std::string_view forced = {};  // The kernel or family that products must use.
  bool releases_early = false;   // The next kernel gains by starting before this one has waited.
  std::span<const std::uint8_t> upcoming = {};  // Weights that a later kernel will read.
};

class KernelLauncher {
 public:
  virtual ~KernelLauncher() = default;

  virtual int multiprocessors() const = 0;
  virtual CommonKernels common_kernels() const = 0;
  virtual FormatKernels format_kernels(Format format) const = 0;
  virtual AttentionKernels attention_kernels() const = 0;
  virtual RecurrentKernels recurrent_kernels() const = 0;

  // The device must be current.
  virtual absl::Status LaunchKernel(const KernelCall& call, const Launch& launch, void* stream) = 0;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNEL_LAUNCHER_H_
