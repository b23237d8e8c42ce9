#include "backends/gpu/product_steps.h"

#include <algorithm>

#include "backends/gpu/matrix/matrix_products.h"
#include "backends/gpu/packed_matrix.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

template <typename Op>
ProductRequest RequestOf(const Op& op, const Weights& weights, const Routing& routing) {
  const Normalization norm = op.norm.value_or(Normalization{});
  return {.product = {.weights = MatrixOf(weights),
                      .routing = routing,
                      .x = op.x,
                      .norm_weight = norm.weight,
                      .epsilon = norm.epsilon,
                      .input_scale = op.input_scale.value_or(TensorView{}),
                      .input_order = weights.storage().input_order},
          .batch_invariant = op.batch_invariant,
          .precision = op.precision,
          .weights_may_change = !weights.storage().is_constant};
}

// The product as one kernel takes it, if its gate's tiles are like its weights'. An empty `gate`
// stands for the first half of the weights.
std::optional<Product> WithGate(Product product, const Weights& gate) {
  PackedMatrix& weights = product.weights;
  if (!gate.empty()) {
    product.gate = MatrixOf(gate);
    const bool is_alike = gate.info() == weights.info && product.input_order == nullptr;
    return is_alike ? std::optional(product) : std::nullopt;
  }
  if (product.y.columns % kStripRows != 0) return std::nullopt;
  weights.info.outputs /= 2;
  weights.strips /= 2;
  product.gate = weights;
  weights.tiles_at = weights.TileOffset(weights.strips, 0);
  return product;
}

}  // namespace

bool IsProduct(const Operation& operation) {
  return operation.As<Linear>() != nullptr || operation.As<GroupedLinear>() != nullptr ||
         operation.As<MultiLinear>() != nullptr;
}

absl::StatusOr<ProductSteps> ProductSteps::Plan(const Vendor& vendor, const Operation& product,
                                                std::string_view forced) {
  const auto* linear = product.As<Linear>();
  const auto* multiple = product.As<MultiLinear>();
  const auto* grouped = product.As<GroupedLinear>();
  const std::int64_t rows =
      grouped != nullptr ? grouped->slots() : (linear != nullptr ? linear->x : multiple->x).rows;
  if (rows > kMaxRows) return Unimplemented("%d rows are more than a GPU's limit of 2^30", rows);
  ProductSteps steps(vendor, forced);
  if (linear != nullptr) {
    NYBBLE_RETURN_IF_ERROR(steps.AddProduct(*linear, {.slots = static_cast<int>(rows)}));
  } else if (multiple != nullptr) {
    NYBBLE_RETURN_IF_ERROR(steps.AddProjections(*multiple));
  } else {
    const Routing routing = {.offsets = Ids(grouped->offsets),
                             .source_rows = Ids(grouped->source_rows),
                             .destination_rows = Ids(grouped->destination_rows),
                             .places = Ids(grouped->expert_places),
                             .slots = static_cast<int>(rows),
                             .experts = static_cast<int>(grouped->experts()),
                             .stack_size = static_cast<int>(grouped->weights.info().experts),
                             .source_row_count = grouped->x.rows};
    NYBBLE_RETURN_IF_ERROR(steps.AddProduct(*grouped, routing));
  }
  return steps;
}

template <typename Op>
absl::Status ProductSteps::AddProduct(const Op& op, const Routing& routing) {
  ProductRequest request = RequestOf(op, op.weights, routing);
  request.product.y = op.y;
  request.product.bias = op.bias.value_or(TensorView{});
  request.product.activation = op.activation;
  request.product.accumulate = op.accumulate;
  if (op.gating == Gating::kNone) return AddStep(request);
  return AddGated(request, op.gate);
}

absl::Status ProductSteps::AddProjections(const MultiLinear& op) {
  for (const Projection& projection : op.projections) {
    ProductRequest request =
        RequestOf(op, projection.weights, {.slots = static_cast<int>(op.x.rows)});
    request.product.y = projection.y;
    request.product.bias = projection.bias.value_or(TensorView{});
    NYBBLE_RETURN_IF_ERROR(AddStep(request));
  }
  return absl::OkStatus();
}

absl::Status ProductSteps::AddGated(ProductRequest request, const Weights& gate) {
  Product& product = request.product;
  request.weights_may_change |= !gate.empty() && !gate.storage().is_constant;
  const std::optional<Product> fused = WithGate(product, gate);
  if (fused && product.routing.slots != 0) {
    ProductRequest whole = request;
    whole.product = *fused;
    whole.forced = forced_;
    if (const std::optional<ProductChoice> choice = vendor_->ChooseTunedKernel(whole)) {
      steps_.push_back({whole, *choice});
      return absl::OkStatus();
    }
  }
  gated_ = product;
  const std::int64_t outputs = product.y.columns;
  product.y = {nullptr, DType::kF32, product.routing.slots, product.weights.info.outputs,
               2 * outputs};
  product.routing.destination_rows = nullptr;
  product.activation = Activation::kNone;
  product.accumulate = false;
  NYBBLE_RETURN_IF_ERROR(AddStep(request, gate.empty() ? 0 : outputs));
  if (gate.empty()) return absl::OkStatus();
  product.weights = MatrixOf(gate);
  product.input_order = gate.storage().input_order;
  return AddStep(request, 0);
}

