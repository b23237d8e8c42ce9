// How plugin.cc reaches a vendor's devices. Each plug-in defines these.

#ifndef NYBBLE_BACKENDS_GPU_DRIVER_H_
#define NYBBLE_BACKENDS_GPU_DRIVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backends/gpu/vendor.h"
#include "nybble/device.h"

namespace nybble::gpu::driver {

// NotFound if there is no driver or no device, and Unavailable if those that there are do not work.
absl::StatusOr<int> CountDevices();
// Of a device that exists. It creates no context there. Its status says if the build has no code
// for it.
absl::StatusOr<DeviceDescription> DescribeDevice(int index);
absl::StatusOr<std::shared_ptr<Vendor>> OpenDevice(DeviceDescription description);

}  // namespace nybble::gpu::driver

#endif  // NYBBLE_BACKENDS_GPU_DRIVER_H_
