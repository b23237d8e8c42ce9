#ifndef NYBBLE_BACKEND_FACTORY_H_
#define NYBBLE_BACKEND_FACTORY_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "nybble/compute_backend.h"
#include "nybble/device.h"

namespace nybble {

struct BackendOptions {
  // The threads that a backend computes with on the host. Zero means every core that the process
  // may use.
  int threads = 0;
  // Is told why "auto" passed over a GPU that the machine has.
  std::function<void(const absl::Status& reason)> on_fallback = {};
};

// How a kind of backend is listed and created.
struct BackendFactory {
  // The devices, or why there are none. If it is empty, device 0 is created and described.
  std::function<absl::StatusOr<std::vector<DeviceDescription>>()> list_devices = {};
  std::function<absl::StatusOr<std::unique_ptr<ComputeBackend>>(int index, const BackendOptions&)>
      create = {};
};

}  // namespace nybble

#endif  // NYBBLE_BACKEND_FACTORY_H_
