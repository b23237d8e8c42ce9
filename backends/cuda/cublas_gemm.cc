#include "backends/cuda/cublas_gemm.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <algorithm>
#include <string>

#include "backends/gpu/blas_call.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

// What NVIDIA recommends for Hopper, and what is enough before it and for small products.
constexpr std::int64_t kLargeWorkspaceBytes = std::int64_t{32} << 20;
constexpr std::int64_t kSmallWorkspaceBytes = std::int64_t{4} << 20;

struct Cublas {
  // The header overloads this one for C++.
  using GemmFunction = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int,
                                      int, int, const void*, const void*, cudaDataType, int,
                                      const void*, cudaDataType, int, const void*, void*,
                                      cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t);

  decltype(&cublasCreate_v2) create;
  decltype(&cublasDestroy_v2) destroy;
  decltype(&cublasSetMathMode) set_math_mode;
  decltype(&cublasSetStream_v2) set_stream;
  decltype(&cublasSetWorkspace_v2) set_workspace;
  decltype(&cublasGetStatusString) status_text;
  GemmFunction* gemm;
};

// The application's or the system's, or else that of the toolkit which built this.
std::optional<Cublas> LoadCublas() {
  const std::string name = absl::StrFormat("libcublas.so.%d", CUBLAS_VER_MAJOR);
  void* library = nullptr;
  for (const char* folder : {"", NYBBLE_CUDA_ROOT "/lib64/", NYBBLE_CUDA_ROOT "/lib/"}) {
    if (library == nullptr) library = dlopen((folder + name).c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  const auto find = [&]<typename Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    return function != nullptr;
  };
  Cublas cublas = {};
  const bool is_whole =
      library != nullptr && find(cublas.create, "cublasCreate_v2") &&
      find(cublas.destroy, "cublasDestroy_v2") && find(cublas.set_math_mode, "cublasSetMathMode") &&
      find(cublas.set_stream, "cublasSetStream_v2") &&
      find(cublas.set_workspace, "cublasSetWorkspace_v2") &&
      find(cublas.status_text, "cublasGetStatusString") && find(cublas.gemm, "cublasGemmEx");
  return is_whole ? std::optional(cublas) : std::nullopt;
}

const std::optional<Cublas>& Library() {
  static const std::optional<Cublas> library = LoadCublas();
  return library;
}

absl::Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return (status == CUBLAS_STATUS_ALLOC_FAILED ? ResourceExhausted : Internal)(
      "cuBLAS: %s", Library()->status_text(status));
}

cudaDataType TypeOf(const TensorView& view) {
  if (view.dtype == DType::kF32) return CUDA_R_32F;
  return view.dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

cublasOperation_t OperationOf(const gpu::BlasCall::Operand& operand) {
  return operand.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

}  // namespace

std::optional<std::int64_t> CublasGemm::ScratchBytes(const gpu::GemmArguments& gemm) {
  if (!gpu::BlasCall::For(gemm) || !Library()) return std::nullopt;
  const std::int64_t largest = std::max(gemm.a.rows, gemm.b.columns) * gemm.a.columns;
  return largest > (1 << 20) ? kLargeWorkspaceBytes : kSmallWorkspaceBytes;
}

absl::Status CublasGemm::Run(const gpu::GemmArguments& gemm, std::span<std::byte> scratch,
                             void* stream) {
  const std::optional<gpu::BlasCall> call = gpu::BlasCall::For(gemm);
  if (!call || !Library()) return Unimplemented("cuBLAS cannot compute this product");
  const Cublas& cublas = *Library();
  const auto& [a, b, c] = *call;
  const std::lock_guard lock(mutex_);
  if (handle_ == nullptr) {
    cublasHandle_t handle = nullptr;
    NYBBLE_RETURN_IF_ERROR(Check(cublas.create(&handle)));
    handle_ = handle;
  }
  NYBBLE_RETURN_IF_ERROR(
      Check(cublas.set_math_mode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)));
  NYBBLE_RETURN_IF_ERROR(Check(cublas.set_stream(handle_, static_cast<cudaStream_t>(stream))));
  NYBBLE_RETURN_IF_ERROR(Check(cublas.set_workspace(handle_, scratch.data(), scratch.size())));
  // Pedantic, so that no environment variable can turn f32 into something shorter.
  const cublasComputeType_t compute =
      a.view.dtype == DType::kF32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
  const float alpha = 1;
  const float beta = gemm.accumulate ? 1 : 0;
  return Check(cublas.gemm(handle_, OperationOf(a), OperationOf(b), call->m(), call->n(), call->k(),
                           &alpha, a.view.data, TypeOf(a.view), a.pitch, b.view.data,
                           TypeOf(b.view), b.pitch, &beta, c.view.data, TypeOf(c.view), c.pitch,
                           compute, CUBLAS_GEMM_DEFAULT));
}

void CublasGemm::Close() {
  const std::lock_guard lock(mutex_);
  if (handle_ != nullptr) Library()->destroy(handle_);
  handle_ = nullptr;
}

}  // namespace nybble::cuda
