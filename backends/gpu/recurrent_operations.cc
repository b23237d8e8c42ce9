#include "backends/gpu/recurrent_operations.h"

#include <algorithm>
#include <array>

#include "backends/gpu/launches.h"
#include "backends/gpu/recurrent_arguments.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

// Whether the average sequence has several tokens.
bool HasPrompts(const RecurrentBatch& batch) { return batch.rows / 4 >= batch.sequences; }

}  // namespace

absl::Status RunConvolution(KernelLauncher& launcher, const CausalConvolution& op,
                            const Target& target) {
  const RecurrentArguments<CausalConvolution> arguments = {op, RecurrentBatch::Of(op),
                                                           target.faults};
  const RecurrentKernels kernels = launcher.recurrent_kernels();
  // A few tokens end sooner with a thread for each value.
  constexpr int kFewestForRuns = 32;
  if (op.weights.rows == kUsualTaps && op.y.rows >= kFewestForRuns && HasPrompts(arguments.batch) &&
      std::ranges::all_of(std::array{op.x, op.y, op.weights, op.states}, IsWholeVectors)) {
    return LaunchThreads(launcher, {kernels.convolve_runs, arguments},
                         ConvolvedRuns(arguments.batch) * (op.y.columns / 8), target.stream);
  }
  return LaunchThreads(launcher, {kernels.convolve, arguments}, op.y.rows * op.y.columns,
                       target.stream);
}

absl::Status RunDeltaRule(KernelLauncher& launcher, const GatedDeltaRule& op,
                          const Target& target) {
  constexpr std::int64_t kMostBlocks = kMaxGridThreads / kBlockThreads;
  DeltaArguments arguments = {{op, RecurrentBatch::Of(op), target.faults}};
  const RecurrentKernels kernels = launcher.recurrent_kernels();
  Kernel<DeltaArguments> kernel = kernels.delta_rule;
  if (std::ranges::all_of(std::array{op.q, op.k, op.v, op.y}, IsWholeVectors))
    kernel = HasPrompts(arguments.batch) ? kernels.delta_rule_long : kernels.delta_rule_whole;
  const std::int64_t jobs =
      arguments.batch.sequences * op.value_heads() * CeilDiv(op.head_size, kBlockStateRows);
  for (; arguments.first_job < jobs; arguments.first_job += kMostBlocks) {
    const Launch launch = {.blocks = std::min(jobs - arguments.first_job, kMostBlocks),
                           .is_dependent = true};
    NYBBLE_RETURN_IF_ERROR(LaunchWhole(launcher, {kernel, arguments}, launch, target.stream));
  }
  return absl::OkStatus();
}

absl::Status RunSigmoidGate(KernelLauncher& launcher, SigmoidGate op, void* stream) {
  op.gate = op.gate_values();
  return LaunchThreads(launcher, {launcher.recurrent_kernels().sigmoid_gate, op},
                       op.y.rows * CeilDiv(op.y.columns, 8), stream);
}

}  // namespace nybble::gpu
