// What the kernels of a delta net are passed, and their geometry.

#ifndef NYBBLE_BACKENDS_GPU_RECURRENT_ARGUMENTS_H_
#define NYBBLE_BACKENDS_GPU_RECURRENT_ARGUMENTS_H_

#include "backend/recurrent_batch.h"
#include "backends/gpu/kernel_arguments.h"
#include "nybble/operations.h"

namespace nybble::gpu {

template <typename Recurrence>
struct RecurrentArguments {
  Recurrence op;
  RecurrentBatch batch;
  DeferredFaults* faults;
};

// So many lanes share a row of a head's state, and a block has so many rows.
inline constexpr int kStateRowLanes = 8;
inline constexpr int kBlockStateRows = kBlockThreads / kStateRowLanes;

struct RecurrentKernels {
  Kernel<RecurrentArguments<CausalConvolution>> convolve;
  Kernel<RecurrentArguments<GatedDeltaRule>> delta_rule;
  Kernel<SigmoidGate> sigmoid_gate;  // Its gate is as wide as y.
};

// Each vendor defines it.
RecurrentKernels RecurrentTable();

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_RECURRENT_ARGUMENTS_H_
