#ifndef NYBBLE_BACKENDS_GPU_MATRIX_FEW_ROWS_PLAN_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_FEW_ROWS_PLAN_H_

#include <array>
#include <optional>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/matrix/plan.h"

namespace nybble::gpu {

// Sizes the launch of a few-rows kernel. `plan` has its tile, and whether x is prepared.
std::optional<Plan> PlanFewRows(const Product& product, const Chip& chip, Plan plan);

// The same for two dense products in one launch, with no codebook and no order of their own. Their
// tiles are equally deep, and they have the same warps.
std::optional<std::array<Plan, 2>> PlanFewRowsPair(const Product& first, const Product& second,
                                                   const Chip& chip, int tile);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_FEW_ROWS_PLAN_H_
