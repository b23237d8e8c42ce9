// A stand-in for HIP's plug-in. Its one device is the chip that NYBBLE_EMULATED_CHIP names, and has
// a wrong lane if NYBBLE_WRONG_LANE is set.

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "backends/gpu/driver.h"
#include "backends/gpu/first_use.h"
#include "base/status.h"
#include "tests/backends/gpu/emulator/chips.h"

namespace nybble::gpu::driver {

absl::StatusOr<int> CountDevices() { return 1; }

absl::StatusOr<DeviceDescription> DescribeDevice(int /*index*/) {
  return DeviceDescription{.backend = "hip", .name = "Emulated GPU"};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): real drivers keep it.
absl::StatusOr<std::shared_ptr<Vendor>> OpenDevice(DeviceDescription /*description*/) {
  const char* name = std::getenv("NYBBLE_EMULATED_CHIP");
  const auto* chip = std::ranges::find_if(emulator::kChips, [&](const auto& each) {
    return name != nullptr && each.name == std::string_view(name);
  });
  if (chip == emulator::kChips.end()) return NotFound("NYBBLE_EMULATED_CHIP names no chip");
  auto vendor = OpenChip(*chip, {.has_wrong_lane = std::getenv("NYBBLE_WRONG_LANE") != nullptr});
  NYBBLE_ASSIGN_OR_RETURN(const auto faulty, FindFaultyFamilies(vendor));
  vendor->set_withdrawn(faulty);
  return vendor;
}

}  // namespace nybble::gpu::driver
