#include "backends/gpu/matrix/in_order_plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/arithmetic.h"

namespace nybble::gpu {
namespace {

constexpr int kMostStages = 8;
// So many matter more than leaving half of the shared memory to the next kernel.
constexpr int kNeededStages = 4;

int StripWarps(const Plan& plan, const Product& product) {
  return plan.splits * (product.IsGated() ? 2 : 1);
}

FewRowsMemory WarpMemory(const PackedMatrix& weights, int stages) {
  FewRowsMemory memory = {.stages = stages,
                          .sums_at = std::max(stages * weights.tile_bytes, kSumsPassBytes)};
  memory.barriers_at = memory.sums_at + kParcelBytes / 2;
  memory.warp_bytes = memory.barriers_at + RoundUp(8 * stages, 16);
  return memory;
}

}  // namespace

int InOrderWarps(const Plan& plan, const Product& product) {
  return plan.block_strips * StripWarps(plan, product);
}

std::optional<Plan> PlanInOrder(const Product& product, const Chip& chip, Plan plan, int splits) {
  const PackedMatrix& weights = product.weights;
  plan.splits = splits;
  const int most_strips = kTiles[plan.tile].warps / StripWarps(plan, product);
  const int waves = CeilDiv(weights.strips, most_strips * chip.multiprocessors);
  plan.block_strips = CeilDiv(weights.strips, waves * chip.multiprocessors);
  plan.blocks = CeilDiv(weights.strips, plan.block_strips);
  // Two blocks on one multiprocessor would take twice as long. So these leave no gap for two of the
  // next kernel's, or are too large for any gaps that the kernels before them leave.
  const bool takes_over_half = waves == 1 && (plan.prepares || IsInLayer(product));
  if (!takes_over_half && 2 * plan.blocks > chip.multiprocessors)
    plan.blocks = RoundUp(plan.blocks, chip.multiprocessors);

  const std::int64_t input_bytes = std::int64_t{weights.tiles_per_strip} * weights.tile_depth * 2;
  const int own_tiles = CeilDiv(weights.tiles_per_strip, plan.splits);
  for (int stages = std::clamp(own_tiles, 2, kMostStages); stages >= 2; --stages) {
    plan.few_rows = WarpMemory(weights, stages);
    const std::int64_t bytes =
        std::int64_t{InOrderWarps(plan, product)} * plan.few_rows.warp_bytes + input_bytes;
    if (bytes > chip.SharedBudget(stages > kNeededStages ? 2 : 1)) continue;
    plan.shared_bytes =
        std::max(static_cast<int>(bytes), takes_over_half ? chip.SharedBudget(2) + 1 : 0);
    return plan;
  }
  return std::nullopt;
}

InOrderArguments InOrderArgumentsOf(const Plan& plan, const Product& product) {
  return {.memory = plan.few_rows,
          .inputs_at = InOrderWarps(plan, product) * plan.few_rows.warp_bytes,
          .split_shift = std::countr_zero(static_cast<unsigned>(plan.splits)),
          .gates = product.IsGated() ? 1 : 0,
          .block_strips = plan.block_strips,
          .product = product};
}

}  // namespace nybble::gpu
