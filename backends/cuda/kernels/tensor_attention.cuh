// The table of attention's kernels for chips with tensor cores.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_TENSOR_ATTENTION_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_TENSOR_ATTENTION_CUH_

#include "backends/cuda/kernels/prompt_attention.cuh"
#include "backends/cuda/kernels/span_attention.cuh"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"

namespace nybble::cuda {

template <typename Math, int kIndex, int kHeadSize = gpu::kTensorHeadSizes[kIndex]>
gpu::AttentionKernels::ForHeadSize TensorKernelsAt() {
  return {.prompt = &AttendPrompt<Math, kHeadSize>, .spans = &AttendTensorSpans<Math, kHeadSize>};
}

template <typename Math>
gpu::AttentionKernels MakeTensorCoreAttentionKernels() {
  gpu::AttentionKernels kernels = gpu::MakeAttentionKernels<Math>();
  kernels.tensor = {TensorKernelsAt<Math, 0>(), TensorKernelsAt<Math, 1>(),
                    TensorKernelsAt<Math, 2>()};
  return kernels;
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_TENSOR_ATTENTION_CUH_
