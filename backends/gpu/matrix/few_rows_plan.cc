// For chips that copy ahead, these rules come within a few percent of the best of every launch, as
// timed on an H100 for eleven shapes and nine formats.

#include "backends/gpu/matrix/few_rows_plan.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace nybble::gpu {
namespace {

constexpr int kMostWarps = 16;
// Of weights for each multiprocessor. Most of a smaller matrix arrives before its kernel's turn.
constexpr std::int64_t kSmallBytes = 200 << 10;

struct Shape {
  int blocks;  // For each batch.
  int warps;
  int stages;
  // The blocks, of this kernel or the next, that should fit on a multiprocessor.
  int residents = 2;
  bool takes_over_half = false;  // Of shared memory, however little it needs.
};

// The fewest that take no more turns than `most` would.
int EvenWarps(int tiles, int most) { return CeilDiv(tiles, CeilDiv(tiles, most)); }

// For a long K: 12 or 16, which load the four schedulers alike.
int ManyWarps(int tiles) { return RoundUp(tiles, 12) < RoundUp(tiles, 16) ? 12 : 16; }

// Many small blocks, since most of an expert's time goes in finding out what to read.
Shape GroupedShape(const Product& product, const Chip& chip, const Tile& tile) {
  const PackedMatrix& weights = product.weights;
  const int tiles = weights.tiles_per_strip;
  if (tile.slots == 1) {
    // For a token or two, nothing else keeps memory busy, so all the weights are asked for at once.
    const bool is_small =
        BytesToRead(product) * product.routing.slots <= kSmallBytes * chip.multiprocessors;
    const int stages = is_small ? FewRowsMemory::kMaxStages : tiles > 10 ? 2 : 1;
    const int warps = EvenWarps(tiles, 10);
    const int blocks = CeilDiv(weights.strips, 2);
    if (!is_small || !chip.unit.FusesSteps() || product.routing.slots > kLanes)
      return {blocks, warps, stages};
    // A second wave would pay all the latency again. A large block gets a multiprocessor to itself,
    // and small ones as many as registers allow. One more block may store the routing.
    const bool is_large = warps >= 8;
    const int wave = (is_large ? 1 : 2 * OwnRouting::kMostWarps / warps) * chip.multiprocessors - 1;
    return {std::clamp(wave / product.routing.slots, 1, blocks), warps, stages, is_large ? 1 : 2};
  }
  return {CeilDiv(weights.strips, 4), EvenWarps(tiles, 4), 3};
}

// Whole waves of blocks leave no gap into which the next kernel could put two of its own.
Shape DenseShape(const Product& product, const Chip& chip, const Plan& plan) {
  const PackedMatrix& weights = product.weights;
  const int tiles = weights.tiles_per_strip;
  const int parts = product.IsGated() ? 2 : 1;
  const auto waves = [&](int blocks_each, int most_strips) {
    const int wave = blocks_each * chip.multiprocessors;
    return std::min(weights.strips, RoundUp(CeilDiv(weights.strips, most_strips / parts), wave));
  };
  if (!chip.unit.copies_ahead) {
    // Only other warps hide a warp's loads, and long runs of strips share the cost of staging x.
    const int blocks = waves(2, 8);
    if (blocks > chip.multiprocessors) return {blocks, 8, 1};
    return {blocks, kTiles[plan.tile].MostWarps(chip.unit), 1, 1};
  }
  if (std::int64_t{weights.strips} * tiles * parts <=
      std::int64_t{kMostWarps} * chip.multiprocessors) {
    // A router's few blocks have long rows of floats, and the other multiprocessors to spare.
    return {weights.strips, kMostWarps, 2, 4 * weights.strips <= chip.multiprocessors ? 1 : 2};
  }
  // Under four bits a tile takes as long as one of four and a half, since decoding is the limit.
  const int four_bit_bytes = kStripRows * weights.tile_depth / 2;
  const bool is_narrow = weights.tile_bytes < four_bit_bytes;
  const std::int64_t bytes =
      is_narrow ? BytesToRead(product) / weights.tile_bytes * four_bit_bytes * 9 / 8
                : BytesToRead(product);
  const bool is_small = bytes <= kSmallBytes * chip.multiprocessors;
  const int few_warps = tiles <= 16 ? 8 : EvenWarps(tiles, 12);
  if (kTiles[plan.tile].slots == 1) {
    // The kernels before it leave uneven gaps, and two blocks in one would take twice as long.
    if (is_small && IsInLayer(product)) {
      // With no x to convert, fewer warps do as well, and leave registers for the next kernel.
      if (tiles <= 16 && FewRowsCopiesInputs(product, chip)) return {waves(1, 8), 8, 4, 1, true};
      return {waves(1, 8), EvenWarps(tiles, kMostWarps), 3, 1, true};
    }
    // Other warps must hide the latency of a codebook's look-ups and exchanges.
    if (is_small && !HasCodebook(KindOf(weights.info.format))) return {waves(1, 8), few_warps, 3};
    return {waves(is_narrow || IsLookedUp(weights.info.format) ? 1 : 2, 8), ManyWarps(tiles), 2};
  }
  // Each block reads all of x, so a short matrix gets only one for each multiprocessor. Shallow
  // tiles also need the many warps that one block can have.
  const bool converts = !plan.prepares && !FewRowsCopiesInputs(product, chip);
  if (!is_small &&
      weights.strips * parts > (weights.tile_depth < 256 ? 8 : 3) * chip.multiprocessors)
    return {waves(2, converts ? 8 : 4), 8, 3};
  // The pass before it hides its start.
  if (plan.prepares && weights.tile_depth == 256) return {waves(1, 8), 8, is_small ? 4 : 6, 1};
  if (is_small) return {waves(1, 8), few_warps, converts ? 4 : 3};
  return {waves(1, 8), ManyWarps(tiles), 3, 1};
}

}  // namespace

