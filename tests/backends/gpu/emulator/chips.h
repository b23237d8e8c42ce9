// Emulated GPUs: the real host layer, and the kernels that HIP compiles, under each policy.

#ifndef NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_CHIPS_H_
#define NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_CHIPS_H_

#include <array>
#include <memory>
#include <string_view>

#include "backends/gpu/matrix/matrix_products.h"
#include "backends/gpu/vendor.h"
#include "tests/backends/gpu/emulator/grid.h"
#include "tests/backends/gpu/emulator/policies.h"

namespace nybble::gpu::emulator {

template <typename Policy>
MatrixKernels KernelsUnder() {
  const auto [tiles_of, passes] = ProductsUnder<Policy>();
  return {tiles_of, passes, AttentionUnder<Policy>()};
}

struct EmulatedChip {
  std::string_view name;
  MatrixUnit unit;
  int shared_bytes;
  MatrixKernels (*kernels)();
  bool has_clusters = false;
};

inline constexpr auto kChips = std::to_array<EmulatedChip>({
    {"turing", kTuring, 64 << 10, KernelsUnder<TuringPolicy>},
    {"ampere", kAmpere, 164 << 10, KernelsUnder<AmperePolicy>},
    // Without wgmma and the copy engine.
    {"hopper", kAmpere, 228 << 10, KernelsUnder<AmperePolicy>, /*has_clusters=*/true},
    // Of these it is given only the dot products, which are the same.
    {"rdna2", kRdna2, 64 << 10, KernelsUnder<Rdna3Policy>},
    {"rdna3", kRdna3, 64 << 10, KernelsUnder<Rdna3Policy>},
    {"rdna4", kRdna3, 64 << 10, KernelsUnder<Rdna4Policy>},
    {"cdna2", kCdna2, 64 << 10, KernelsUnder<CdnaPolicy>},
    {"cdna3", kCdna3, 64 << 10, KernelsUnder<CdnaPolicy>},
});

std::shared_ptr<Vendor> OpenChip(const EmulatedChip& chip, Quirks quirks = {});

}  // namespace nybble::gpu::emulator

#endif  // NYBBLE_TESTS_BACKENDS_GPU_EMULATOR_CHIPS_H_
