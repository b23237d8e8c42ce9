// The matrix policy of the NVIDIA chip that is being compiled for.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_POLICY_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_POLICY_CUH_

#include "backends/cuda/kernels/bulk_ring.cuh"
#include "backends/cuda/kernels/cluster_inbox.cuh"
#include "backends/cuda/kernels/tensor_core_math.cuh"
#include "backends/gpu/matrix/kernels/nvidia_policy.cuh"

namespace nybble::cuda {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
struct CudaPolicy : gpu::NvidiaPolicy<TensorCoreMath, /*kIsTuring=*/false> {
  using Ring = BulkRing;
  using Inbox = ClusterInbox;
};
#elif __CUDA_ARCH__ >= 750
struct CudaPolicy : gpu::NvidiaPolicy<TensorCoreMath, /*kIsTuring=*/(__CUDA_ARCH__ < 800)> {};
#else
struct CudaPolicy : CudaMath {
  static constexpr gpu::MatrixUnit kUnit = {};
};
#endif

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_POLICY_CUH_