std::optional<Plan> PlanFewRows(const Product& product, const Chip& chip, Plan plan) {
  const PackedMatrix& weights = product.weights;
  const Tile& tile = kTiles[plan.tile];
  const Shape shape =
      product.IsGrouped() ? GroupedShape(product, chip, tile) : DenseShape(product, chip, plan);
  plan.batch_blocks = shape.blocks;
  plan.blocks = std::int64_t{shape.blocks} * (product.IsGrouped() ? product.routing.slots : 1);
  if (plan.blocks > chip.max_blocks) return std::nullopt;
  const bool reorders = product.input_order != nullptr && !plan.prepares;
  const int row_bytes = reorders ? static_cast<int>(product.x.columns) * 2 : 0;
  int book_bytes = 0;
  VisitFormat(weights.info.format, [&]<Format kFormat>() {
    book_bytes = FewRowsMemory::BookBytes<Tiles<kFormat>>(chip.unit);
  });
  const int most_stages = chip.unit.copies_ahead ? shape.stages : 1;
  // Wide tiles, or a small chip, get shallower rings and then fewer warps.
  for (int warps = shape.warps; warps > 0; warps -= warps > 8 ? 4 : 2) {
    plan.splits = RoundUp(std::min(warps, weights.tiles_per_strip), chip.unit.wave_warps());
    for (int stages = most_stages; stages >= std::min(most_stages, 2); --stages) {
      const int strips = CeilDiv(weights.strips, shape.blocks);
      const int turns = CeilDiv(weights.tiles_per_strip, plan.splits);
      const std::int64_t own_tiles = std::int64_t{turns} * strips * (product.IsGated() ? 2 : 1);
      plan.few_rows = FewRowsMemory::For(
          tile, product, strips, static_cast<int>(std::min<std::int64_t>(stages, own_tiles)));
      plan.shared_bytes = plan.splits * plan.few_rows.warp_bytes + row_bytes + book_bytes;
      if (shape.takes_over_half)
        plan.shared_bytes = std::max(plan.shared_bytes, chip.SharedBudget(2) + 1);
      if (plan.shared_bytes <= chip.SharedBudget(warps > 4 ? shape.residents : 1)) return plan;
    }
  }
  return std::nullopt;
}

// They get the blocks and the warps of one matrix with the strips of both.
std::optional<std::array<Plan, 2>> PlanFewRowsPair(const Product& first, const Product& second,
                                                   const Chip& chip, int tile) {
  Product both = first;
  both.weights.strips += second.weights.strips;
  const std::optional<Plan> whole = PlanFewRows(both, chip, {.tile = tile});
  if (!whole) return std::nullopt;
  const int most_strips = CeilDiv(both.weights.strips, whole->batch_blocks);
  const int second_blocks = CeilDiv(second.weights.strips, most_strips);
  const int first_blocks = std::clamp(whole->batch_blocks - second_blocks, 1, first.weights.strips);
  const auto part = [&](const Product& product, int blocks, int stages) {
    Plan plan = *whole;
    plan.blocks = plan.batch_blocks = blocks;
    plan.few_rows =
        FewRowsMemory::For(kTiles[tile], product, CeilDiv(product.weights.strips, blocks), stages);
    plan.shared_bytes = std::max(whole->shared_bytes, plan.splits * plan.few_rows.warp_bytes);
    return plan;
  };
  const int stages = whole->few_rows.stages;
  const std::array plans = {part(first, first_blocks, stages),
                            part(second, second_blocks, std::min(stages, 2))};
  if (std::max(plans[0].shared_bytes, plans[1].shared_bytes) > chip.SharedBudget(1))
    return std::nullopt;
  return plans;
}

}  // namespace nybble::gpu
