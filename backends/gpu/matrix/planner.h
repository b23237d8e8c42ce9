// Chooses a product's kernel and sizes its launch. It is a pure function, and needs no GPU.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_PLANNER_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_PLANNER_H_

#include <optional>

#include "backends/gpu/matrix/plan.h"
#include "backends/gpu/tuned_products.h"

namespace nybble::gpu {

// Whether x goes through a pass of its own, whichever kernel follows.
bool AlwaysPrepares(const ProductRequest& request, const Chip& chip);

// Empty if no matrix kernel can compute the product. Whatever it reads of the request must be
// in `PlanCache`'s key.
std::optional<Plan> ChoosePlan(const ProductRequest& request, const Chip& chip);

// Empty if no product can run beside it.
std::optional<Sibling> AsSibling(const Plan& plan, const Chip& chip);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_PLANNER_H_
