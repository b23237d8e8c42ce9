#include "backends/gpu/matrix/planner.h"

#include <algorithm>

#include "backends/gpu/matrix/cost_model.h"
#include "backends/gpu/matrix/few_rows_plan.h"
#include "backends/gpu/matrix/in_order_plan.h"
#include "backends/gpu/tile_formats.h"
#include "base/arithmetic.h"

namespace nybble::gpu {
namespace {

constexpr int kMaxTilesPerStrip = 1 << 20;
// Every few-rows warp reads all the offsets.
constexpr int kMaxFewRowsExperts = 1024;
constexpr int kMaxReorderedInputs = 16384;
constexpr int kLongSplit = 4096;  // In inputs.
// Past this, partial sums cost more than a split gains.
constexpr std::int64_t kMaxParcelsBytes = std::int64_t{64} << 20;

bool HasDecoder(const PackedMatrix& weights) {
  return weights.tiles_per_strip <= kMaxTilesPerStrip &&
         (!HasGroupedRows(weights.info.format) ||
          weights.span_shift >= GroupedTiles<4>::kMinFastSpanShift);
}

// With `batch_invariant`, a launch that is too large must fail, and not pass to another kernel.
std::int64_t MaxBlocks(const ProductRequest& request, const Chip& chip) {
  return request.batch_invariant ? Chip{}.max_blocks : chip.max_blocks;
}

// Each block would hold the whole row in shared memory.
bool FewRowsCanReorder(const Product& product, const Chip& chip) {
  return !product.IsGrouped() && FewRowsCopiesInputs(product, chip) &&
         product.x.columns <= kMaxReorderedInputs;
}

// Whether x goes through a pass of its own.
bool Prepares(const ProductRequest& request, const Tile& tile, const Chip& chip) {
  const Product& product = request.product;
  if (AlwaysPrepares(request, chip)) return true;
  if (product.input_order != nullptr) return tile.family != Family::kFewRows || tile.slots > 1;
  if (tile.family != Family::kFewRows) return !chip.TakesAsItIs(product) || product.IsGrouped();
  // Every few-rows block would convert all of x for itself.
  const std::int64_t rows = CeilDiv(product.routing.slots, product.routing.experts);
  return !FewRowsCopiesInputs(product, chip) && rows > (product.x.columns > 8192 ? 2 : 4);
}

void SizeScratch(const Product& product, Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  const PackedMatrix& weights = product.weights;
  const std::int64_t slots = product.routing.slots;
  const auto add = [&](std::int64_t bytes) {
    plan.scratch_bytes += RoundUp(bytes, Buffer::kAlignment);
  };
  if (plan.prepares) add(slots * PreparedColumns(weights) * SizeOf(DType::kF16));
  plan.slot_scales_at = plan.scratch_bytes;
  if (plan.prepares) add(slots * SizeOf(DType::kF32));
  plan.rest_at = plan.scratch_bytes;
  const std::int64_t batches = product.routing.BatchCount(tile.slots);
  if (tile.family == Family::kHopper && product.IsGrouped()) {
    add((1 + batches) * std::int64_t{sizeof(Batch)});
  }
  if (tile.family == Family::kManyRows && plan.splits > 1) {
    add(batches * (tile.slots / kSumsPassSlots) * weights.strips * plan.splits * kParcelBytes);
  }
}

// The order of a few-rows kernel's sums depends on how many rows there are.
bool SuitsFewRows(const ProductRequest& request, const Tile& tile) {
  const Routing& routing = request.product.routing;
  if (request.batch_invariant || routing.experts > kMaxFewRowsExperts) return false;
  if (!request.product.IsGrouped()) return routing.slots <= tile.slots;
  return !request.forced.empty() ||
         2 * std::int64_t{routing.slots} <= std::int64_t{tile.slots} * routing.experts;
}

// It stands in for the kernel that more rows would take, which is tried before it.
bool SuitsInOrder(const ProductRequest& request, bool has_kernel_for_more) {
  const Product& product = request.product;
  if (product.IsGrouped() || product.routing.slots > 1) return false;
  return !request.forced.empty() || (request.batch_invariant && has_kernel_for_more);
}

// With `batch_invariant` the split may depend on the weights alone. This is the largest that leaves
// the smallest tiles in one wave on a single row. Long splits are halved once more, which gives the
// in-order kernel two warps on a scheduler, and costs many rows little.
int InvariantSplits(const Product& product, const Chip& chip) {
  const PackedMatrix& weights = product.weights;
  if (weights.info.experts > 1) return 1;
  const int blocks = CeilDiv(weights.strips, product.IsGated() ? 2 : 4);
  int splits = 1;
  while (splits * 2 <= std::min(kMaxSplits, weights.tiles_per_strip) &&
         blocks * splits * 2 <= chip.multiprocessors) {
    splits *= 2;
  }
  const bool is_long = weights.tiles_per_strip * weights.tile_depth >= splits * kLongSplit;
  if (is_long && splits < kMaxSplits && blocks * splits <= chip.multiprocessors) splits *= 2;
  return splits;
}

// Deepens whichever ring covers less of K, while it fits. Weights come from further away, so their
// ring counts for less.
bool FitRings(const PackedMatrix& weights, const Tile& tile, int budget, Plan& plan) {
  const int stage_slices = tile.StageSlices(weights.tile_depth);
  const int input_bytes = stage_slices * tile.SliceBytes();
  const int weight_bytes = tile.strips * weights.tile_bytes;
  const int sums_bytes =
      tile.warps * (kSumsPassBytes + HopperMemory::InboxBytes(tile, plan.splits));
  budget -= HopperMemory::kAlignment + HopperMemory::kBarrierBytes;
  HopperMemory& memory = plan.hopper;
  memory.input_stages = memory.weight_stages = 2;
  int left = budget - sums_bytes - 2 * (input_bytes + weight_bytes);
  if (left < 0) return false;
  while (true) {
    const bool inputs_fit = memory.input_stages < HopperMemory::kMaxStages && input_bytes <= left;
    const bool weights_fit =
        memory.weight_stages < HopperMemory::kMaxStages && weight_bytes <= left;
    if (!inputs_fit && !weights_fit) break;
    const bool inputs_are_shorter = 3 * (memory.input_stages - 1) * stage_slices * kSliceDepth <=
                                    2 * (memory.weight_stages - 1) * weights.tile_depth;
    const bool adds_inputs = inputs_fit && (inputs_are_shorter || !weights_fit);
    ++(adds_inputs ? memory.input_stages : memory.weight_stages);
    left -= adds_inputs ? input_bytes : weight_bytes;
  }
  memory.weights_at = memory.input_stages * input_bytes;
  memory.sums_at = memory.weights_at + memory.weight_stages * weight_bytes;
  memory.barriers_at = memory.sums_at + sums_bytes;
  plan.shared_bytes = memory.barriers_at + HopperMemory::kBarrierBytes + HopperMemory::kAlignment;
  return true;
}

// Keeps the fastest of the plans for the many-rows and Hopper kernels.
class Search {
 public:
  Search(const ProductRequest& request, const Chip& chip) : request_(request), chip_(chip) {}

