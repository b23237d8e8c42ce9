#ifndef NYBBLE_BACKENDS_GPU_MATRIX_IN_ORDER_PLAN_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_IN_ORDER_PLAN_H_

#include <optional>

#include "backends/gpu/matrix/plan.h"

namespace nybble::gpu {

// Completes a plan that has its tile and knows whether it prepares. `splits` is a power of two.
// Returns nothing if x does not fit in shared memory beside the rings.
std::optional<Plan> PlanInOrder(const Product& product, const Chip& chip, Plan plan, int splits);

InOrderArguments InOrderArgumentsOf(const Plan& plan, const Product& product);
int InOrderWarps(const Plan& plan, const Product& product);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_IN_ORDER_PLAN_H_
