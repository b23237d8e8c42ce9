#include "backends/hip/hipblas_gemm.h"

#include "backends/gpu/blas_call.h"
#include "base/status.h"

#if NYBBLE_HAS_HIPBLAS  // This branch has never been linked or run.

#define HIPBLAS_V2  // Gives ROCm 6 the types that later versions have.
#include <hipblas/hipblas.h>

namespace nybble::hip {
namespace {

absl::Status Check(hipblasStatus_t status) {
  if (status == HIPBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return (status == HIPBLAS_STATUS_ALLOC_FAILED ? ResourceExhausted : Internal)(
      "hipBLAS: %s", hipblasStatusToString(status));
}

hipDataType TypeOf(const gpu::BlasCall::Operand& operand) {
  if (operand.view.dtype == DType::kF32) return HIP_R_32F;
  return operand.view.dtype == DType::kF16 ? HIP_R_16F : HIP_R_16BF;
}

hipblasOperation_t OperationOf(const gpu::BlasCall::Operand& operand) {
  return operand.is_transposed ? HIPBLAS_OP_T : HIPBLAS_OP_N;
}

}  // namespace

bool HipblasGemm::CanRun(const gpu::GemmArguments& gemm) {
  return gpu::BlasCall::For(gemm).has_value();
}

absl::Status HipblasGemm::Run(const gpu::GemmArguments& gemm, void* stream) {
  const std::optional<gpu::BlasCall> call = gpu::BlasCall::For(gemm);
  if (!call) return Unimplemented("hipBLAS cannot take these types and strides");
  const auto& [a, b, c] = *call;
  const std::lock_guard lock(mutex_);
  if (handle_ == nullptr) NYBBLE_RETURN_IF_ERROR(Check(hipblasCreate(&handle_)));
  NYBBLE_RETURN_IF_ERROR(Check(hipblasSetAtomicsMode(handle_, HIPBLAS_ATOMICS_NOT_ALLOWED)));
  NYBBLE_RETURN_IF_ERROR(Check(hipblasSetStream(handle_, static_cast<hipStream_t>(stream))));
  const float alpha = 1;
  const float beta = gemm.accumulate ? 1 : 0;
  return Check(hipblasGemmEx(handle_, OperationOf(a), OperationOf(b), call->m(), call->n(),
                             call->k(), &alpha, a.view.data, TypeOf(a), a.pitch, b.view.data,
                             TypeOf(b), b.pitch, &beta, c.view.data, TypeOf(c), c.pitch,
                             HIPBLAS_COMPUTE_32F, HIPBLAS_GEMM_DEFAULT));
}

void HipblasGemm::Close() {
  const std::lock_guard lock(mutex_);
  if (handle_ != nullptr) hipblasDestroy(handle_);
  handle_ = nullptr;
}

}  // namespace nybble::hip

#else

namespace nybble::hip {

bool HipblasGemm::CanRun(const gpu::GemmArguments& /*gemm*/) { return false; }

absl::Status HipblasGemm::Run(const gpu::GemmArguments& /*gemm*/, void* /*stream*/) {
  return Unimplemented("this build has no hipBLAS");
}

void HipblasGemm::Close() {}

}  // namespace nybble::hip

#endif
