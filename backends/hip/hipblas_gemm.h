// Dense products through hipBLAS. The device must be current.

#ifndef NYBBLE_BACKENDS_HIP_HIPBLAS_GEMM_H_
#define NYBBLE_BACKENDS_HIP_HIPBLAS_GEMM_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/kernel_arguments.h"

namespace nybble::hip {

// Always false in a build without hipBLAS.
bool CanRunOnHipblas(const gpu::GemmArguments& gemm);

// A handle queues its work on `stream`, and has a workspace of its own.
absl::StatusOr<void*> CreateHipblasHandle(void* stream);
void DestroyHipblasHandle(void* handle);

absl::Status RunOnHipblas(void* handle, const gpu::GemmArguments& gemm);

}  // namespace nybble::hip

#endif  // NYBBLE_BACKENDS_HIP_HIPBLAS_GEMM_H_
