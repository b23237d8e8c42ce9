#include "tests/backends/gpu/emulator/chips.h"

#include <cstring>
#include <utility>
#include <vector>

#include "backends/gpu/blas_call.h"
#include "backends/gpu/shared_vendor.h"
#include "base/half.h"
#include "tests/backends/gpu/emulator/grid.h"
#include "tests/backends/gpu/emulator/runtime.h"

namespace nybble::gpu::emulator {
namespace {

// It reads only what a BLAS library is told: addresses, types, pitches, transposition and sizes.
absl::Status RunBlas(const BlasCall& call, bool accumulate) {
  const auto element = [](const BlasCall::Operand& operand, std::int64_t row, std::int64_t column) {
    if (operand.is_transposed) std::swap(row, column);
    return static_cast<std::uint8_t*>(operand.view.data) +
           (row + column * operand.pitch) * SizeOf(operand.view.dtype);
  };
  const auto read = [&](const BlasCall::Operand& operand, int row, int column) -> double {
    return ReadFloat(element(operand, row, column), operand.view.dtype);
  };
  if (call.c.is_transposed) return absl::InternalError("a BLAS cannot transpose its result");
  for (int row = 0; row < call.m(); ++row) {
    for (int column = 0; column < call.n(); ++column) {
      double sum = accumulate ? read(call.c, row, column) : 0;
      for (int i = 0; i < call.k(); ++i) sum += read(call.a, row, i) * read(call.b, i, column);
      const auto value = static_cast<float>(sum);
      const std::vector<std::byte> bytes = EncodeFloats({&value, 1}, call.c.view.dtype);
      std::memcpy(element(call.c, row, column), bytes.data(), bytes.size());
    }
  }
  return absl::OkStatus();
}

class EmulatedVendor final : public SharedVendor<Runtime> {
 public:
  EmulatedVendor(const EmulatedChip& chip, Quirks quirks) : unit_(chip.unit), quirks_(quirks) {
    quirks_.flushes_subnormals |= unit_.flushes_subnormals;
    UseChip({.multiprocessors = 4,
             .shared_bytes_per_multiprocessor = chip.shared_bytes,
             .unit = unit_,
             .has_clusters = chip.has_clusters},
            chip.kernels());
  }

  absl::StatusOr<ThreadState> Enter() override { return ThreadState{}; }
  void Leave(const ThreadState& /*earlier*/) override {}

  DeviceDescription Describe() const override {
    return {.backend = "emulated",
            .name = "Emulated GPU",
            .memory_bytes = Runtime::kMemoryBytes,
            .arithmetic = Arithmetic::kF16};
  }

  absl::Status LaunchKernel(const KernelCall& call, const Launch& launch, void* stream) override {
    const Grid grid = {static_cast<unsigned>(launch.blocks),
                       static_cast<unsigned>(launch.threads),
                       launch.shared_bytes,
                       unit_.wave_lanes,
                       quirks_,
                       static_cast<unsigned>(launch.cluster_blocks)};
    const std::vector<std::byte> arguments(call.arguments().begin(), call.arguments().end());
    return Runtime::Queue(AsStream(stream), [=] {
      return RunGrid(grid, [&] { call.CallOnHost(arguments.data()); });
    });
  }

  // Chips with waves of 64 have no BLAS, so that the portable kernel runs too.
  std::optional<std::int64_t> LibraryGemmScratch(const GemmArguments& gemm) const override {
    return unit_.wave_lanes == kLanes && BlasCall::For(gemm) ? std::optional(0) : std::nullopt;
  }
  absl::Status RunLibraryGemm(const GemmArguments& gemm, const Target& target) override {
    return Runtime::Queue(AsStream(target.stream),
                          [gemm] { return RunBlas(BlasCall::For(gemm).value(), gemm.accumulate); });
  }

 private:
  const MatrixUnit unit_;
  Quirks quirks_;
};

}  // namespace

std::shared_ptr<Vendor> OpenChip(const EmulatedChip& chip, Quirks quirks) {
  return std::make_shared<EmulatedVendor>(chip, quirks);
}

}  // namespace nybble::gpu::emulator
