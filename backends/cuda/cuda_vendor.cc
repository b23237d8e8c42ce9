#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <utility>

#include "backends/cuda/cublas_gemm.h"
#include "backends/cuda/cuda_api.h"
#include "backends/cuda/cuda_status.h"
#include "backends/cuda/hopper_arguments.h"
#include "backends/cuda/kernel_tables.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/targets.h"
#include "backends/gpu/driver.h"
#include "backends/gpu/matrix/matrix_products.h"
#include "backends/gpu/runtime_vendor.h"
#include "backends/gpu/tile_formats.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

FormatTable TableOf(Format format) {
  FormatTable table = {};
  gpu::VisitFormat(format, [&]<Format kFormat>() { table = TableFor<kFormat>(); });
  return table;
}

class CudaVendor final : public gpu::RuntimeVendor<CudaApi> {
 public:
  explicit CudaVendor(DeviceDescription description) : description_(std::move(description)) {}

  ~CudaVendor() override {
    if (set_context_ != nullptr) Release([&] { cublas_.Close(); });
  }

  absl::Status Open() {
    NYBBLE_ASSIGN_OR_RETURN(get_context_, FindInDriver<decltype(get_context_)>("cuCtxGetCurrent"));
    NYBBLE_ASSIGN_OR_RETURN(set_context_, FindInDriver<decltype(set_context_)>("cuCtxSetCurrent"));
    NYBBLE_RETURN_IF_ERROR(gpu::OnDevice(*this, [&] {
      get_context_(&own_context_);
      return launcher_.Open(description_.index, PassTable(), NYBBLE_HAS_SM_90A);
    }));
    gpu::MatrixKernels kernels = {.tiles_of = [](Format format) { return TableOf(format).tiles; },
                                  .passes = PassTable(),
                                  .attention = AttentionTable(),
                                  .hopper_arguments = HopperArgumentsOf};
    if (launcher_.chip().has_wgmma) AddHopperPrompts(kernels.attention);
    matrices_ = std::make_unique<gpu::MatrixProducts>(launcher_.chip(), kernels);
    return absl::OkStatus();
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

  std::vector<std::string> TunedKernelNames() const override { return matrices_->KernelNames(); }

  gpu::CommonKernels common_kernels() const override { return CommonTable(); }
  gpu::RecurrentKernels recurrent_kernels() const override { return gpu::RecurrentTable(); }
  gpu::FormatKernels format_kernels(Format format) const override {
    return TableOf(format).portable;
  }

  gpu::AttentionKernels attention_kernels() const override {
    return matrices_->attention_kernels();
  }

  absl::Status LaunchKernel(const gpu::KernelCall& call, const gpu::Launch& launch,
                            void* stream) override {
    return launcher_.Launch(call, launch, stream);
  }

  std::optional<gpu::ProductChoice> ChooseTunedKernel(
      const gpu::ProductRequest& request) const override {
    return matrices_->Choose(request);
  }

  absl::Status RunTunedKernel(const gpu::ProductRequest& request, std::span<std::byte> scratch,
                              void* stream) override {
    return matrices_->Run(request, scratch, *this, stream);
  }

  const gpu::MatrixProducts* matrix_products() const override { return matrices_.get(); }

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
  std::unique_ptr<gpu::MatrixProducts> matrices_;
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
