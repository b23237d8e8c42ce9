// The launches of Rope, attention, ArgMax and Sample.

#ifndef NYBBLE_BACKENDS_GPU_ATTENTION_OPERATIONS_H_
#define NYBBLE_BACKENDS_GPU_ATTENTION_OPERATIONS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/kernel_launcher.h"
#include "backends/gpu/launches.h"
#include "nybble/operations.h"

namespace nybble::gpu {

absl::StatusOr<std::int64_t> AttentionScratchBytes(const KernelLauncher& launcher,
                                                   const AttentionCall& call);

// The device is current.
absl::Status RunAttention(KernelLauncher& launcher, const AttentionCall& call,
                          const Target& target);
// Whether one kernel can do both, as far as the shapes go. It reads `rope.x` and `call.v` in place
// of `rope.y`. For `is_settled`, see `RotatingArguments`.
bool CanRotateInAttention(const KernelLauncher& launcher, const Rope& rope,
                          const AttentionCall& call);
absl::Status RunRopeAndAttention(KernelLauncher& launcher, const Rope& rope,
                                 const AttentionCall& call, bool is_settled, const Target& target);
absl::Status RunRope(KernelLauncher& launcher, const Rope& op, const Target& target);
absl::Status RunArgMax(KernelLauncher& launcher, const ArgMax& op, void* stream);
absl::Status RunSample(KernelLauncher& launcher, const Sample& op, const Target& target);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_ATTENTION_OPERATIONS_H_
