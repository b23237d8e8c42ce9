// The launches of CausalConvolution, GatedDeltaRule and SigmoidGate.

#ifndef NYBBLE_BACKENDS_GPU_RECURRENT_OPERATIONS_H_
#define NYBBLE_BACKENDS_GPU_RECURRENT_OPERATIONS_H_

#include "absl/status/status.h"
#include "backends/gpu/kernel_launcher.h"
#include "nybble/operations.h"

namespace nybble::gpu {

absl::Status RunConvolution(KernelLauncher& launcher, const CausalConvolution& op,
                            const Target& target);
absl::Status RunDeltaRule(KernelLauncher& launcher, const GatedDeltaRule& op, const Target& target);
absl::Status RunSigmoidGate(KernelLauncher& launcher, SigmoidGate op, void* stream);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_RECURRENT_OPERATIONS_H_
