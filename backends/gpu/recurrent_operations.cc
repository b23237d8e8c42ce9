#include "backends/gpu/recurrent_operations.h"

#include "backends/gpu/launches.h"
#include "backends/gpu/recurrent_arguments.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

absl::Status RunConvolution(KernelLauncher& launcher, const CausalConvolution& op,
                            const Target& target) {
  const RecurrentArguments<CausalConvolution> arguments = {op, RecurrentBatch::Of(op),
                                                           target.faults};
  return LaunchThreads(launcher, {launcher.recurrent_kernels().convolve, arguments},
                       op.y.rows * op.y.columns, target.stream);
}

absl::Status RunDeltaRule(KernelLauncher& launcher, const GatedDeltaRule& op,
                          const Target& target) {
  const RecurrentArguments<GatedDeltaRule> arguments = {op, RecurrentBatch::Of(op), target.faults};
  const std::int64_t blocks =
      arguments.batch.sequences * op.value_heads() * CeilDiv(op.head_size, kBlockStateRows);
  return LaunchLooping(launcher, {launcher.recurrent_kernels().delta_rule, arguments},
                       {.blocks = blocks, .is_dependent = true}, target.stream);
}

absl::Status RunSigmoidGate(KernelLauncher& launcher, SigmoidGate op, void* stream) {
  op.gate = op.gate_values();
  return LaunchThreads(launcher, {launcher.recurrent_kernels().sigmoid_gate, op},
                       op.y.rows * op.y.columns, stream);
}

}  // namespace nybble::gpu
