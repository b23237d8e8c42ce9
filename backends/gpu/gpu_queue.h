#ifndef NYBBLE_BACKENDS_GPU_GPU_QUEUE_H_
#define NYBBLE_BACKENDS_GPU_GPU_QUEUE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backends/gpu/dispatcher.h"
#include "backends/gpu/vendor.h"
#include "nybble/device.h"

namespace nybble::gpu {

// A queue on one of the vendor's streams. It borrows both arguments, which belong to the device.
absl::StatusOr<std::unique_ptr<Queue>> CreateGpuQueue(Vendor& vendor, const Dispatcher& dispatcher,
                                                      const StreamOptions& options);

// The queue's stream, for one launch of the backend's own. Unlike `native_handle`, this does not
// stop it from fusing in later captures.
void* StreamForLaunch(Queue& queue);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_GPU_QUEUE_H_
