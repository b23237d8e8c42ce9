// Remembers `ChoosePlan`'s answers, since a search takes longer than a launch.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_PLAN_CACHE_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_PLAN_CACHE_H_

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "backends/gpu/matrix/plan.h"
#include "backends/gpu/tuned_products.h"

namespace nybble::gpu {

// For one chip. Any thread may call it.
class PlanCache {
 public:
  std::optional<Plan> Choose(const ProductRequest& request, const Chip& chip);

 private:
  // All that the planner reads of a request.
  using Key = std::array<std::int64_t, 9>;
  static Key KeyOf(const ProductRequest& request, const Chip& chip);

  std::mutex mutex_;
  absl::flat_hash_map<Key, std::optional<Plan>> plans_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_PLAN_CACHE_H_
