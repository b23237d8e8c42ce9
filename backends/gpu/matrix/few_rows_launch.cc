#include "backends/gpu/matrix/few_rows_launch.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/gpu/matrix/few_rows_plan.h"
#include "base/arithmetic.h"

namespace nybble::gpu {
namespace {

Staging StagingOf(const Product& product, const Tile& tile, const Chip& chip) {
  if (product.input_order != nullptr) return Staging::kGather;
  if (product.slot_scales != nullptr || FewRowsCopiesInputs(product, chip)) return Staging::kCopy;
  const bool are_floats = product.x.dtype == DType::kF32 && product.input_scale.data == nullptr &&
                          (!product.IsNormalized() || product.norm_weight.dtype == DType::kF32);
  return are_floats && tile.slots == 1 && chip.unit.multiplies_codes ? Staging::kFloats
                                                                     : Staging::kConvert;
}

FewRowsArguments ArgumentsOf(const Plan& plan, const Product& product, const Chip& chip) {
  const Staging staging = StagingOf(product, kTiles[plan.tile], chip);
  return {.outputs = FewRowsOutputs::Of(product),
          .warps = plan.splits,
          .gates = product.IsGated() ? 1 : 0,
          .staging = staging,
          .stages_bf16 = staging != Staging::kConvert && product.x.dtype == DType::kBF16,
          .is_grouped = product.IsGrouped(),
          .memory = plan.few_rows,
          .blocks = plan.batch_blocks,
          .block_strips = product.weights.strips / plan.batch_blocks,
          .longer_blocks = product.weights.strips % plan.batch_blocks,
          .turns = CeilDiv(product.weights.tiles_per_strip, plan.splits),
          .busier_warps = (product.weights.tiles_per_strip - 1) % plan.splits + 1,
          .product = product};
}

}  // namespace

FewRowsLaunch::FewRowsLaunch(const Chip& chip, const TileKernel& kernel, const Plan& plan,
                             const Product& product, bool is_dependent)
    : chip_(&chip),
      kernel_(kernel),
      plan_(plan),
      arguments_(ArgumentsOf(plan, product, chip)),
      launch_{.blocks = plan.blocks,
              .threads = plan.splits * kLanes,
              .shared_bytes = plan.shared_bytes,
              .is_dependent = is_dependent} {
  const bool is_plain = !product.IsGrouped() && product.x.dtype == DType::kF16 &&
                        arguments_.staging == Staging::kCopy;
  if (is_plain && kernel.plain != nullptr && chip.unit.multiplies_codes)
    kernel_.few_rows = kernel.plain;
}

bool FewRowsLaunch::RouteItself(const RouteArguments& route, bool is_settled) {
  Product& product = arguments_.product;
  Routing& routing = product.routing;
  const auto top = static_cast<int>(route.choices.columns);
  const bool gathers = routing.source_rows != nullptr;
  const bool is_its_routing =
      routing.offsets == route.offsets && routing.experts == route.experts &&
      routing.slots == top && routing.places == nullptr &&
      (!gathers || routing.source_rows == route.source_rows) &&
      (routing.destination_rows == nullptr || routing.destination_rows == route.destination_rows);
  const int choice_at = RoundUp(launch_.shared_bytes, int{alignof(OwnChoice)});
  const int shared_bytes = choice_at + int{sizeof(OwnChoice)};
  if (!chip_->unit.FusesSteps() || kTiles[plan_.tile].slots != 1 || !is_its_routing ||
      route.choices.rows != 1 || top > kLanes ||
      (route.logits.data != nullptr && !route.CanHoldLogits()) || !(gathers || is_settled) ||
      plan_.splits > OwnRouting::kMostWarps || product.y.rows < top || product.x.rows == 0 ||
      shared_bytes > chip_->SharedBudget(1)) {
    return false;
  }
  arguments_.own_routing = {.top = top,
                            .choice_at = choice_at,
                            .is_settled = is_settled,
                            .scatters = routing.destination_rows != nullptr,
                            .route = route};
  kernel_.few_rows = kernel_.routed;
  if (gathers) product.x.row_stride = 0;  // Every slot reads the token's row.
  routing.source_rows = routing.destination_rows = nullptr;
  launch_.shared_bytes = shared_bytes;
  if (!is_settled) ++launch_.blocks;
  return true;
}

bool FewRowsLaunch::Combine(const CombineArguments& combine) {
  OwnRouting& own = arguments_.own_routing;
  const Product& product = arguments_.product;
  const int columns = CeilDiv(product.weights.strips, plan_.batch_blocks) * kStripRows;
  const int shared_bytes = launch_.shared_bytes + columns * own.top * SizeOf(DType::kF32);
  if (!chip_->has_clusters || !own.is_settled || !own.scatters || own.top < 2 ||
      own.top > kMaxSplits || own.route.logits.data == nullptr || product.accumulate ||
      combine.x != product.y || combine.weights != own.route.weights ||
      shared_bytes > chip_->SharedBudget(1)) {
    return false;
  }
  own.combined = {static_cast<std::uint8_t*>(combine.y.data),
                  combine.y.column_stride * SizeOf(combine.y.dtype), combine.y.dtype,
                  combine.accumulate};
  launch_.shared_bytes = shared_bytes;
  launch_.cluster_blocks = own.top;
  return true;
}

bool FewRowsLaunch::Join(const FewRowsLaunch& other) {
  const Product& first = arguments_.product;
  const Product& second = other.arguments_.product;
  if (!chip_->unit.FusesSteps() || joined_ || other.joined_ || plan_.tile != other.plan_.tile ||
      kTiles[plan_.tile].slots != 1 ||
      CompanionOf(first.weights.info.format) != second.weights.info.format) {
    return false;
  }
  const std::optional<std::array<Plan, 2>> plans =
      PlanFewRowsPair(first, second, *chip_, plan_.tile);
  if (!plans) return false;
  const auto& [first_plan, second_plan] = *plans;
  joined_ = ArgumentsOf(second_plan, second, *chip_);
  arguments_ = ArgumentsOf(first_plan, first, *chip_);
  launch_.blocks = first_plan.blocks + second_plan.blocks;
  launch_.threads = first_plan.splits * kLanes;
  launch_.shared_bytes = std::max(first_plan.shared_bytes, second_plan.shared_bytes);
  launch_.is_dependent &= other.launch_.is_dependent;
  return true;
}

void FewRowsLaunch::ReleaseEarly() {
  arguments_.releases_early = true;
  if (joined_) joined_->releases_early = true;
}

absl::Status FewRowsLaunch::Run(KernelLauncher& launcher, void* stream) const {
  if (!joined_) return launcher.LaunchKernel({kernel_.few_rows, arguments_}, launch_, stream);
  return launcher.LaunchKernel({kernel_.few_rows_pair, FewRowsPair{arguments_, *joined_}}, launch_,
                               stream);
}

}  // namespace nybble::gpu
