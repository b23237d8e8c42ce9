// Hopper's attention for prompts, for each of its shapes.

#include "backends/cuda/kernel_tables.h"
#include "backends/cuda/kernels/hopper_prompt.cuh"

namespace nybble::cuda {

void AddHopperPrompts(gpu::AttentionKernels& kernels) {
  kernels.hopper_prompts = {&AttendHopperPrompt<0>, &AttendHopperPrompt<1>, &AttendHopperPrompt<2>,
                            &AttendHopperPrompt<3>};
}

}  // namespace nybble::cuda
