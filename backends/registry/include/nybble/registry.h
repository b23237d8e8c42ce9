#ifndef NYBBLE_REGISTRY_H_
#define NYBBLE_REGISTRY_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/backend_factory.h"
#include "nybble/compute_backend.h"
#include "nybble/device.h"
#include "nybble/export.h"

namespace nybble {

// `name` is "cuda", "hip", "cpu", "mock", a registered name or a plug-in's, perhaps with a device
// as in "cuda:1". A backend asked for by name never falls back. "auto" means what NYBBLE_BACKEND
// says, if that is set, and otherwise the first that works of CUDA, HIP and the CPU.
NYBBLE_API absl::StatusOr<std::unique_ptr<ComputeBackend>> CreateBackend(
    std::string_view name = "auto", const BackendOptions& options = {});

struct BackendInfo {
  std::string name = {};
  absl::Status status = {};  // Why it is unavailable, if it is.
  std::vector<DeviceDescription> devices = {};
  std::vector<DeviceDescription> unusable_devices = {};  // Each has the reason as its status.
};

// Every backend that `CreateBackend` knows by name, available or not.
NYBBLE_API std::vector<BackendInfo> ListBackends();

// Adds an application's own backend for the life of the process. The name is new, and made of
// lower-case letters, digits, "-" and "_".
NYBBLE_API absl::Status RegisterBackend(std::string_view name, BackendFactory factory);

}  // namespace nybble

#endif  // NYBBLE_REGISTRY_H_
