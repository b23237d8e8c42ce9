#include <cstdint>
#include <tuple>
#include <utility>

#include "backends/gpu/driver.h"
#include "backends/gpu/float_vendor.h"
#include "backends/hip/hip_api.h"
#include "backends/hip/hipblas_gemm.h"
#include "backends/hip/targets.h"
#include "base/status.h"

namespace nybble::hip {
namespace {

absl::StatusOr<hipDeviceProp_t> PropertiesOf(int index) {
  hipDeviceProp_t properties = {};
  NYBBLE_RETURN_IF_ERROR(
      HipApi::Check(hipGetDeviceProperties(&properties, index), "describing the device"));
  return properties;
}

class HipVendor final : public gpu::FloatVendor<HipApi> {
 public:
  HipVendor(DeviceDescription description, int multiprocessors)
      : description_(std::move(description)), multiprocessors_(multiprocessors) {}

  absl::StatusOr<ThreadState> Enter() override {
    ThreadState earlier;
    NYBBLE_RETURN_IF_ERROR(HipApi::Check(hipGetDevice(&earlier.device), "finding the device"));
    NYBBLE_RETURN_IF_ERROR(HipApi::Check(hipSetDevice(description_.index), "selecting the device"));
    earlier.capture_mode = HipApi::ExchangeCaptureMode(hipStreamCaptureModeRelaxed);
    return earlier;
  }

  void Leave(const ThreadState& earlier) override {
    HipApi::ExchangeCaptureMode(static_cast<hipStreamCaptureMode>(earlier.capture_mode));
    if (earlier.device != description_.index) std::ignore = hipSetDevice(earlier.device);
  }

  DeviceDescription Describe() const override { return description_; }
  std::vector<std::string> CollectiveLibraries() const override {
#ifdef __HIP_PLATFORM_NVIDIA__
    return {"libnccl.so.2"};
#else
    return {"librccl.so.1"};
#endif
  }
  int multiprocessors() const override { return multiprocessors_; }

  absl::Status LaunchKernel(const gpu::KernelCall& call, const gpu::Launch& launch,
                            void* stream) override {
    void* parameters[] = {const_cast<std::byte*>(call.arguments().data())};
    return HipApi::Check(
        hipLaunchKernel(call.kernel(), dim3(static_cast<std::uint32_t>(launch.blocks)),
                        dim3(launch.threads), parameters, launch.shared_bytes, AsStream(stream)),
        "launching a kernel");
  }

  std::optional<std::int64_t> LibraryGemmScratch(const gpu::GemmArguments& gemm) const override {
    return CanRunOnHipblas(gemm) ? std::optional(0) : std::nullopt;
  }

  // A handle's workspace serves one product at a time, so streams cannot share one.
  absl::Status RunLibraryGemm(const gpu::GemmArguments& gemm, const gpu::Target& target) override {
    gpu::Handle& handle = *target.library_state;
    if (handle == nullptr) {
      NYBBLE_ASSIGN_OR_RETURN(void* created, CreateHipblasHandle(target.stream));
      handle = OwnWith(created, DestroyHipblasHandle);
    }
    return RunOnHipblas(handle.get(), gemm);
  }

 private:
  const DeviceDescription description_;
  const int multiprocessors_;
};

}  // namespace
}  // namespace nybble::hip

namespace nybble::gpu::driver {

absl::StatusOr<int> CountDevices() {
  int count = 0;
  const hipError_t error = hipGetDeviceCount(&count);
  if (error == hipSuccess) return count;
  // HIP's runtime gives the last two as well on a machine with no GPU of its own.
  const bool is_absent = error == hipErrorNoDevice || error == hipErrorInvalidDevice ||
                         error == hipErrorInsufficientDriver;
  return (is_absent ? NotFound : Unavailable)(
      "%s", hip::HipApi::Check(error, "counting devices").message());
}

absl::StatusOr<DeviceDescription> DescribeDevice(int index) {
  NYBBLE_ASSIGN_OR_RETURN(const hipDeviceProp_t properties, hip::PropertiesOf(index));
  DeviceDescription description = {
      .backend = "hip",
      .index = index,
      .name = properties.name,
      .memory_bytes = static_cast<std::int64_t>(properties.totalGlobalMem)};
#ifdef __HIP_PLATFORM_AMD__
  description.status = hip::CheckCompiledFor(properties.gcnArchName, NYBBLE_HIP_TARGETS);
#endif
  return description;
}

absl::StatusOr<std::shared_ptr<Vendor>> OpenDevice(DeviceDescription description) {
  NYBBLE_ASSIGN_OR_RETURN(const hipDeviceProp_t properties, hip::PropertiesOf(description.index));
  return std::make_shared<hip::HipVendor>(std::move(description), properties.multiProcessorCount);
}

}  // namespace nybble::gpu::driver