absl::Status ProductSteps::AddStep(ProductRequest request,
                                   std::optional<std::int64_t> sums_column) {
  const Product& product = request.product;
  request.forced = forced_;
  // A list of batches, which comes with the prepared rows, suits only one kernel.
  request.is_prepared = !steps_.empty() && steps_.back().choice.prepares &&
                        steps_.back().request.product.input_order == product.input_order &&
                        product.routing.offsets == nullptr;
  if (!steps_.empty() && !product.IsGrouped() && !request.weights_may_change)
    request.sibling = steps_.back().choice.as_sibling;
  std::optional<ProductChoice> choice;
  if (product.routing.slots != 0) choice = vendor_->ChooseTunedKernel(request);
  if (!choice && !Allows(forced_, kPortableKernel)) {
    return Unimplemented("the forced kernel %s cannot compute this product", forced_);
  }
  steps_.push_back({request, choice.value_or(ProductChoice{kPortableKernel}), sums_column});
  return absl::OkStatus();
}

std::string_view ProductSteps::first_kernel() const {
  return steps_.empty() ? kPortableKernel : steps_.front().choice.kernel;
}

// Scratch holds the sums, if there are any, and then what each kernel needs in its turn.
std::int64_t ProductSteps::SumsBytes() const {
  if (!gated_) return 0;
  return RoundUp(2 * gated_->y.columns * gated_->routing.slots * SizeOf(DType::kF32),
                 Buffer::kAlignment);
}

std::int64_t ProductSteps::scratch_bytes() const {
  std::int64_t most = 0;
  for (const Step& step : steps_) most = std::max(most, step.choice.scratch_bytes);
  return SumsBytes() + most;
}

std::optional<FewRowsLaunch> ProductSteps::AsFewRows(const Target& target) const {
  return steps_.size() == 1 ? AsFewRows(steps_.front(), target) : std::nullopt;
}

std::optional<FewRowsLaunch> ProductSteps::AsFewRows(Step step, const Target& target) const {
  if (gated_ || !Allows("few-rows", step.choice.kernel)) return std::nullopt;
  step.request.product.routing.faults = target.faults;
  return vendor_->matrix_products()->AsFewRows(step.request);
}

// That step and the next.
std::optional<FewRowsLaunch> ProductSteps::AsPair(std::size_t first, const Target& target) const {
  if (first + 1 >= steps_.size()) return std::nullopt;
  std::optional<FewRowsLaunch> launch = AsFewRows(steps_[first], target);
  const std::optional<FewRowsLaunch> second = AsFewRows(steps_[first + 1], target);
  return launch && second && launch->Join(*second) ? launch : std::nullopt;
}

absl::Status ProductSteps::RunStep(Step step, Vendor& vendor, const Target& target) const {
  Product& product = step.request.product;
  product.routing.faults = target.faults;
  if (step.sums_column) product.y.data = &target.scratch[*step.sums_column * SizeOf(DType::kF32)];
  if (step.choice.kernel != kPortableKernel)
    return vendor.RunTunedKernel(step.request, target.scratch.subspan(SumsBytes()), target.stream);
  const KernelCall call = {vendor.format_kernels(product.weights.info.format).product, product};
  const Launch launch = {.blocks = std::int64_t{product.routing.BatchCount(kPortableBatch)} *
                                   product.weights.strips};
  return LaunchLooping(vendor, call, launch, target.stream);
}

absl::Status ProductSteps::Run(Vendor& vendor, const Target& target) const {
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    std::optional<FewRowsLaunch> launch = AsPair(i, target);
    if (launch) {
      ++i;
    } else if (target.releases_early) {
      launch = AsFewRows(steps_[i], target);
    }
    if (launch && target.releases_early && i + 1 == steps_.size()) launch->ReleaseEarly();
    NYBBLE_RETURN_IF_ERROR(launch ? launch->Run(vendor, target.stream)
                                  : RunStep(steps_[i], vendor, target));
  }
  if (!gated_) return absl::OkStatus();
  const std::int64_t outputs = gated_->y.columns;
  const TensorView sums = {target.scratch.data(), DType::kF32, gated_->routing.slots, 2 * outputs};
  GateArguments arguments = {*gated_, sums.Columns(0, outputs), sums.Columns(outputs, outputs)};
  arguments.product.routing.faults = target.faults;
  const Launch launch = {
      .blocks = gated_->routing.BatchCount(kPortableBatch) * CeilDiv(outputs, kGateOutputs),
      .is_dependent = true};
  return LaunchLooping(vendor, {vendor.common_kernels().gate_sums, arguments}, launch,
                       target.stream);
}

}  // namespace nybble::gpu
