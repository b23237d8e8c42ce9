// What the kernels of a delta net are passed, and their geometry.

#ifndef NYBBLE_BACKENDS_GPU_RECURRENT_ARGUMENTS_H_
#define NYBBLE_BACKENDS_GPU_RECURRENT_ARGUMENTS_H_

#include <cstdint>

#include "backend/recurrent_batch.h"
#include "backends/gpu/kernel_arguments.h"
#include "base/arithmetic.h"
#include "nybble/operations.h"

namespace nybble::gpu {

template <typename Recurrence>
struct RecurrentArguments {
  Recurrence op;
  RecurrentBatch batch;
  DeferredFaults* faults;
};

struct DeltaArguments : RecurrentArguments<GatedDeltaRule> {
  std::int64_t first_job = 0;  // There may be more jobs than one grid has blocks.
};

// Of one head's state, for a block.
inline constexpr int kBlockStateRows = 32;

// A convolution of so many taps has a kernel of its own, whose threads take runs of so many tokens.
inline constexpr int kUsualTaps = 4;
inline constexpr int kConvolvedRun = 4;
constexpr std::int64_t ConvolvedRuns(const RecurrentBatch& batch) {
  return CeilDiv(std::int64_t{batch.rows}, kConvolvedRun) + batch.sequences - 1;
}

struct RecurrentKernels {
  Kernel<RecurrentArguments<CausalConvolution>> convolve, convolve_runs;
  Kernel<DeltaArguments> delta_rule, delta_rule_whole, delta_rule_long;
  Kernel<SigmoidGate> sigmoid_gate;  // Its gate is as wide as y.
};

// Each vendor defines it.
RecurrentKernels RecurrentTable();

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_RECURRENT_ARGUMENTS_H_
