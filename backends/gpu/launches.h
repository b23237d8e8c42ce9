// What the files that turn operations into launches share.

#ifndef NYBBLE_BACKENDS_GPU_LAUNCHES_H_
#define NYBBLE_BACKENDS_GPU_LAUNCHES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernel_launcher.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

// Kernels number rows in 32 bits.
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

// AMD counts a grid's threads, and not its blocks, in 32 bits.
inline constexpr std::int64_t kMaxGridThreads = std::int64_t{1} << 31;

inline std::int32_t* Ids(const std::optional<TensorView>& view) {
  return view ? static_cast<std::int32_t*>(view->data) : nullptr;
}

// Element-wise kernels run along rows, so those should be the direction that is close in memory.
inline bool IsBetterTransposed(const TensorView& view) {
  return view.rows > 1 &&
         (view.columns == 1 || std::abs(view.row_stride) < std::abs(view.column_stride));
}

inline absl::Status LaunchWhole(KernelLauncher& launcher, const KernelCall& call, Launch launch,
                                void* stream) {
  launch.is_brief = launch.is_dependent && launch.blocks <= launcher.multiprocessors();
  return launcher.LaunchKernel(call, launch, stream);
}

// For a kernel that loops over its work, so that the grid can be smaller than asked.
inline absl::Status LaunchLooping(KernelLauncher& launcher, const KernelCall& call, Launch launch,
                                  void* stream) {
  launch.blocks = std::min(launch.blocks, std::int64_t{1024} * launcher.multiprocessors());
  return LaunchWhole(launcher, call, launch, stream);
}

// The same, as a dependent launch of that many threads.
inline absl::Status LaunchThreads(KernelLauncher& launcher, const KernelCall& call,
                                  std::int64_t threads, void* stream) {
  return LaunchLooping(launcher, call,
                       {.blocks = CeilDiv(threads, kBlockThreads), .is_dependent = true}, stream);
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_LAUNCHES_H_
