// A plug-in for a machine with two devices, of which the build has code only for the second.

#include "nybble/plugin.h"
#include "nybble/registry.h"

namespace nybble {
namespace {

BackendFactory MakeFactory() {
  BackendFactory factory;
  factory.create = [](int index, const BackendOptions& /*options*/) {
    return CreateBackend("mock:" + std::to_string(index));
  };
  factory.list_devices = []() -> absl::StatusOr<std::vector<DeviceDescription>> {
    return std::vector<DeviceDescription>{
        {.index = 0, .name = "old", .status = absl::UnavailableError("no code for it")},
        {.index = 1, .name = "new"}};
  };
  return factory;
}

}  // namespace
}  // namespace nybble

NYBBLE_PLUGIN(nybble::MakeFactory)
