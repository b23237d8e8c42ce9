// Chooses a product's kernel and sizes its launch. It is a pure function, and needs no GPU.

#ifndef NYBBLE_BACKENDS_CUDA_PLANNER_H_
#define NYBBLE_BACKENDS_CUDA_PLANNER_H_

#include <optional>

#include "backends/cuda/plan.h"
#include "backends/gpu/tuned_products.h"

namespace nybble::cuda {

// Whether x goes through a pass of its own, whichever kernel follows.
bool AlwaysPrepares(const gpu::ProductRequest& request);

// Empty if no tensor-core kernel can compute the product. Whatever it reads of the request must be
// in `PlanCache`'s key.
std::optional<Plan> ChoosePlan(const gpu::ProductRequest& request, const Chip& chip);

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_PLANNER_H_
