#include "backends/gpu/layer_operations.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

std::int64_t CountOctets(const TensorView& view) { return view.rows * CeilDiv(view.columns, 8); }

absl::Status RunPairs(KernelLauncher& launcher, PairArguments pairs, void* stream) {
  if (IsBetterTransposed(pairs.y)) {
    for (TensorView* view : {&pairs.a, &pairs.b, &pairs.y}) *view = view->Transposed();
  }
  const CommonKernels kernels = launcher.common_kernels();
  const std::int64_t octets = CountOctets(pairs.y);
  if (octets > kMaxRows ||
      !std::ranges::all_of(std::array{pairs.a, pairs.b, pairs.y}, IsWholeVectors)) {
    return LaunchThreads(launcher, {kernels.merge, pairs}, octets, stream);
  }
  return LaunchWhole(launcher, {kernels.merge_whole, pairs},
                     {.blocks = CeilDiv(octets, kBlockThreads), .is_dependent = true}, stream);
}

absl::Status RunNorm(KernelLauncher& launcher, const RmsNorm& op, const Target& target) {
  void* stream = target.stream;
  const NormArguments arguments = {op.x, op.weight,  op.residual.value_or(TensorView{}),
                                   op.y, op.epsilon, target.faults};
  const CommonKernels kernels = launcher.common_kernels();
  const auto launch = [&](int octets_each) {
    return Launch{.blocks = op.y.rows,
                  .threads = RowThreads(op.y.columns, octets_each),
                  .is_dependent = true};
  };
  const std::array views = {op.x, op.weight, op.residual.value_or(op.y), op.y};
  if (op.y.rows > kMaxGridThreads / RowThreads(op.y.columns, kMostHeldOctets) ||
      !CanHold(op.y.columns, kMostHeldOctets) || !std::ranges::all_of(views, IsWholeVectors)) {
    return LaunchLooping(launcher, {kernels.normalize, arguments}, launch(1), stream);
  }
  const Launch few = launch(kFewHeldOctets);
  const bool is_one_wave =
      few.blocks * few.threads <= std::int64_t{2} * kMaxRowThreads * launcher.multiprocessors();
  if (is_one_wave && CanHold(op.y.columns, kFewHeldOctets)) {
    return LaunchWhole(launcher, {kernels.normalize_few, arguments}, few, stream);
  }
  return LaunchWhole(launcher, {kernels.normalize_held, arguments}, launch(kMostHeldOctets),
                     stream);
}

// Whether one block can route these: it has a group of lanes for each token.
bool AreFew(const RouteArguments& routing) {
  const TensorView& choices = routing.choices;
  return routing.experts < kMaxRows / kMaxFewChoices && choices.rows <= kRouteThreads / kLanes &&
         choices.rows * choices.columns <= kMaxFewChoices;
}

absl::Status RunRouting(KernelLauncher& launcher, RouteArguments arguments, const Target& target) {
  const CommonKernels kernels = launcher.common_kernels();
  const std::int64_t tokens = arguments.choices.rows;
  const auto launch = [&](Kernel<RouteArguments> kernel, std::int64_t blocks, int threads) {
    return LaunchLooping(launcher, {kernel, arguments},
                         {.blocks = blocks, .threads = threads, .is_dependent = true},
                         target.stream);
  };
  if (AreFew(arguments)) {
    return launch(kernels.route_few, 1,
                  std::max(kMaxFewChoices, static_cast<int>(tokens) * kLanes));
  }
  if (arguments.logits.data != nullptr) {
    if (arguments.choices.data == nullptr) arguments.choices.data = target.scratch.data();
    NYBBLE_RETURN_IF_ERROR(
        launch(kernels.choose_experts, CeilDiv(tokens, kBlockThreads / kLanes), kBlockThreads));
  }
  return launch(kernels.sort_choices, arguments.experts + 1, kRouteThreads);
}

}  // namespace

std::optional<RouteArguments> RoutingOf(const Operation& operation, DeferredFaults* faults) {
  const auto with_outputs = [&](const auto& op, RouteArguments arguments) {
    arguments.experts = static_cast<int>(op.offsets.columns - 1);
    arguments.offsets = Ids(op.offsets);
    arguments.source_rows = Ids(op.source_rows);
    arguments.destination_rows = Ids(op.destination_rows);
    arguments.faults = faults;
    return arguments;
  };
  if (const auto* op = operation.As<Route>()) {
    const TensorView unstored = {nullptr, DType::kI32, op->logits.rows, op->top};
    return with_outputs(*op,
                        {op->logits, op->weights, op->renormalize, op->experts.value_or(unstored)});
  }
  if (const auto* op = operation.As<SortByExpert>())
    return with_outputs(*op, {.choices = op->experts});
  return std::nullopt;
}

absl::StatusOr<std::int64_t> LayerScratchBytes(const Operation& operation) {
  const std::optional<RouteArguments> routing = RoutingOf(operation, nullptr);
  if (!routing) return 0;
  const TensorView& choices = routing->choices;
  const std::int64_t count = choices.rows * choices.columns;
  if (count > kMaxRows)
    return Unimplemented("%d choices are more than a GPU's limit of 2^30", count);
  return choices.data != nullptr || operation.As<Route>() == nullptr || AreFew(*routing)
             ? 0
             : count * SizeOf(DType::kI32);
}

absl::Status RunLayerOperation(KernelLauncher& launcher, const Operation& operation,
                               const Target& target) {
  if (const auto* op = operation.As<RmsNorm>()) return RunNorm(launcher, *op, target);
  if (const auto* op = operation.As<GatedActivation>()) {
    return RunPairs(launcher,
                    {op->gate_values(), op->up_values(), op->y, /*adds=*/false, op->activation},
                    target.stream);
  }
  if (const auto* op = operation.As<ClampedGate>()) {
    return RunPairs(
        launcher,
        {op->gate, op->up, op->y, /*adds=*/false, Activation::kSilu, op->limit, op->slope},
        target.stream);
  }
  if (const auto* op = operation.As<Add>()) {
    TensorView b = op->b;
    if (b.rows == 1) b = {b.data, b.dtype, op->y.rows, b.columns, 0, b.column_stride};
    return RunPairs(launcher, {op->a, b, op->y, /*adds=*/true, Activation::kNone}, target.stream);
  }
  if (const auto* op = operation.As<Combine>()) {
    const CombineArguments arguments = {op->x, op->weights, op->y, op->accumulate};
    return LaunchThreads(launcher, {launcher.common_kernels().combine, arguments},
                         CountOctets(op->y), target.stream);
  }
  if (const std::optional<RouteArguments> routing = RoutingOf(operation, target.faults))
    return RunRouting(launcher, *routing, target);
  return Unimplemented("there is no GPU kernel for %s", OperationName(operation.kind()));
}

}  // namespace nybble::gpu
