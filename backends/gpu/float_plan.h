#ifndef NYBBLE_BACKENDS_GPU_FLOAT_PLAN_H_
#define NYBBLE_BACKENDS_GPU_FLOAT_PLAN_H_

#include <cstdint>
#include <optional>

#include "backends/gpu/tuned_products.h"

namespace nybble::gpu {

struct FloatPlan {
  int tile = 0;  // In `kFloatTiles`.
  int block_strips = 1;
  std::int64_t blocks = 0;
};

// A pure function. Empty if the product is one for the portable kernel, or for a last pass to gate.
std::optional<FloatPlan> ChooseFloatPlan(const ProductRequest& request, int multiprocessors);

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_FLOAT_PLAN_H_
