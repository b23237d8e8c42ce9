#include "backend/validate.h"

#include <array>
#include <cmath>

#include <optional>
#include <span>
#include <utility>

#include "backend/operand_checks.h"
#include "backend/validate_attention.h"
#include "backend/visit.h"
#include "base/status.h"
#include "nybble/buffer.h"

namespace nybble {
namespace {

constexpr auto kFieldNames = std::to_array<std::pair<Field, std::string_view>>({
    {Field::kInputScale, "input_scale"},
    {Field::kBias, "bias"},
    {Field::kActivation, "activation"},
    {Field::kAccumulate, "accumulate"},
    {Field::kPrecision, "precision"},
    {Field::kBatchInvariant, "batch_invariant"},
    {Field::kRowIds, "row ids"},
    {Field::kNorm, "norm"},
    {Field::kGating, "gating"},
    {Field::kExpertPlaces, "expert_places"},
    {Field::kRequireFinite, "require_finite"},
});

absl::Status CheckActivation(Activation activation) {
  if (activation <= Activation::kGeluTanh) return absl::OkStatus();
  return InvalidArgument("%d is not an activation", static_cast<int>(activation));
}

absl::Status CheckOneMatrix(const Weights& weights) {
  if (weights.info().experts == 1) return absl::OkStatus();
  return InvalidArgument("the weights are a stack of %d experts: take one with Weights::Expert",
                         weights.info().experts);
}

// What every product does to x.
template <typename Product>
absl::Status CheckPrologue(const Product& op, std::int64_t inputs, Operand y) {
  NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"x", op.x}, op.x.rows, inputs, y));
  if (op.norm) {
    NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"norm.weight", op.norm->weight}, 1, inputs, y));
    NYBBLE_RETURN_IF_ERROR(CheckEpsilon(op.norm->epsilon));
  }
  if (op.input_scale) {
    NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"input_scale", *op.input_scale}, 1, inputs, y));
  }
  if (op.precision > Precision::kHigh) {
    return InvalidArgument("%d is not a precision", static_cast<int>(op.precision));
  }
  return absl::OkStatus();
}

// Returns the columns of y.
template <typename Product>
absl::StatusOr<std::int64_t> CheckGating(const Product& op) {
  const WeightsInfo& up = op.weights.info();
  if (op.gating > Gating::kHalves) {
    return InvalidArgument("%d is not a kind of gating", static_cast<int>(op.gating));
  }
  if (op.gating != Gating::kMatrix && !op.gate.empty()) {
    return InvalidArgument("there is a gate, but gating is not Gating::kMatrix");
  }
  if (op.gating == Gating::kNone) return up.outputs;
  if (op.bias) return InvalidArgument("a product cannot have both a bias and gating");
  if (op.gating == Gating::kHalves) {
    if (up.outputs % 2 == 0) return up.outputs / 2;
    return InvalidArgument("the weights' %d outputs cannot be halved", up.outputs);
  }
  const WeightsInfo& gate = op.gate.info();
  if (gate.experts == up.experts && gate.outputs == up.outputs && gate.inputs == up.inputs) {
    return up.outputs;
  }
  return InvalidArgument("the gate is %d x %d x %d, but the weights are %d x %d x %d", gate.experts,
                         gate.outputs, gate.inputs, up.experts, up.outputs, up.inputs);
}

// What Linear and GroupedLinear have in common.
template <typename Product>
absl::Status CheckProduct(const Product& op, std::int64_t experts, std::int64_t y_rows) {
  const Operand y = {"y", op.y};
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t outputs, CheckGating(op));
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(y, y_rows, outputs));
  NYBBLE_RETURN_IF_ERROR(CheckPrologue(op, op.weights.info().inputs, y));
  if (op.bias) NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"bias", *op.bias}, experts, outputs, y));
  return CheckActivation(op.activation);
}

absl::Status CheckProjection(const MultiLinear& op, const Projection& projection) {
  const WeightsInfo& info = projection.weights.info();
  const Operand y = {"y", projection.y};
  NYBBLE_RETURN_IF_ERROR(CheckOneMatrix(projection.weights));
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(y, op.x.rows, info.outputs));
  NYBBLE_RETURN_IF_ERROR(CheckPrologue(op, info.inputs, y));
  if (projection.bias) {
    NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"bias", *projection.bias}, 1, info.outputs, y));
  }
  for (const Projection& earlier : std::span(op.projections.data(), &projection)) {
    NYBBLE_RETURN_IF_ERROR(CheckApart({"an earlier y", earlier.y}, y));
    if (earlier.bias) NYBBLE_RETURN_IF_ERROR(CheckApart({"an earlier bias", *earlier.bias}, y));
    if (projection.bias) {
      NYBBLE_RETURN_IF_ERROR(CheckApart({"bias", *projection.bias}, {"an earlier y", earlier.y}));
    }
  }
  return absl::OkStatus();
}

