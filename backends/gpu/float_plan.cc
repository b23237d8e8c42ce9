#include "backends/gpu/float_plan.h"

#include <algorithm>

#include "backends/gpu/float_tiles.h"
#include "backends/gpu/tile_formats.h"
#include "base/arithmetic.h"

namespace nybble::gpu {
namespace {

// Instructions for each weight, counted and not timed: beside a multiply-add for each slot, a
// quarter as many again for loads, and these for decoding.
constexpr double kInstructionsPerSlot = 1.25;
constexpr double kDecodingInstructions = 5;

// Routing is known only on the device, so experts are taken to be used evenly.
double Cost(const Product& product, const FloatTile& tile, int multiprocessors) {
  const int experts = std::min(product.routing.experts, product.routing.slots);
  const std::int64_t jobs = std::int64_t{experts} *
                            CeilDiv(CeilDiv(product.routing.slots, experts), tile.slots) *
                            CeilDiv(product.weights.strips, tile.strips);
  return static_cast<double>(CeilDiv(jobs, multiprocessors)) * tile.strips *
         (tile.slots * kInstructionsPerSlot + kDecodingInstructions);
}

// Longer blocks spend less on starting and ending, while there are enough to share out evenly. The
// rows have no say, because this sets the order of the sums.
int BlockStrips(const PackedMatrix& weights, const FloatTile& tile, int multiprocessors) {
  int strips = tile.strips;
  const auto are_enough = [&](int blocks) {
    return blocks >= std::max(strips * strips, tile.slots) * multiprocessors;
  };
  while (strips < kMostVectorStrips && are_enough(weights.strips / (2 * strips))) strips *= 2;
  return strips;
}

}  // namespace

std::optional<FloatPlan> ChooseFloatPlan(const ProductRequest& request, int multiprocessors) {
  const Product& product = request.product;
  const PackedMatrix& weights = product.weights;
  if (HasGroupedRows(weights.info.format) &&
      weights.span_shift < GroupedTiles<4>::kMinFastSpanShift) {
    return std::nullopt;
  }
  std::optional<int> best;
  const auto cost = [&](int tile) { return Cost(product, kFloatTiles[tile], multiprocessors); };
  for (int tile = 0; tile < std::ssize(kFloatTiles); ++tile) {
    if (!Allows(request.forced, kFloatTiles[tile].name)) continue;
    if (request.batch_invariant && kFloatTiles[tile].name != kFewRowsTile.name) continue;
    if (!best || cost(tile) < cost(*best)) best = tile;
  }
  if (!best) return std::nullopt;
  const FloatTile& tile = kFloatTiles[*best];
  if (product.IsGated() && tile.name == kManyRowsTile.name) return std::nullopt;
  const int strips = BlockStrips(weights, tile, multiprocessors);
  return FloatPlan{
      *best, strips,
      std::int64_t{product.routing.BatchCount(tile.slots)} * CeilDiv(weights.strips, strips)};
}

}  // namespace nybble::gpu
