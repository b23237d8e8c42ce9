// Launches a run of operations that is known as a whole, as a capture's is. Some neighbours then
// become one kernel, and kernels read early what nothing before them writes. Every operation still
// writes all its outputs, with the bits that it gives alone.

#ifndef NYBBLE_BACKENDS_GPU_FUSION_H_
#define NYBBLE_BACKENDS_GPU_FUSION_H_

#include <span>

#include "absl/status/status.h"
#include "backends/gpu/dispatcher.h"
#include "backends/gpu/vendor.h"
#include "nybble/operation.h"

namespace nybble::gpu {

struct HeldOperation {
  Operation operation;  // One that the dispatcher runs.
  Target target;
};

// The device is current. The stream's last work, if it has any, is no kernel, and so it has ended
// when the first of these starts.
absl::Status RunFused(Vendor& vendor, const Dispatcher& dispatcher,
                      std::span<const HeldOperation> run);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_FUSION_H_