  const std::optional<Plan>& best() const { return best_; }

  void TryTile(int index) {
    const Tile& tile = kTiles[index];
    const std::int64_t jobs = std::int64_t{product_.routing.BatchCount(tile.slots)} *
                              CeilDiv(product_.weights.strips, tile.OutputStrips(product_));
    const int first = request_.batch_invariant ? InvariantSplits(product_, chip_) : 1;
    const int last =
        request_.batch_invariant ? first : std::min(kMaxSplits, product_.weights.tiles_per_strip);
    for (int splits = first; splits <= last && jobs * splits <= MaxBlocks(request_, chip_);
         ++splits) {
      // A split cannot help once the chip is full several times over.
      if (splits > first && jobs * splits > std::int64_t{5} * chip_.multiprocessors) return;
      Plan plan = {.tile = index,
                   .splits = splits,
                   .blocks = jobs * splits,
                   .prepares = Prepares(request_, tile, chip_)};
      SizeScratch(product_, plan);
      if (tile.family == Family::kHopper) {
        TryHopper(plan);
      } else {
        TryManyRows(plan);
      }
    }
  }

 private:
  void TryManyRows(Plan plan) {
    const Tile& tile = kTiles[plan.tile];
    const PackedMatrix& weights = product_.weights;
    const ManyRowsMemory memory = ManyRowsMemory::For(tile, chip_.unit, weights.tile_depth);
    plan.shared_bytes = memory.weights_at + memory.weight_stages * tile.strips * weights.tile_bytes;
    const bool parcels_fit =
        request_.batch_invariant || plan.scratch_bytes - plan.rest_at <= kMaxParcelsBytes;
    if (!product_.IsGated() && parcels_fit && plan.shared_bytes <= chip_.SharedBudget(1))
      Offer(plan);
  }

  // Without a split the grid is persistent.
  void TryHopper(Plan plan) {
    const Tile& tile = kTiles[plan.tile];
    if (chip_.clustered_multiprocessors[plan.splits] == 0) return;
    const std::int64_t parts = plan.blocks;
    for (int residents = 1; residents <= tile.blocks_per_multiprocessor; ++residents) {
      if (!FitRings(product_.weights, tile, chip_.SharedBudget(residents), plan)) return;
      if (plan.splits == 1)
        plan.blocks = std::min(parts, std::int64_t{residents} * chip_.multiprocessors);
      if (plan.blocks < parts && tile.CanPair()) TryPairs(plan);
      Offer(plan);
    }
  }

