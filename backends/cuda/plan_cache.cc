#include "backends/cuda/plan_cache.h"

#include <cstddef>

#include "backends/cuda/planner.h"

namespace nybble::cuda {
namespace {

// A model has a few shapes, but may meet any number of rows.
constexpr std::size_t kMostPlans = 4096;

}  // namespace

PlanCache::Key PlanCache::KeyOf(const gpu::ProductRequest& request) {
  const gpu::Product& product = request.product;
  const gpu::PackedMatrix& weights = product.weights;
  std::int64_t kind = static_cast<std::int64_t>(weights.info.format) * 64 + weights.span_shift;
  for (const bool flag :
       {product.IsGrouped(), product.IsGated(), product.IsPlain(), FewRowsCopiesInputs(product),
        IsInLayer(product), weights.info.experts > 1, request.batch_invariant,
        AlwaysPrepares(request), product.input_order != nullptr}) {
    kind = 2 * kind + (flag ? 1 : 0);
  }
  return {kind,
          weights.strips,
          weights.tiles_per_strip,
          weights.tile_bytes,
          product.x.columns,
          product.routing.slots,
          product.routing.experts};
}

std::optional<Plan> PlanCache::Choose(const gpu::ProductRequest& request, const Chip& chip) {
  if (!request.forced.empty()) return ChoosePlan(request, chip);
  const std::lock_guard lock(mutex_);
  if (plans_.size() == kMostPlans) plans_.clear();
  const auto [place, is_new] = plans_.try_emplace(KeyOf(request));
  if (is_new) place->second = ChoosePlan(request, chip);
  return place->second;
}

}  // namespace nybble::cuda
