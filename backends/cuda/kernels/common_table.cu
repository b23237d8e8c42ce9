// The other kernels that do not depend on a format.

#include "backends/cuda/kernel_tables.h"
#include "backends/cuda/kernels/cuda_policy.cuh"
#include "backends/gpu/kernels/common_kernels.cuh"
#include "backends/gpu/kernels/recurrent_kernels.cuh"
#include "backends/gpu/matrix/kernels/passes.cuh"

namespace nybble::cuda {

gpu::CommonKernels CommonTable() { return gpu::MakeCommonKernels<CudaMath>(); }
gpu::PassKernels PassTable() { return gpu::MakePassKernels<CudaPolicy>(); }

}  // namespace nybble::cuda

namespace nybble::gpu {

RecurrentKernels RecurrentTable() { return MakeRecurrentKernels<cuda::CudaMath>(); }

}  // namespace nybble::gpu