  // Sharing activations repays a cluster's slower start once blocks take several jobs. With an odd
  // number of runs, one block of each batch works in vain, which must not cost a wave.
  void TryPairs(Plan& plan) const {
    const Tile& tile = kTiles[plan.tile];
    const std::int64_t batches = product_.routing.BatchCount(tile.slots);
    const int runs = CeilDiv(product_.weights.strips, tile.OutputStrips(product_));
    const std::int64_t blocks = chip_.clustered_multiprocessors[2];
    if (blocks == 0 ||
        CeilDiv(batches * RoundUp(runs, 2), blocks) > CeilDiv(batches * runs, plan.blocks))
      return;
    plan.partners = 2;
    plan.blocks = blocks;
  }

  void Offer(Plan plan) {
    plan.microseconds = EstimateMicroseconds(product_, chip_, plan);
    if (!best_ || plan.microseconds < best_->microseconds) best_ = plan;
  }

  const ProductRequest& request_;
  const Product& product_ = request_.product;
  const Chip& chip_;
  std::optional<Plan> best_;
};

std::optional<Plan> ChooseAlone(const ProductRequest& request, const Chip& chip) {
  const Product& product = request.product;
  // The preparing pass has a block for each slot.
  if (!HasDecoder(product.weights) || product.routing.slots > MaxBlocks(request, chip))
    return std::nullopt;
  Search search(request, chip);
  for (int index = 0; index < std::ssize(kTiles); ++index) {
    const Tile& tile = kTiles[index];
    if (!chip.CanRun(tile, product.weights.info.format) || !Allows(request.forced, tile.name))
      continue;
    std::optional<Plan> plan;
    const Plan begun = {.tile = index, .prepares = Prepares(request, tile, chip)};
    if (tile.family == Family::kFewRows) {
      if (SuitsFewRows(request, tile)) plan = PlanFewRows(product, chip, begun);
    } else if (tile.family == Family::kInOrder) {
      if (SuitsInOrder(request, search.best().has_value()))
        plan = PlanInOrder(product, chip, begun, InvariantSplits(product, chip));
    } else if (tile.family == Family::kHopper || !chip.has_wgmma || !request.forced.empty()) {
      search.TryTile(index);  // Hopper's own kernel beats the many-rows one everywhere.
    }
    if (!plan) continue;
    SizeScratch(product, *plan);
    return plan;
  }
  return search.best();
}

// A product that needs no pass of its own starts beside its sibling. A slower plan may then end
// sooner, if it fits on the multiprocessors that are idle.
Plan BesideSibling(const ProductRequest& request, const Sibling& sibling, Chip chip, Plan plan) {
  if (kTiles[plan.tile].family != Family::kHopper || plan.prepares != request.is_prepared)
    return plan;
  if (sibling.idle_multiprocessors > 0 && !request.batch_invariant && request.forced.empty()) {
    chip.multiprocessors = sibling.idle_multiprocessors;
    chip.clustered_multiprocessors = {0, sibling.idle_multiprocessors};
    const std::optional<Plan> narrow = ChooseAlone(request, chip);
    if (narrow && narrow->microseconds < sibling.microseconds + plan.microseconds / 2)
      plan = *narrow;
  }
  plan.follows_sibling = true;
  return plan;
}

}  // namespace

bool AlwaysPrepares(const ProductRequest& request, const Chip& chip) {
  const Product& product = request.product;
  const TensorView& x = product.x;
  // The copy engine takes no other strides.
  const bool rows_ascend = x.rows == 1 || x.row_stride >= x.columns;
  return request.is_prepared || !rows_ascend || !product.HasWholeInputs() ||
         (product.input_order != nullptr && !FewRowsCanReorder(product, chip));
}

std::optional<Plan> ChoosePlan(const ProductRequest& request, const Chip& chip) {
  const std::optional<Plan> plan = ChooseAlone(request, chip);
  return plan && request.sibling ? BesideSibling(request, *request.sibling, chip, *plan) : plan;
}

std::optional<Sibling> AsSibling(const Plan& plan, const Chip& chip) {
  if (kTiles[plan.tile].family != Family::kHopper) return std::nullopt;
  return Sibling{static_cast<int>(std::max<std::int64_t>(chip.multiprocessors - plan.blocks, 0)),
                 static_cast<int>(std::min(plan.microseconds, 1e9))};
}

}  // namespace nybble::gpu
