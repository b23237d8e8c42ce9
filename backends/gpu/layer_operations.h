// Launches what lies between a layer's products: norms, activations, sums and routing.

#ifndef NYBBLE_BACKENDS_GPU_LAYER_OPERATIONS_H_
#define NYBBLE_BACKENDS_GPU_LAYER_OPERATIONS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/gpu/kernel_launcher.h"
#include "backends/gpu/launches.h"
#include "nybble/operation.h"

namespace nybble::gpu {

// Empty unless it is a `Route` or a `SortByExpert`.
std::optional<RouteArguments> RoutingOf(const Operation& operation, DeferredFaults* faults);

// Zero for an operation of another kind.
absl::StatusOr<std::int64_t> LayerScratchBytes(const Operation& operation);
absl::Status RunLayerOperation(KernelLauncher& launcher, const Operation& operation,
                               const Target& target);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_LAYER_OPERATIONS_H_
