// The matrix policy of the NVIDIA chip that is being compiled for.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_POLICY_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_CUDA_POLICY_CUH_

#include <cstdint>

#include "backends/cuda/kernels/bulk_ring.cuh"
#include "backends/cuda/kernels/cluster_inbox.cuh"
#include "backends/cuda/kernels/tensor_core_math.cuh"
#include "backends/gpu/matrix/kernels/nvidia_policy.cuh"

namespace nybble::cuda {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
struct CudaPolicy : gpu::NvidiaPolicy<TensorCoreMath, /*kIsTuring=*/false> {
  using Ring = BulkRing;
  using Inbox = ClusterInbox;

  static NYBBLE_DEVICE void SyncCluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
  static NYBBLE_DEVICE std::uint32_t FromBlock(const std::uint32_t& own, int block) {
    std::uint32_t word = 0;
    asm volatile("ld.shared::cluster.u32 %0, [%1];"
                 : "=r"(word)
                 : "r"(InBlock(SharedAddress(&own), block))
                 : "memory");
    return word;
  }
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
