// The conformance suite on an emulated GPU: the real host layer and the kernels that HIP compiles,
// with waves of 64 lanes and of 32. With 32 it also has a BLAS, and CUDA's kernel for prompts.

#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "backends/gpu/blas_call.h"
#include "backends/gpu/float_vendor.h"
#include "backends/gpu/gpu_device.h"
#include "base/half.h"
#include "nybble/testing/conformance.h"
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

class EmulatedVendor final : public FloatVendor<Runtime> {
 public:
  explicit EmulatedVendor(int wave_lanes) : wave_lanes_(wave_lanes) {}

  absl::StatusOr<ThreadState> Enter() override { return ThreadState{}; }
  void Leave(const ThreadState& /*earlier*/) override {}

  DeviceDescription Describe() const override {
    return {.backend = "emulated",
            .name = "Emulated GPU",
            .memory_bytes = Runtime::kMemoryBytes,
            // CUDA's attention rounds to f16.
            .arithmetic = wave_lanes_ == kLanes ? Arithmetic::kF16 : Arithmetic::kF32};
  }
  int multiprocessors() const override { return 4; }

  AttentionKernels attention_kernels() const override {
    AttentionKernels kernels = FloatAttentionKernels();
    if (wave_lanes_ != kLanes) kernels.tensor = {};
    return kernels;
  }

  absl::Status LaunchKernel(const KernelCall& call, const Launch& launch, void* stream) override {
    const Grid grid = {static_cast<unsigned>(launch.blocks), static_cast<unsigned>(launch.threads),
                       wave_lanes_};
    const std::vector<std::byte> arguments(call.arguments().begin(), call.arguments().end());
    return Runtime::Queue(AsStream(stream), [=] {
      return RunGrid(grid, [&] { call.CallOnHost(arguments.data()); });
    });
  }

  std::optional<std::int64_t> LibraryGemmScratch(const GemmArguments& gemm) const override {
    return wave_lanes_ == kLanes && BlasCall::For(gemm) ? std::optional(0) : std::nullopt;
  }
  absl::Status RunLibraryGemm(const GemmArguments& gemm, const Target& target) override {
    return Runtime::Queue(AsStream(target.stream),
                          [gemm] { return RunBlas(BlasCall::For(gemm).value(), gemm.accumulate); });
  }

 private:
  const int wave_lanes_;
};

}  // namespace
}  // namespace nybble::gpu::emulator

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  for (const int lanes : {64, 32}) {
    const auto create = [lanes] {
      return nybble::MakeBackend(nybble::gpu::MakeGpuDevice(
          std::make_shared<nybble::gpu::emulator::EmulatedVendor>(lanes)));
    };
    nybble::testing::RegisterConformanceTests(
        {.name = "wave" + std::to_string(lanes), .create = create});
  }
  return RUN_ALL_TESTS();
}
