// The kernels around attention.

#include "backends/cuda/attention_table.h"

#include <cstdint>

#include "backends/cuda/kernels/ampere_ptx.cuh"
#include "backends/cuda/kernels/cuda_math.cuh"
#include "backends/cuda/kernels/tensor_attention.cuh"

namespace nybble::cuda {
namespace {

#if __CUDA_ARCH__ >= 800
constexpr bool kHasAmpere = true;
#else
constexpr bool kHasAmpere = false;
#endif

// Before sm_80 these do nothing, and the kernels that use them are never chosen.
struct TensorCoreMath : CudaMath {
  static NYBBLE_DEVICE void Multiply(float* sums, const std::uint32_t* a, const std::uint32_t* b) {
    if constexpr (kHasAmpere) MultiplyAccumulate(sums, a, b);
  }
  static NYBBLE_DEVICE float FromLane(float value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }
  static NYBBLE_DEVICE gpu::Vector LoadTransposed(const gpu::Vector* row) {
    return kHasAmpere ? LoadTransposedMatrices(SharedAddress(row)) : gpu::Vector{};
  }
  static NYBBLE_DEVICE void StartCopy(gpu::Vector* to, const void* from, bool copies) {
    if constexpr (kHasAmpere) CopyAsyncOrZero(SharedAddress(to), from, copies);
  }
  static NYBBLE_DEVICE void FinishCopies() {
    if constexpr (kHasAmpere) {
      CommitCopies();
      WaitForCopies<0>();
    }
  }
};

}  // namespace

gpu::AttentionKernels MakeAttentionTable() {
  return MakeTensorCoreAttentionKernels<TensorCoreMath>();
}

}  // namespace nybble::cuda