// The outputs that Route and SortByExpert share, which must be apart from the `others`.
template <typename Sort>
absl::Status CheckSlotLists(const Sort& op, std::int64_t experts, std::int64_t slots,
                            std::span<const Operand> others) {
  if (slots > kMaxId) return InvalidArgument("%d slots are more than i32 can number", slots);
  if (experts < 1 || experts > kMaxId)
    return InvalidArgument("there cannot be %d experts", experts);
  const Operand offsets = {"offsets", op.offsets};
  const Operand sources = {"source_rows", op.source_rows};
  const Operand destinations = {"destination_rows", op.destination_rows};
  NYBBLE_RETURN_IF_ERROR(CheckIds(offsets, experts + 1));
  NYBBLE_RETURN_IF_ERROR(CheckIds(sources, slots, offsets));
  NYBBLE_RETURN_IF_ERROR(CheckIds(destinations, slots, offsets));
  NYBBLE_RETURN_IF_ERROR(CheckApart(sources, destinations));
  for (const Operand& list : {offsets, sources, destinations}) {
    for (const Operand& other : others) NYBBLE_RETURN_IF_ERROR(CheckApart(other, list));
  }
  return absl::OkStatus();
}

// Each of these returns whether the operation has anything to do.

absl::StatusOr<bool> Check(const Linear& op) {
  NYBBLE_RETURN_IF_ERROR(CheckOneMatrix(op.weights));
  NYBBLE_RETURN_IF_ERROR(CheckView({"x", op.x}));
  NYBBLE_RETURN_IF_ERROR(CheckProduct(op, 1, op.x.rows));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const GroupedLinear& op) {
  const std::int64_t experts =
      op.expert_places ? op.expert_places->columns : op.weights.info().experts;
  if (experts < 1 || experts > kMaxId)
    return InvalidArgument("there cannot be %d experts", experts);
  NYBBLE_RETURN_IF_ERROR(CheckProduct(op, experts, op.y.rows));
  const Operand y = {"y", op.y};
  const std::int64_t slots = op.slots();
  if (slots > kMaxId) return InvalidArgument("%d slots are more than i32 can number", slots);
  NYBBLE_RETURN_IF_ERROR(CheckIds({"offsets", op.offsets}, experts + 1, y));
  if (op.expert_places) {
    NYBBLE_RETURN_IF_ERROR(CheckIds({"expert_places", *op.expert_places}, experts, y));
  }
  if (op.source_rows) NYBBLE_RETURN_IF_ERROR(CheckIds({"source_rows", *op.source_rows}, slots, y));
  if (op.destination_rows) {
    NYBBLE_RETURN_IF_ERROR(CheckIds({"destination_rows", *op.destination_rows}, slots, y));
  } else if (op.y.rows < slots) {
    return InvalidArgument("y has %d rows for %d slots", op.y.rows, slots);
  }
  return slots != 0 && !op.y.empty();
}

absl::StatusOr<bool> Check(const MultiLinear& op) {
  NYBBLE_RETURN_IF_ERROR(CheckView({"x", op.x}));
  for (std::size_t i = 0; i < op.projections.size(); ++i) {
    const absl::Status status = CheckProjection(op, op.projections[i]);
    if (!status.ok()) return WithContext(absl::StrFormat("projection %d", i), status);
  }
  return op.x.rows != 0 && !op.projections.empty();
}

absl::StatusOr<bool> Check(const Route& op) {
  const Operand logits = {"logits", op.logits};
  const Operand weights = {"weights", op.weights};
  const TensorView chosen = op.experts.value_or(TensorView{});
  const Operand experts = {"experts", chosen};
  const std::int64_t tokens = op.logits.rows;
  NYBBLE_RETURN_IF_ERROR(CheckFloats(logits, tokens, op.logits.columns));
  if (op.top < 1 || op.top > op.logits.columns) {
    return InvalidArgument("cannot choose %d of %d experts", op.top, op.logits.columns);
  }
  NYBBLE_RETURN_IF_ERROR(CheckTyped(weights, DType::kF32, tokens, op.top));
  NYBBLE_RETURN_IF_ERROR(CheckWritable(weights));
  NYBBLE_RETURN_IF_ERROR(CheckApart(logits, weights));
  if (op.experts) {
    NYBBLE_RETURN_IF_ERROR(CheckTyped(experts, DType::kI32, tokens, op.top));
    NYBBLE_RETURN_IF_ERROR(CheckWritable(experts));
    NYBBLE_RETURN_IF_ERROR(CheckApart(logits, experts));
    NYBBLE_RETURN_IF_ERROR(CheckApart(weights, experts));
  }
  NYBBLE_RETURN_IF_ERROR(
      CheckSlotLists(op, op.logits.columns, tokens * op.top, std::array{logits, weights, experts}));
  return tokens != 0;
}

