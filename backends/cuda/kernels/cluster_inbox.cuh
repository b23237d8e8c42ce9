// An inbox, as policy.cuh describes it, on sm_90's asynchronous stores. They need no fence, which
// would wait for the thread's stores to global memory.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_CLUSTER_INBOX_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_CLUSTER_INBOX_CUH_

#include <cstdint>

#include "backends/cuda/kernels/hopper_ptx.cuh"
#include "backends/cuda/kernels/tensor_core_math.cuh"

namespace nybble::cuda {

class ClusterInbox {
 public:
  explicit NYBBLE_DEVICE ClusterInbox(std::uint64_t* state) : barrier_(SharedAddress(state)) {}

  NYBBLE_DEVICE void Open() const {
    if (threadIdx.x == 0) InitializeBarrier(barrier_, 1);
    ArriveInCluster();
    WaitForCluster();
  }

  NYBBLE_DEVICE void Expect(int bytes) const {
    if (threadIdx.x == 0) ArriveExpecting(barrier_, bytes);
  }

  template <int kCount>
  NYBBLE_DEVICE void Send(int block, void* to, const float* values) const {
    const std::uint32_t place = InBlock(SharedAddress(to), block);
    const std::uint32_t barrier = InBlock(barrier_, block);
    if constexpr (kCount == 4) {
      cuda::Send(place, values, barrier);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) SendOne(place + 4 * i, values[i], barrier);
    }
  }

  NYBBLE_DEVICE void Wait() const { WaitForPhase(barrier_, 0); }

 private:
  const std::uint32_t barrier_;
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_CLUSTER_INBOX_CUH_
