#include "backends/gpu/matrix/plan_cache.h"

#include <cstddef>

#include "backends/gpu/matrix/planner.h"

namespace nybble::gpu {
namespace {

// A model has a few shapes, but may meet any number of rows.
constexpr std::size_t kMostPlans = 4096;

}  // namespace

PlanCache::Key PlanCache::KeyOf(const ProductRequest& request, const Chip& chip) {
  const Product& product = request.product;
  const PackedMatrix& weights = product.weights;
  std::int64_t kind = static_cast<std::int64_t>(weights.info.format) * 64 + weights.span_shift;
  for (const bool flag : {product.IsGrouped(), product.IsGated(), product.IsPlain(),
                          FewRowsCopiesInputs(product, chip), IsInLayer(product),
                          weights.info.experts > 1, request.batch_invariant, request.is_prepared,
                          AlwaysPrepares(request, chip), product.input_order != nullptr}) {
    kind = 2 * kind + (flag ? 1 : 0);
  }
  const Sibling sibling = request.sibling.value_or(Sibling{-1, 0});
  return {kind,
          weights.strips,
          weights.tiles_per_strip,
          weights.tile_bytes,
          product.x.columns,
          product.routing.slots,
          product.routing.experts,
          sibling.idle_multiprocessors,
          sibling.microseconds};
}

std::optional<Plan> PlanCache::Choose(const ProductRequest& request, const Chip& chip) {
  if (!request.forced.empty()) return ChoosePlan(request, chip);
  const std::lock_guard lock(mutex_);
  if (plans_.size() == kMostPlans) plans_.clear();
  const auto [place, is_new] = plans_.try_emplace(KeyOf(request, chip));
  if (is_new) place->second = ChoosePlan(request, chip);
  return place->second;
}

}  // namespace nybble::gpu