absl::StatusOr<bool> Check(const SortByExpert& op) {
  const Operand experts = {"experts", op.experts};
  NYBBLE_RETURN_IF_ERROR(CheckTyped(experts, DType::kI32, op.experts.rows, op.experts.columns));
  NYBBLE_RETURN_IF_ERROR(CheckView({"offsets", op.offsets}));
  NYBBLE_RETURN_IF_ERROR(CheckSlotLists(op, op.offsets.columns - 1,
                                        op.experts.rows * op.experts.columns, {&experts, 1}));
  return !op.experts.empty();
}

absl::StatusOr<bool> Check(const Combine& op) {
  const Operand y = {"y", op.y};
  const std::int64_t top = op.weights.columns;
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(y, op.y.rows, op.y.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"weights", op.weights}, op.y.rows, top, y));
  if (top == 0) return InvalidArgument("weights has no columns");
  NYBBLE_RETURN_IF_ERROR(CheckFloatInput({"x", op.x}, op.y.rows * top, op.y.columns, y));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const RmsNorm& op) {
  const Operand x = {"x", op.x};
  const Operand weight = {"weight", op.weight};
  const Operand y = {"y", op.y};
  NYBBLE_RETURN_IF_ERROR(CheckView(x));
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(y, op.x.rows, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckElementwiseInput(x, y));
  NYBBLE_RETURN_IF_ERROR(CheckFloatInput(weight, 1, op.x.columns, y));
  NYBBLE_RETURN_IF_ERROR(CheckEpsilon(op.epsilon));
  if (op.residual) {
    const Operand residual = {"residual", *op.residual};
    NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(residual, op.x.rows, op.x.columns));
    for (const Operand& other : {x, weight, y}) NYBBLE_RETURN_IF_ERROR(CheckApart(other, residual));
  }
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const GatedActivation& op) {
  const Operand y = {"y", op.y};
  NYBBLE_RETURN_IF_ERROR(CheckView({"gate", op.gate}));
  if (!op.up && op.gate.columns % 2 != 0) {
    return InvalidArgument("gate's %d columns cannot be halved", op.gate.columns);
  }
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(y, op.gate.rows, op.gate.columns / (op.up ? 1 : 2)));
  NYBBLE_RETURN_IF_ERROR(CheckActivation(op.activation));
  // An empty view may have no address to find its second half by.
  if (op.y.empty() && !op.up) return false;
  NYBBLE_RETURN_IF_ERROR(CheckElementwiseInput({"gate", op.gate_values()}, y));
  NYBBLE_RETURN_IF_ERROR(CheckElementwiseInput({"up", op.up_values()}, y));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Add& op) {
  const Operand b = {"b", op.b};
  const Operand y = {"y", op.y};
  NYBBLE_RETURN_IF_ERROR(CheckView({"a", op.a}));
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(y, op.a.rows, op.a.columns));
  NYBBLE_RETURN_IF_ERROR(CheckElementwiseInput({"a", op.a}, y));
  const bool repeats = op.b.rows == 1 && op.y.rows != 1;
  NYBBLE_RETURN_IF_ERROR(repeats ? CheckFloatInput(b, 1, op.y.columns, y)
                                 : CheckElementwiseInput(b, y));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Gemm& op) {
  const Operand c = {"c", op.c};
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"a", op.a}, op.a.rows, op.a.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"b", op.b}, op.a.columns, op.b.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloatOutput(c, op.a.rows, op.b.columns));
  NYBBLE_RETURN_IF_ERROR(CheckApart({"a", op.a}, c));
  NYBBLE_RETURN_IF_ERROR(CheckApart({"b", op.b}, c));
  return !op.c.empty();
}

absl::StatusOr<bool> Check(const Dequantize& op) {
  const WeightsInfo& info = op.weights.info();
  const Operand y = {"y", op.y};
  NYBBLE_RETURN_IF_ERROR(
      CheckFloatOutput(y, op.rows ? op.rows->columns : info.rows(), info.inputs));
  if (op.rows) NYBBLE_RETURN_IF_ERROR(CheckIds({"rows", *op.rows}, op.y.rows, y));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Copy& op) {
  const Operand to = {"to", op.to};
  NYBBLE_RETURN_IF_ERROR(CheckView({"from", op.from}));
  NYBBLE_RETURN_IF_ERROR(CheckShape(to, op.from.rows, op.from.columns));
  if (op.from.dtype != op.to.dtype && !(IsFloat(op.from.dtype) && IsFloat(op.to.dtype))) {
    return InvalidArgument("%s cannot be converted to %s", DTypeName(op.from.dtype),
                           DTypeName(op.to.dtype));
  }
  NYBBLE_RETURN_IF_ERROR(CheckWritable(to));
  if (op.from == op.to) return false;
  NYBBLE_RETURN_IF_ERROR(CheckApart({"from", op.from}, to));
  return !op.to.empty();
}

