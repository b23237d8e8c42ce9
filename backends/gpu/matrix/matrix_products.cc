#include "backends/gpu/matrix/matrix_products.h"

#include <utility>

#include "backends/gpu/matrix/in_order_plan.h"
#include "backends/gpu/matrix/planner.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

bool IsSimple(const Product& product) {
  return !product.IsGated() && product.activation == Activation::kNone && IsWholeVectors(product.y);
}

PrepareArguments PrepareArgumentsOf(const Plan& plan, const Product& product, const Chip& chip,
                                    std::span<std::byte> scratch) {
  const Tile& tile = kTiles[plan.tile];
  const bool lists_batches = tile.family == Family::kHopper && product.IsGrouped();
  return {.product = product,
          .rows = {scratch.data(), DType::kF16, product.routing.slots,
                   PreparedColumns(product.weights)},
          .slot_scales = reinterpret_cast<float*>(&scratch[plan.slot_scales_at]),
          .batches = lists_batches ? reinterpret_cast<Batch*>(&scratch[plan.rest_at]) : nullptr,
          .batch_slots = tile.slots,
          .keeps_bits = chip.TakesAsItIs(product) &&
                        (tile.family != Family::kFewRows || FewRowsCopiesInputs(product, chip))};
}

// How a row's squares are summed depends on the kernel and its threads, which `batch_invariant`
// therefore must not choose by the rows.
std::pair<Kernel<PrepareArguments>, Launch> PrepareLaunch(const ProductRequest& request,
                                                          const Chip& chip,
                                                          const PassKernels& table) {
  const Product& product = request.product;
  const int columns = PreparedColumns(product.weights);
  const int blocks = product.routing.slots + (product.IsGrouped() ? 1 : 0);
  const bool is_spread = blocks <= chip.multiprocessors && !request.batch_invariant;
  Launch launch = {.blocks = blocks,
                   .threads = RowThreads(columns, is_spread ? 1 : kMostHeldOctets),
                   .is_dependent = !request.weights_may_change,
                   .is_brief = blocks <= 4 * chip.multiprocessors};
  if (!product.HasWholeInputs() || !CanHold(columns, kMostHeldOctets)) {
    return {table.prepare, launch};
  }
  const PassKernels::Held held =
      is_spread && CanHold(columns, 1) ? table.prepare_one : table.prepare_most;
  if (product.input_order == nullptr) return {held.in_order, launch};
  if (request.batch_invariant && product.IsNormalized()) return {table.prepare, launch};
  launch.shared_bytes = columns * SizeOf(DType::kF16);
  return {held.reordered, launch};
}

// The same product, once that pass has run.
Product Prepared(const PrepareArguments& arguments) {
  Product product = arguments.product;
  product.x = arguments.rows;
  product.norm_weight = product.input_scale = {};
  product.input_order = nullptr;
  product.slot_scales = arguments.slot_scales;
  return product;
}

}  // namespace

MatrixProducts::MatrixProducts(const Chip& chip, const MatrixKernels& kernels)
    : chip_(chip), kernels_(kernels) {
  for (std::size_t i = 0; i < kTensorHeadSizes.size(); ++i) {
    if (!AttendsWithMatrices(chip.unit, kTensorHeadSizes[i])) kernels_.attention.tensor[i] = {};
    if (!RotatesInAttention(chip.unit, kTensorHeadSizes[i]))
      kernels_.attention.tensor[i].rotating_spans = nullptr;
  }
  kernels_.attention.has_clusters = chip.has_clusters;
}

std::vector<std::string> MatrixProducts::KernelNames() const {
  std::vector<std::string> names;
  for (const Tile& tile : kTiles) {
    if (chip_.CanRun(tile, Format::kQ4_K)) names.emplace_back(tile.name);
  }
  return names;
}

std::optional<ProductChoice> MatrixProducts::Choose(const ProductRequest& request) const {
  if (request.precision != Precision::kDefault) return std::nullopt;
  const std::optional<Plan> plan = plans_.Choose(request, chip_);
  if (!plan) return std::nullopt;
  return ProductChoice{kTiles[plan->tile].name, plan->scratch_bytes, plan->prepares,
                       AsSibling(*plan, chip_)};
}

absl::Status MatrixProducts::Run(const ProductRequest& request, std::span<std::byte> scratch,
                                 KernelLauncher& launcher, void* stream) const {
  const std::optional<Plan> plan = plans_.Choose(request, chip_);
  if (!plan) return Unimplemented("no matrix kernel can compute this product");
  Product product = request.product;
  const Batch* batches = nullptr;
  if (plan->prepares) {
    const PrepareArguments arguments = PrepareArgumentsOf(*plan, product, chip_, scratch);
    const auto [kernel, launch] = PrepareLaunch(request, chip_, kernels_.passes);
    if (!request.is_prepared)
      NYBBLE_RETURN_IF_ERROR(launcher.LaunchKernel({kernel, arguments}, launch, stream));
    product = Prepared(arguments);
    batches = arguments.batches;
  }
  product.is_simple = IsSimple(product);
  const Tile& tile = kTiles[plan->tile];
  const TileKernel kernel = kernels_.tiles_of(product.weights.info.format)[plan->tile];
  Launch launch = {
      .blocks = plan->blocks,
      .threads = tile.threads(),
      .shared_bytes = plan->shared_bytes,
      // The pass over x has then waited for the weights.
      .is_dependent = !request.weights_may_change || (plan->prepares && !request.is_prepared)};
  if (tile.family == Family::kFewRows) {
    return FewRowsLaunch(chip_, kernel, *plan, product, launch.is_dependent).Run(launcher, stream);
  }
  if (tile.family == Family::kInOrder) {
    launch.threads = InOrderWarps(*plan, product) * kLanes;
    return launcher.LaunchKernel({kernel.in_order, InOrderArgumentsOf(*plan, product)}, launch,
                                 stream);
  }
  if (tile.family == Family::kHopper) {
    NYBBLE_ASSIGN_OR_RETURN(const HopperArguments arguments,
                            kernels_.hopper_arguments(*plan, product, batches));
    launch.cluster_blocks = plan->splits * plan->partners;
    return launcher.LaunchKernel({kernel.hopper, arguments}, launch, stream);
  }
  const ManyRowsArguments arguments = {
      product, tile.slots, plan->splits,
      reinterpret_cast<std::uint8_t*>(scratch.data() + plan->rest_at)};
  NYBBLE_RETURN_IF_ERROR(launcher.LaunchKernel({kernel.many_rows, arguments}, launch, stream));
  if (plan->splits == 1) return absl::OkStatus();
  launch = {.blocks = std::int64_t{product.routing.BatchCount(tile.slots)} *
                      (tile.slots / kSumsPassSlots) *
                      CeilDiv(product.weights.strips, kAddSplitsStrips),
            .threads = kAddSplitsStrips * kLanes,
            .is_dependent = true,
            .is_brief = true};
  return launcher.LaunchKernel({kernels_.passes.add_splits, arguments}, launch, stream);
}

std::optional<FewRowsLaunch> MatrixProducts::AsFewRows(const ProductRequest& request) const {
  const std::optional<Plan> plan = plans_.Choose(request, chip_);
  if (!plan || plan->prepares || kTiles[plan->tile].family != Family::kFewRows) return std::nullopt;
  return FewRowsLaunch(chip_, kernels_.tiles_of(request.product.weights.info.format)[plan->tile],
                       *plan, request.product, !request.weights_may_change);
}

}  // namespace nybble::gpu
