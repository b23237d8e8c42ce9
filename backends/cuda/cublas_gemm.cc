#include "backends/cuda/cublas_gemm.h"

#include <cublas_v2.h>

#include <algorithm>

#include "backends/gpu/blas_call.h"
#include "base/status.h"

namespace nybble::cuda {
namespace {

// What NVIDIA recommends for Hopper, and what is enough before it and for small products.
constexpr std::int64_t kLargeWorkspaceBytes = std::int64_t{32} << 20;
constexpr std::int64_t kSmallWorkspaceBytes = std::int64_t{4} << 20;

absl::Status Check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return (status == CUBLAS_STATUS_ALLOC_FAILED ? ResourceExhausted : Internal)(
      "cuBLAS: %s", cublasGetStatusString(status));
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
  if (!gpu::BlasCall::For(gemm)) return std::nullopt;
  const std::int64_t largest = std::max(gemm.a.rows, gemm.b.columns) * gemm.a.columns;
  return largest > (1 << 20) ? kLargeWorkspaceBytes : kSmallWorkspaceBytes;
}

absl::Status CublasGemm::Run(const gpu::GemmArguments& gemm, std::span<std::byte> scratch,
                             void* stream) {
  const std::optional<gpu::BlasCall> call = gpu::BlasCall::For(gemm);
  if (!call) return Unimplemented("cuBLAS cannot take these types and strides");
  const auto& [a, b, c] = *call;
  const std::lock_guard lock(mutex_);
  if (handle_ == nullptr) {
    cublasHandle_t handle = nullptr;
    NYBBLE_RETURN_IF_ERROR(Check(cublasCreate(&handle)));
    handle_ = handle;
  }
  NYBBLE_RETURN_IF_ERROR(
      Check(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)));
  NYBBLE_RETURN_IF_ERROR(Check(cublasSetStream(handle_, static_cast<cudaStream_t>(stream))));
  NYBBLE_RETURN_IF_ERROR(Check(cublasSetWorkspace(handle_, scratch.data(), scratch.size())));
  // Pedantic, so that no environment variable can turn f32 into something shorter.
  const cublasComputeType_t compute =
      a.view.dtype == DType::kF32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
  const float alpha = 1;
  const float beta = gemm.accumulate ? 1 : 0;
  return Check(cublasGemmEx(handle_, OperationOf(a), OperationOf(b), call->m(), call->n(),
                            call->k(), &alpha, a.view.data, TypeOf(a.view), a.pitch, b.view.data,
                            TypeOf(b.view), b.pitch, &beta, c.view.data, TypeOf(c.view), c.pitch,
                            compute, CUBLAS_GEMM_DEFAULT));
}

void CublasGemm::Close() {
  const std::lock_guard lock(mutex_);
  if (handle_ != nullptr) cublasDestroy(handle_);
  handle_ = nullptr;
}

}  // namespace nybble::cuda