absl::StatusOr<bool> Check(const Fill& op) {
  NYBBLE_RETURN_IF_ERROR(CheckView({"to", op.to}));
  NYBBLE_RETURN_IF_ERROR(CheckWritable({"to", op.to}));
  if (!IsFloat(op.to.dtype)) {
    const bool is_byte = op.to.dtype == DType::kU8;
    const bool fits =
        op.value >= (is_byte ? 0 : -kMaxId - 1) && op.value <= (is_byte ? 255 : kMaxId);
    if (!fits || op.value != std::trunc(op.value)) {
      return InvalidArgument("%s cannot hold %g", DTypeName(op.to.dtype), op.value);
    }
  }
  return !op.to.empty();
}

absl::StatusOr<bool> CheckTransfer(const void* from, const void* to, std::size_t bytes) {
  if (bytes != 0 && (from == nullptr || to == nullptr)) {
    return InvalidArgument("%d bytes cannot go from %p to %p", bytes, from, to);
  }
  return bytes != 0;
}

absl::StatusOr<bool> Check(const Upload& op) {
  return CheckTransfer(op.from.data(), op.to, op.from.size());
}

absl::StatusOr<bool> Check(const Download& op) {
  return CheckTransfer(op.from, op.to.data(), op.to.size());
}

absl::StatusOr<bool> Check(const HostFunction& op) {
  if (!op.function) return InvalidArgument("the function is empty");
  for (const TensorView& view : op.views) NYBBLE_RETURN_IF_ERROR(CheckView({"a view", view}));
  return true;
}

absl::Status CheckFields(const DeviceDescription& device, FieldSet used) {
  for (const auto& [field, name] : kFieldNames) {
    if (used.Contains(field) && !device.fields.Contains(field)) {
      return Unimplemented("the %s backend does not support %s", device.backend, name);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Admission> AdmitUnnamed(const Device& device, const Operation& operation) {
  const auto check = [&](const auto& op) -> absl::StatusOr<bool> {
    if constexpr (requires { op.gating; }) {
      if (op.gating == Gating::kMatrix && op.gate.empty()) {
        return InvalidArgument("gating is Gating::kMatrix, but the gate is an empty handle");
      }
    }
    absl::Status status;
    ForEachWeights(
        op, [&](const Weights& weights) { status.Update(ValidateOwnWeights(device, weights)); });
    NYBBLE_RETURN_IF_ERROR(status);
    return Check(op);
  };
  NYBBLE_ASSIGN_OR_RETURN(const bool has_work, Visit(operation, check));
  NYBBLE_RETURN_IF_ERROR(CheckFields(device.Describe(), operation.fields()));
  if (!has_work) return Admission{};
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t scratch_bytes, device.Plan(operation));
  return Admission{.has_work = true, .scratch_bytes = scratch_bytes};
}

}  // namespace

absl::StatusOr<Admission> Admit(const Device& device, const Operation& operation) {
  absl::StatusOr<Admission> admission = AdmitUnnamed(device, operation);
  if (admission.ok()) return admission;
  return WithContext(OperationName(operation.kind()), admission.status());
}

absl::Status ValidateOwnWeights(const Device& device, const Weights& weights) {
  if (weights.empty()) return InvalidArgument("the weights are an empty handle");
  if (weights.storage().device.get() == &device) return absl::OkStatus();
  return InvalidArgument("the weights \"%s\" were packed by another backend than this %s",
                         weights.name(), device.Describe().name);
}

absl::Status ValidateLentMemory(std::string_view role, std::span<const std::byte> memory,
                                std::int64_t needed_bytes) {
  if (std::ssize(memory) < needed_bytes) {
    return InvalidArgument("%s has %d bytes, but needs %d", role, memory.size(), needed_bytes);
  }
  if (needed_bytes == 0) return absl::OkStatus();
  if (memory.data() == nullptr ||
      reinterpret_cast<std::uintptr_t>(memory.data()) % Buffer::kAlignment != 0) {
    return InvalidArgument("%s is at %p, but must be at a multiple of %d", role, memory.data(),
                           Buffer::kAlignment);
  }
  return absl::OkStatus();
}

}  // namespace nybble
