#include <cuda.h>
#include <cuda_runtime_api.h>

#include <utility>

#include "backends/cuda/attention_table.h"
#include "backends/cuda/cublas_gemm.h"
#include "backends/cuda/cuda_api.h"
#include "backends/cuda/cuda_status.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/plan_cache.h"
#include "backends/cuda/targets.h"
#include "backends/gpu/driver.h"
#include "backends/gpu/runtime_vendor.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

class CudaVendor final : public gpu::RuntimeVendor<CudaApi> {
 public:
  explicit CudaVendor(DeviceDescription description) : description_(std::move(description)) {}

  ~CudaVendor() override {
    if (set_context_ != nullptr) Release([&] { cublas_.Close(); });
  }

  absl::Status Open() {
    NYBBLE_ASSIGN_OR_RETURN(get_context_, FindInDriver<decltype(get_context_)>("cuCtxGetCurrent"));
    NYBBLE_ASSIGN_OR_RETURN(set_context_, FindInDriver<decltype(set_context_)>("cuCtxSetCurrent"));
    return gpu::OnDevice(*this, [&] {
      get_context_(&own_context_);
      return launcher_.Open(description_.index);
    });
  }

  // The context is saved and not the device's number, because restoring that would create a context
  // on device 0 for a thread that had none.
  absl::StatusOr<ThreadState> Enter() override {
    CUcontext earlier = nullptr;
    get_context_(&earlier);
    if (!IsOwn(earlier)) {
      NYBBLE_RETURN_IF_ERROR(Check(cudaSetDevice(description_.index), "selecting the device"));
    }
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    return ThreadState{.context = earlier, .capture_mode = mode};
  }

  void Leave(const ThreadState& earlier) override {
    auto mode = static_cast<cudaStreamCaptureMode>(earlier.capture_mode);
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (!IsOwn(earlier.context)) set_context_(static_cast<CUcontext>(earlier.context));
  }

  DeviceDescription Describe() const override { return description_; }
  int multiprocessors() const override { return launcher_.chip().multiprocessors; }

  std::vector<std::string> CollectiveLibraries() const override { return {"libnccl.so.2"}; }

  std::vector<std::string> TunedKernelNames() const override {
    std::vector<std::string> names;
    for (const Tile& tile : kTiles) {
      if (launcher_.chip().CanRun(tile)) names.emplace_back(tile.name);
    }
    return names;
  }

  gpu::CommonKernels common_kernels() const override { return MakeCommonTable().portable; }
  gpu::FormatKernels format_kernels(Format format) const override {
    return TableOf(format).portable;
  }

  gpu::AttentionKernels attention_kernels() const override {
    gpu::AttentionKernels kernels = MakeAttentionTable();
    if (!launcher_.chip().has_mma) kernels.tensor = {};
    return kernels;
  }

  absl::Status LaunchKernel(const gpu::KernelCall& call, const gpu::Launch& launch,
                            void* stream) override {
    return launcher_.Launch(call, launch, stream);
  }

  std::optional<gpu::ProductChoice> ChooseTunedKernel(
      const gpu::ProductRequest& request) const override {
    if (request.precision != Precision::kDefault) return std::nullopt;
    const std::optional<Plan> plan = plans_.Choose(request, launcher_.chip());
    if (!plan) return std::nullopt;
    return gpu::ProductChoice{kTiles[plan->tile].name, plan->scratch_bytes, plan->prepares};
  }

  absl::Status RunTunedKernel(const gpu::ProductRequest& request, std::span<std::byte> scratch,
                              void* stream) override {
    const std::optional<Plan> plan = plans_.Choose(request, launcher_.chip());
    if (!plan) return Unimplemented("no tensor-core kernel can compute this product");
    return launcher_.Run(*plan, request, scratch, stream);
  }

  std::optional<std::int64_t> LibraryGemmScratch(const gpu::GemmArguments& gemm) const override {
    return CublasGemm::ScratchBytes(gemm);
  }

  absl::Status RunLibraryGemm(const gpu::GemmArguments& gemm, const gpu::Target& target) override {
    return cublas_.Run(gemm, target.scratch, target.stream);
  }

 private:
  bool IsOwn(const void* context) const { return context != nullptr && context == own_context_; }

  const DeviceDescription description_;

  decltype(&cuCtxGetCurrent) get_context_ = nullptr;
  decltype(&cuCtxSetCurrent) set_context_ = nullptr;
  CUcontext own_context_ = nullptr;
  Launcher launcher_;
  mutable PlanCache plans_;
  CublasGemm cublas_;
};

}  // namespace
}  // namespace nybble::cuda

namespace nybble::gpu::driver {

using cuda::Check;

absl::StatusOr<int> CountDevices() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) {
    return NotFound("no NVIDIA driver is installed");
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver) {
    return Unavailable("the NVIDIA driver is for CUDA %d.%d, and this build needs %d.0",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (error == cudaSuccess) return count;
  return (error == cudaErrorNoDevice ? NotFound : Unavailable)(
      "%s", Check(error, "counting devices").message());
}

absl::StatusOr<DeviceDescription> DescribeDevice(int index) {
  cudaDeviceProp properties = {};
  NYBBLE_RETURN_IF_ERROR(
      Check(cudaGetDeviceProperties(&properties, index), "describing the device"));
  return DeviceDescription{.backend = "cuda",
                           .index = index,
                           .name = properties.name,
                           .memory_bytes = static_cast<std::int64_t>(properties.totalGlobalMem),
                           .arithmetic = Arithmetic::kF16,
                           .status = cuda::CheckCompiledFor(
                               10 * properties.major + properties.minor, NYBBLE_NVIDIA_TARGETS)};
}

absl::StatusOr<std::shared_ptr<Vendor>> OpenDevice(DeviceDescription description) {
  auto vendor = std::make_shared<cuda::CudaVendor>(std::move(description));
  NYBBLE_RETURN_IF_ERROR(vendor->Open());
  return vendor;
}

}  // namespace nybble::gpu::driver
