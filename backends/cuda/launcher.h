#ifndef NYBBLE_BACKENDS_CUDA_LAUNCHER_H_
#define NYBBLE_BACKENDS_CUDA_LAUNCHER_H_

#include <cstddef>
#include <mutex>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "backends/cuda/plan.h"
#include "backends/cuda/tiles.h"
#include "backends/gpu/tuned_products.h"

namespace nybble::cuda {

FormatTable TableOf(Format format);

// Launches kernels on one device, which must be current. Any thread may call it.
class Launcher {
 public:
  // Finds out what the chip, and this build's code for it, can do. It comes before all else.
  absl::Status Open(int device);

  const Chip& chip() const { return chip_; }

  absl::Status Launch(const gpu::KernelCall& call, const gpu::Launch& launch, void* stream);
  // The one to three launches of a product.
  absl::Status Run(const Plan& plan, const gpu::ProductRequest& request,
                   std::span<std::byte> scratch, void* stream);

 private:
  absl::Status Configure(const void* kernel);
  absl::Status MeasureClusters();
  Chip chip_;
  bool has_dependent_launch_ = false;

  std::mutex mutex_;
  absl::flat_hash_set<const void*> configured_;
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_LAUNCHER_H_
