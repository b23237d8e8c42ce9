// A policy's builds of attention's kernels.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ATTENTION_TABLE_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ATTENTION_TABLE_CUH_

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"
#include "backends/gpu/matrix/kernels/prompt_attention.cuh"
#include "backends/gpu/matrix/kernels/span_attention.cuh"

namespace nybble::gpu {

template <typename Math, int kIndex, int kHeadSize = kTensorHeadSizes[kIndex]>
AttentionKernels::ForHeadSize TensorKernelsAt() {
  return {
      .halves = {&AttendPrompt<Math, kHeadSize, false>, &AttendTensorSpans<Math, kHeadSize, false>},
      .bytes = {&AttendPrompt<Math, kHeadSize, true>, &AttendTensorSpans<Math, kHeadSize, true>},
      .rotating_spans = &RotateAndAttend<Math, kHeadSize>};
}

template <typename Math>
AttentionKernels MakeMatrixAttentionKernels() {
  AttentionKernels kernels = MakeAttentionKernels<Math>();
  kernels.tensor = {TensorKernelsAt<Math, 0>(), TensorKernelsAt<Math, 1>(),
                    TensorKernelsAt<Math, 2>()};
  return kernels;
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_ATTENTION_TABLE_CUH_
