#include "backends/gpu/fusion.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "backends/gpu/attention_operations.h"
#include "backends/gpu/footprint.h"
#include "backends/gpu/layer_operations.h"
#include "backends/gpu/matrix/few_rows_launch.h"
#include "backends/gpu/packed_matrix.h"
#include "backends/gpu/product_steps.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

// The views by which a sort hands its slots to a product.
std::vector<TensorView> RoutingViews(const GroupedLinear& product) {
  std::vector<TensorView> views = {product.offsets};
  if (product.source_rows) views.push_back(*product.source_rows);
  if (product.destination_rows) views.push_back(*product.destination_rows);
  return views;
}

class Fuser {
 public:
  Fuser(Vendor& vendor, const Dispatcher& dispatcher, std::span<const HeldOperation> run)
      : vendor_(vendor), dispatcher_(dispatcher), run_(run) {
    footprints_.reserve(run.size());
    for (const HeldOperation& held : run)
      footprints_.emplace_back(held.operation, held.target.scratch);
  }

  absl::Status Run() {
    while (next_ < run_.size()) {
      std::optional<absl::Status> status = RopeAndAttention();
      if (!status) status = RouteAndProduct();
      if (!status) status = RoutedProduct();
      NYBBLE_RETURN_IF_ERROR(status ? *status : Alone());
    }
    return absl::OkStatus();
  }

 private:
  // A routing whose inputs a later kernel may read without waiting: the kernel that stored it lets
  // none start before they are complete. It holds until any of its views is written.
  struct SettledRouting {
    RouteArguments route;
    std::vector<TensorView> views;
  };

  // These launch the next operations and move past them, or do nothing and return nothing.

  std::optional<absl::Status> RopeAndAttention() {
    const std::optional<AttentionCall> call = RotatingCallAt(next_);
    if (!call) return std::nullopt;
    const Rope& rope = *As<Rope>(next_);
    Target target = run_[next_ + 1].target;
    // The first product after attention asks for its own weights in time.
    target.upcoming = TilesAt(next_ + 3);
    std::vector<TensorView> early = {call->keys.heads, call->values.heads};
    for (const Footprint& footprint : std::span(footprints_).subspan(next_, 2))
      early.insert(early.end(), footprint.read.begin(), footprint.read.end());
    for (const TensorView& late : {rope.x, call->q, call->k, call->v})
      early.erase(std::ranges::find(early, late));
    const bool is_settled =
        std::ranges::none_of(early, [&](const TensorView& view) { return written_.Meets(view); });
    Pass(2);
    return RunRopeAndAttention(vendor_, rope, *call, is_settled, target);
  }

  std::optional<absl::Status> RouteAndProduct() {
    const auto& [operation, target] = run_[next_];
    const std::optional<RouteArguments> route = RoutingOf(operation, target.faults);
    const auto* product = As<GroupedLinear>(next_ + 1);
    if (!route || product == nullptr || !IsApartFromNext(next_, RoutingViews(*product)))
      return std::nullopt;
    std::optional<FewRowsLaunch> launch = AsFewRows(run_[next_ + 1]);
    if (!launch || !launch->RouteItself(*route, /*is_settled=*/false)) return std::nullopt;
    std::vector<TensorView> views = footprints_[next_].read;
    views.insert(views.end(), footprints_[next_].written.begin(), footprints_[next_].written.end());
    Pass(2);
    routing_ = {*route, views};
    return launch->Run(vendor_, target.stream);
  }

  // With the `Combine` after it, if it can.
  std::optional<absl::Status> RoutedProduct() {
    const HeldOperation& product = run_[next_];
    if (!routing_ || product.operation.As<GroupedLinear>() == nullptr ||
        footprints_[next_].Writes(routing_->views)) {
      return std::nullopt;
    }
    std::optional<FewRowsLaunch> launch = AsFewRows(product);
    if (!launch || !launch->RouteItself(routing_->route, /*is_settled=*/true)) return std::nullopt;
    const auto* sum = As<Combine>(next_ + 1);
    const bool combines = sum != nullptr && IsApartFromNext(next_, std::array{sum->x}) &&
                          !footprints_[next_ + 1].Writes(routing_->views) &&
                          launch->Combine({sum->x, sum->weights, sum->y, sum->accumulate});
    Pass(combines ? 2 : 1);
    return launch->Run(vendor_, product.target.stream);
  }

  absl::Status Alone() {
    auto [operation, target] = run_[next_];
    // Attention has microseconds of work that it can do before its token exists.
    target.releases_early = RotatingCallAt(next_ + 1).has_value();
    Pass(1);
    return dispatcher_.Run(operation, target);
  }

  std::optional<FewRowsLaunch> AsFewRows(const HeldOperation& held) const {
    const absl::StatusOr<ProductSteps> steps =
        ProductSteps::Plan(vendor_, held.operation, held.target.forced);
    return steps.ok() ? steps->AsFewRows(held.target) : std::nullopt;
  }

  template <typename Op>
  const Op* As(std::size_t index) const {
    return index < run_.size() ? run_[index].operation.As<Op>() : nullptr;
  }

  // Empty unless that operation is a dense product.
  std::span<const std::uint8_t> TilesAt(std::size_t index) const {
    const auto* linear = As<Linear>(index);
    if (linear == nullptr) return {};
    const PackedMatrix matrix = MatrixOf(linear->weights);
    return {matrix.Tile(0, 0, 0), matrix.Tile(0, matrix.strips, 0)};
  }

  bool IsApartFromNext(std::size_t index, std::span<const TensorView> handed) const {
    return footprints_[index].IsApartFrom(footprints_[index + 1], handed);
  }

  // The attention after a `Rope` at that index, if one kernel can do both.
  std::optional<AttentionCall> RotatingCallAt(std::size_t index) const {
    if (index + 1 >= run_.size() || As<Rope>(index) == nullptr) return std::nullopt;
    const std::optional<AttentionCall> call = AttentionCall::Of(run_[index + 1].operation);
    const bool fuses = call && CanRotateInAttention(vendor_, *As<Rope>(index), *call) &&
                       IsApartFromNext(index, std::array{call->q, call->k});
    return fuses ? call : std::nullopt;
  }

  void Pass(int count) {
    for (; count > 0; --count, ++next_) {
      for (const TensorView& view : footprints_[next_].written) written_.Add(view);
      if (routing_ && footprints_[next_].Writes(routing_->views)) routing_.reset();
    }
  }

  Vendor& vendor_;
  const Dispatcher& dispatcher_;
  const std::span<const HeldOperation> run_;
  std::vector<Footprint> footprints_;
  std::size_t next_ = 0;
  Extents written_;  // By those before it, any of which may still be running when it starts.
  std::optional<SettledRouting> routing_;
};

}  // namespace

absl::Status RunFused(Vendor& vendor, const Dispatcher& dispatcher,
                      std::span<const HeldOperation> run) {
  return Fuser(vendor, dispatcher, run).Run();
}

}  // namespace nybble::gpu
