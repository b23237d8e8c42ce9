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

bool CanRunOnHipblas(const gpu::GemmArguments& gemm) {
  return gpu::BlasCall::For(gemm).has_value();
}

absl::StatusOr<void*> CreateHipblasHandle(void* stream) {
  hipblasHandle_t handle = nullptr;
  NYBBLE_RETURN_IF_ERROR(Check(hipblasCreate(&handle)));
  absl::Status status = Check(hipblasSetAtomicsMode(handle, HIPBLAS_ATOMICS_NOT_ALLOWED));
  status.Update(Check(hipblasSetStream(handle, static_cast<hipStream_t>(stream))));
  if (status.ok()) return handle;
  hipblasDestroy(handle);
  return status;
}

void DestroyHipblasHandle(void* handle) { hipblasDestroy(handle); }

absl::Status RunOnHipblas(void* handle, const gpu::GemmArguments& gemm) {
  const std::optional<gpu::BlasCall> call = gpu::BlasCall::For(gemm);
  if (!call) return Unimplemented("hipBLAS cannot take these types and strides");
  const auto& [a, b, c] = *call;
  const float alpha = 1;
  const float beta = gemm.accumulate ? 1 : 0;
  return Check(hipblasGemmEx(handle, OperationOf(a), OperationOf(b), call->m(), call->n(),
                             call->k(), &alpha, a.view.data, TypeOf(a), a.pitch, b.view.data,
                             TypeOf(b), b.pitch, &beta, c.view.data, TypeOf(c), c.pitch,
                             HIPBLAS_COMPUTE_32F, HIPBLAS_GEMM_DEFAULT));
}

}  // namespace nybble::hip

#else

namespace nybble::hip {

bool CanRunOnHipblas(const gpu::GemmArguments& /*gemm*/) { return false; }

absl::StatusOr<void*> CreateHipblasHandle(void* /*stream*/) {
  return Unimplemented("this build has no hipBLAS");
}

void DestroyHipblasHandle(void* /*handle*/) {}

absl::Status RunOnHipblas(void* /*handle*/, const gpu::GemmArguments& /*gemm*/) {
  return Unimplemented("this build has no hipBLAS");
}

}  // namespace nybble::hip

#endif
