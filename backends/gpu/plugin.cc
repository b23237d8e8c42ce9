// The entry point of every vendor's plug-in.

#include "nybble/plugin.h"

#include <memory>
#include <utility>
#include <vector>

#include "backends/gpu/driver.h"
#include "backends/gpu/gpu_device.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

absl::StatusOr<std::vector<DeviceDescription>> ListDevices() {
  NYBBLE_ASSIGN_OR_RETURN(const int count, driver::CountDevices());
  std::vector<DeviceDescription> devices;
  for (int index = 0; index < count; ++index) {
    NYBBLE_ASSIGN_OR_RETURN(DeviceDescription description, driver::DescribeDevice(index));
    devices.push_back(CompleteDescription(std::move(description)));
  }
  return devices;
}

absl::StatusOr<std::unique_ptr<ComputeBackend>> Create(int index,
                                                       const BackendOptions& /*options*/) {
  NYBBLE_ASSIGN_OR_RETURN(const int count, driver::CountDevices());
  if (index >= count)
    return Unavailable("there is no device %d: this machine has %d", index, count);
  NYBBLE_ASSIGN_OR_RETURN(DeviceDescription description, driver::DescribeDevice(index));
  NYBBLE_RETURN_IF_ERROR(description.status);
  NYBBLE_ASSIGN_OR_RETURN(std::shared_ptr<Vendor> vendor,
                          driver::OpenDevice(std::move(description)));
  return MakeBackend(MakeGpuDevice(std::move(vendor)));
}

BackendFactory MakeFactory() { return {.list_devices = ListDevices, .create = Create}; }

}  // namespace
}  // namespace nybble::gpu

NYBBLE_PLUGIN(nybble::gpu::MakeFactory)
