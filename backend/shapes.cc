// The rule of each operation's shapes, types and settings: what its table cannot say.

#include <bit>
#include <cmath>
#include <cstdint>

#include "backend/validate.h"
#include "backend/view_checks.h"
#include "backend/visit.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble {
namespace {

template <typename Enum>
absl::Status CheckEnum(Enum value, Enum last, std::string_view what) {
  if (value <= last) return absl::OkStatus();
  return InvalidArgument("%d is not %s", static_cast<int>(value), what);
}

absl::Status CheckNorm(std::string_view weight_name, const std::optional<Normalization>& norm,
                       std::int64_t size) {
  if (!norm) return absl::OkStatus();
  NYBBLE_RETURN_IF_ERROR(CheckFloats({weight_name, norm->weight}, 1, size));
  return CheckEpsilon(norm->epsilon);
}

absl::Status CheckOneMatrix(const Weights& weights) {
  if (weights.info().experts == 1) return absl::OkStatus();
  return InvalidArgument("the weights are a stack of %d experts: take one with Weights::Expert",
                         weights.info().experts);
}

// What every product does to x.
template <typename Product>
absl::Status CheckPrologue(const Product& op, std::int64_t inputs) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"x", op.x}, op.x.rows, inputs));
  NYBBLE_RETURN_IF_ERROR(CheckNorm("norm.weight", op.norm, inputs));
  if (op.input_scale) {
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"input_scale", *op.input_scale}, 1, inputs));
  }
  return CheckEnum(op.precision, Precision::kHigh, "a precision");
}

// Returns the columns of y.
template <typename Product>
absl::StatusOr<std::int64_t> CheckGating(const Product& op) {
  const WeightsInfo& up = op.weights.info();
  NYBBLE_RETURN_IF_ERROR(CheckEnum(op.gating, Gating::kHalves, "a kind of gating"));
  if (op.gating != Gating::kMatrix && !op.gate.empty()) {
    return InvalidArgument("there is a gate, but gating is not Gating::kMatrix");
  }
  if (op.gating == Gating::kMatrix && op.gate.empty()) {
    return InvalidArgument("gating is Gating::kMatrix, but the gate is an empty handle");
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
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t outputs, CheckGating(op));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, y_rows, outputs));
  NYBBLE_RETURN_IF_ERROR(CheckPrologue(op, op.weights.info().inputs));
  if (op.bias) NYBBLE_RETURN_IF_ERROR(CheckFloats({"bias", *op.bias}, experts, outputs));
  return CheckEnum(op.activation, Activation::kGeluTanh, "an activation");
}

absl::Status CheckProjection(const MultiLinear& op, const Projection& projection) {
  const WeightsInfo& info = projection.weights.info();
  NYBBLE_RETURN_IF_ERROR(CheckOneMatrix(projection.weights));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", projection.y}, op.x.rows, info.outputs));
  NYBBLE_RETURN_IF_ERROR(CheckPrologue(op, info.inputs));
  if (!projection.bias) return absl::OkStatus();
  return CheckFloats({"bias", *projection.bias}, 1, info.outputs);
}

absl::Status CheckCounts(std::int64_t experts, std::int64_t slots) {
  if (slots > kMaxId) return InvalidArgument("%d slots are more than i32 can number", slots);
  if (experts >= 1 && experts <= kMaxId) return absl::OkStatus();
  return InvalidArgument("there cannot be %d experts", experts);
}

// The outputs that Route and SortByExpert share.
template <typename Sort>
absl::Status CheckSlotLists(const Sort& op, std::int64_t experts, std::int64_t slots) {
  NYBBLE_RETURN_IF_ERROR(CheckCounts(experts, slots));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"offsets", op.offsets}, experts + 1));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"source_rows", op.source_rows}, slots));
  return CheckIds({"destination_rows", op.destination_rows}, slots);
}

absl::StatusOr<bool> Check(const Linear& op) {
  NYBBLE_RETURN_IF_ERROR(CheckOneMatrix(op.weights));
  NYBBLE_RETURN_IF_ERROR(CheckProduct(op, 1, op.x.rows));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const GroupedLinear& op) {
  const std::int64_t experts =
      op.expert_places ? op.expert_places->columns : op.weights.info().experts;
  const std::int64_t slots = op.slots();
  NYBBLE_RETURN_IF_ERROR(CheckCounts(experts, slots));
  NYBBLE_RETURN_IF_ERROR(CheckProduct(op, experts, op.y.rows));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"offsets", op.offsets}, experts + 1));
  if (op.expert_places) {
    NYBBLE_RETURN_IF_ERROR(CheckIds({"expert_places", *op.expert_places}, experts));
  }
  if (op.source_rows) NYBBLE_RETURN_IF_ERROR(CheckIds({"source_rows", *op.source_rows}, slots));
  if (op.destination_rows) {
    NYBBLE_RETURN_IF_ERROR(CheckIds({"destination_rows", *op.destination_rows}, slots));
  } else if (op.y.rows < slots) {
    return InvalidArgument("y has %d rows for %d slots", op.y.rows, slots);
  }
  return slots != 0 && !op.y.empty();
}

absl::StatusOr<bool> Check(const MultiLinear& op) {
  for (std::size_t i = 0; i < op.projections.size(); ++i) {
    const absl::Status status = CheckProjection(op, op.projections[i]);
    if (!status.ok()) return WithContext(absl::StrFormat("projection %d", i), status);
  }
  return op.x.rows != 0 && !op.projections.empty();
}

absl::StatusOr<bool> Check(const Route& op) {
  const std::int64_t tokens = op.logits.rows;
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"logits", op.logits}));
  if (op.top < 1 || op.top > op.logits.columns) {
    return InvalidArgument("cannot choose %d of %d experts", op.top, op.logits.columns);
  }
  NYBBLE_RETURN_IF_ERROR(CheckTyped({"weights", op.weights}, DType::kF32, tokens, op.top));
  if (op.experts) {
    NYBBLE_RETURN_IF_ERROR(CheckTyped({"experts", *op.experts}, DType::kI32, tokens, op.top));
  }
  NYBBLE_RETURN_IF_ERROR(CheckSlotLists(op, op.logits.columns, tokens * op.top));
  return tokens != 0;
}

absl::StatusOr<bool> Check(const SortByExpert& op) {
  const TensorView& experts = op.experts;
  NYBBLE_RETURN_IF_ERROR(
      CheckTyped({"experts", experts}, DType::kI32, experts.rows, experts.columns));
  NYBBLE_RETURN_IF_ERROR(
      CheckSlotLists(op, op.offsets.columns - 1, experts.rows * experts.columns));
  return !experts.empty();
}

absl::StatusOr<bool> Check(const Combine& op) {
  const std::int64_t top = op.weights.columns;
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"weights", op.weights}, op.y.rows, top));
  if (top == 0) return InvalidArgument("weights has no columns");
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"x", op.x}, op.y.rows * top, op.y.columns));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const RmsNorm& op) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.x.rows, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"x", op.x}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"weight", op.weight}, 1, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckEpsilon(op.epsilon));
  if (op.residual) {
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"residual", *op.residual}, op.x.rows, op.x.columns));
  }
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const GatedActivation& op) {
  if (!op.up && op.gate.columns % 2 != 0) {
    return InvalidArgument("gate's %d columns cannot be halved", op.gate.columns);
  }
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.gate.rows, op.gate.columns / (op.up ? 1 : 2)));
  NYBBLE_RETURN_IF_ERROR(CheckEnum(op.activation, Activation::kGeluTanh, "an activation"));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"gate", op.gate}));
  if (op.up) NYBBLE_RETURN_IF_ERROR(CheckFloats({"up", *op.up}, op.y.rows, op.y.columns));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const ClampedGate& op) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.gate.rows, op.gate.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"gate", op.gate}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"up", op.up}, op.y.rows, op.y.columns));
  for (const auto& [name, value] : {std::pair("limit", op.limit), {"slope", op.slope}}) {
    if (value > 0 && std::isnormal(value)) continue;
    return InvalidArgument("%s is %g, and must be positive and finite", name, value);
  }
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const SigmoidGate& op) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.x.rows, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"x", op.x}));
  NYBBLE_RETURN_IF_ERROR(
      CheckFloats({"gate", op.gate}, op.y.rows, op.gate.columns == 1 ? 1 : op.y.columns));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Add& op) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.a.rows, op.a.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"a", op.a}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"b", op.b}, op.b.rows == 1 ? 1 : op.y.rows, op.y.columns));
  return !op.y.empty();
}

absl::Status CheckWholeHeads(Operand operand, int head_size) {
  if (head_size > 0 && operand.view.columns > 0 && operand.view.columns % head_size == 0) {
    return absl::OkStatus();
  }
  return InvalidArgument("the %d columns of %s are not whole heads of %d", operand.view.columns,
                         operand.name, head_size);
}

absl::Status CheckSharing(std::int64_t heads, std::int64_t kv_heads, std::optional<float> scale) {
  if (scale && !std::isfinite(*scale)) return InvalidArgument("scale is %g", *scale);
  if (heads % kv_heads == 0) return absl::OkStatus();
  return InvalidArgument("%d query heads cannot share %d key heads evenly", heads, kv_heads);
}

absl::Status CheckCache(Operand cache, DType dtype, std::int64_t capacity, std::int64_t columns) {
  const TensorView& view = cache.view;
  NYBBLE_RETURN_IF_ERROR(CheckTyped(cache, dtype, capacity, columns));
  const int alignment = 8 * SizeOf(dtype);
  const bool rows_are_aligned = reinterpret_cast<std::uintptr_t>(view.data) % alignment == 0 &&
                                (view.rows <= 1 || view.row_stride % 8 == 0);
  if (view.column_stride == 1 && rows_are_aligned) return absl::OkStatus();
  return InvalidArgument(
      "%s is at %p with strides %d and %d, but its rows must be contiguous and start at multiples "
      "of %d bytes",
      cache.name, view.data, view.row_stride, view.column_stride, alignment);
}

absl::StatusOr<bool> Check(const Rope& op) {
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"x", op.x}, op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.x.rows, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"x", op.x}));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"positions", op.positions}, op.x.rows));
  const int rotated = op.rotated_size != 0 ? op.rotated_size : op.head_size;
  if (rotated < 0 || rotated > op.head_size || rotated % 2 != 0) {
    return InvalidArgument("%d of a head's %d values cannot be rotated in pairs", rotated,
                           op.head_size);
  }
  NYBBLE_RETURN_IF_ERROR(CheckEnum(op.pairs, RopePairs::kHalves, "a kind of pairs"));
  if (!std::isnormal(op.base) || op.base < 0 || !std::isfinite(op.magnitude)) {
    return InvalidArgument("base is %g and magnitude %g, but must be positive and finite", op.base,
                           op.magnitude);
  }
  if (op.divisors) {
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"divisors", *op.divisors}, 1, rotated / 2));
  }
  const bool is_for_each_head = op.head_norm && op.head_norm->weight.columns == op.x.columns;
  NYBBLE_RETURN_IF_ERROR(
      CheckNorm("head_norm.weight", op.head_norm, is_for_each_head ? op.x.columns : op.head_size));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Attention& op) {
  if (op.head_size < 8 || op.head_size > Attention::kMaxHeadSize || op.head_size % 8 != 0) {
    return InvalidArgument("head_size is %d, but must be a multiple of 8 from 8 to %d",
                           op.head_size, Attention::kMaxHeadSize);
  }
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"q", op.q}, op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"k", op.k}, op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckSharing(op.heads(), op.kv_heads(), op.scale));

  const std::int64_t tokens = op.q.rows;
  const std::int64_t capacity = op.key_cache.rows;
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, tokens, op.q.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"q", op.q}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"k", op.k}, tokens, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"v", op.v}, tokens, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"start", op.start}, 1));
  for (const Operand cache :
       {Operand{"key_cache", op.key_cache}, {"value_cache", op.value_cache}}) {
    NYBBLE_RETURN_IF_ERROR(CheckCache(cache, DType::kF16, capacity, op.k.columns));
  }
  if (capacity < tokens || capacity > kMaxId) {
    return InvalidArgument("caches of %d rows cannot take %d tokens", capacity, tokens);
  }
  return tokens != 0;
}

absl::Status CheckSettings(const PagedAttention& op) {
  if (op.head_size < 2 || op.head_size > PagedAttention::kMaxHeadSize || op.head_size % 2 != 0) {
    return InvalidArgument("head_size is %d, but must be even and from 2 to %d", op.head_size,
                           PagedAttention::kMaxHeadSize);
  }
  if (op.page_size < PagedAttention::kMinPageSize ||
      !std::has_single_bit(static_cast<unsigned>(op.page_size))) {
    return InvalidArgument("page_size is %d, but must be a power of two from %d", op.page_size,
                           PagedAttention::kMinPageSize);
  }
  if (op.longest < 0) return InvalidArgument("longest is %d", op.longest);
  if (op.window < 0) return InvalidArgument("window is %d", op.window);
  if (op.soft_cap != 0 && !(op.soft_cap >= 0x1p-64F && op.soft_cap <= 0x1p64F)) {
    return InvalidArgument("soft_cap is %g, but must be zero or from 2^-64 to 2^64", op.soft_cap);
  }
  if (op.q.has_value() == op.y.has_value() && op.k.has_value() == op.v.has_value() &&
      (op.q || op.k)) {
    return absl::OkStatus();
  }
  return InvalidArgument("it takes q and y, or k and v, or all four");
}

// Returns the number of their heads.
absl::StatusOr<std::int64_t> CheckCaches(const PagedAttention& op) {
  const TensorView& keys = op.key_cache;
  const bool has_bytes = keys.dtype == DType::kU8;
  if (!has_bytes && keys.dtype != DType::kF16 && keys.dtype != DType::kBF16) {
    return InvalidArgument("key_cache is %s, but must be f16, bf16 or u8", DTypeName(keys.dtype));
  }
  if (keys.rows < op.page_size || keys.rows > kMaxId || keys.rows % op.page_size != 0) {
    return InvalidArgument("the %d rows of key_cache are not whole pages of %d, below 2^31",
                           keys.rows, op.page_size);
  }
  const int stored_size = PagedAttention::StoredSize(op.head_size);
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"key_cache", keys}, stored_size));
  for (const Operand cache : {Operand{"key_cache", keys}, {"value_cache", op.value_cache}}) {
    NYBBLE_RETURN_IF_ERROR(CheckCache(cache, keys.dtype, keys.rows, keys.columns));
  }
  const std::int64_t kv_heads = keys.columns / stored_size;
  if (op.key_scales.has_value() != has_bytes || op.value_scales.has_value() != has_bytes) {
    return InvalidArgument("caches of u8 need key_scales and value_scales, and others take none");
  }
  if (!has_bytes) return kv_heads;
  for (const Operand scales :
       {Operand{"key_scales", *op.key_scales}, {"value_scales", *op.value_scales}}) {
    NYBBLE_RETURN_IF_ERROR(CheckTyped(scales, DType::kF32, keys.rows, kv_heads));
  }
  return kv_heads;
}

absl::StatusOr<bool> Check(const PagedAttention& op) {
  NYBBLE_RETURN_IF_ERROR(CheckSettings(op));
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t kv_heads, CheckCaches(op));
  const std::int64_t tokens = op.q ? op.q->rows : op.k->rows;
  const std::int64_t sequences = op.lengths.columns;
  if (tokens > kMaxId || sequences >= kMaxId) {
    return InvalidArgument("%d tokens of %d sequences are more than i32 can number", tokens,
                           sequences);
  }
  NYBBLE_RETURN_IF_ERROR(CheckIds({"lengths", op.lengths}, sequences));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"offsets", op.offsets}, sequences + 1));
  NYBBLE_RETURN_IF_ERROR(CheckTyped({"pages", op.pages}, DType::kI32, sequences, op.pages.columns));
  if (op.k) {
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"k", *op.k}, tokens, kv_heads * op.head_size));
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"v", *op.v}, tokens, op.k->columns));
  }
  if (op.q) {
    NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"q", *op.q}, op.head_size));
    const std::int64_t heads = op.q->columns / op.head_size;
    NYBBLE_RETURN_IF_ERROR(CheckSharing(heads, kv_heads, op.scale));
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"q", *op.q}));
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", *op.y}, tokens, op.q->columns));
    if (op.sinks) NYBBLE_RETURN_IF_ERROR(CheckFloats({"sinks", *op.sinks}, 1, heads));
  }
  return tokens != 0 && sequences != 0;
}

// What CausalConvolution and GatedDeltaRule have in common. Returns whether there is work.
template <typename Recurrence>
absl::StatusOr<bool> CheckSequences(const Recurrence& op) {
  const std::int64_t sequences = op.sources.columns;
  if (op.y.rows > kMaxId || sequences >= kMaxId || op.states.rows > kMaxId) {
    return InvalidArgument("%d tokens, %d sequences and %d states are more than i32 can number",
                           op.y.rows, sequences, op.states.rows);
  }
  NYBBLE_RETURN_IF_ERROR(CheckIds({"sources", op.sources}, sequences));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"destinations", op.destinations}, sequences));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"offsets", op.offsets}, sequences + 1));
  return !op.y.empty() && sequences != 0;
}

absl::StatusOr<bool> Check(const CausalConvolution& op) {
  const std::int64_t taps = op.weights.rows;
  if (taps < 2 || taps > CausalConvolution::kMostTaps || op.x.columns > kMaxId) {
    return InvalidArgument(
        "weights is %d x %d, but must have from 2 to %d rows, and under 2^31 columns", taps,
        op.weights.columns, CausalConvolution::kMostTaps);
  }
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.x.rows, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"x", op.x}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"weights", op.weights}, taps, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(
      CheckTyped({"states", op.states}, DType::kF32, op.states.rows, (taps - 1) * op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckEnum(op.activation, Activation::kGeluTanh, "an activation"));
  return CheckSequences(op);
}

absl::StatusOr<bool> Check(const GatedDeltaRule& op) {
  if (op.head_size < 8 || op.head_size > GatedDeltaRule::kMaxHeadSize || op.head_size % 8 != 0) {
    return InvalidArgument("head_size is %d, but must be a multiple of 8 from 8 to %d",
                           op.head_size, GatedDeltaRule::kMaxHeadSize);
  }
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"k", op.k}, op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads({"v", op.v}, op.head_size));
  const std::int64_t tokens = op.v.rows;
  const std::int64_t heads = op.v.columns / op.head_size;
  if (heads % op.key_heads() != 0 || op.v.columns > kMaxId) {
    return InvalidArgument("%d value heads cannot share %d key heads", heads, op.key_heads());
  }
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, tokens, op.v.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"v", op.v}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"q", op.q}, tokens, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"k", op.k}, tokens, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"a", op.a}, tokens, heads));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"b", op.b}, tokens, heads));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"rates", op.rates}, 1, heads));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"a_bias", op.a_bias}, 1, heads));
  NYBBLE_RETURN_IF_ERROR(
      CheckCache({"states", op.states}, DType::kF32, op.states.rows, op.v.columns * op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckEpsilon(op.epsilon));
  return CheckSequences(op);
}

absl::Status CheckChoices(Operand x, const TensorView& ids) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats(x));
  if (x.view.columns < 1 || x.view.columns > kMaxId) {
    return InvalidArgument("cannot choose one of %d columns", x.view.columns);
  }
  return CheckIds({"ids", ids}, x.view.rows);
}

absl::StatusOr<bool> Check(const ArgMax& op) {
  NYBBLE_RETURN_IF_ERROR(CheckChoices({"x", op.x}, op.ids));
  return op.x.rows != 0;
}

// Rows that each hold a struct, or bits.
absl::Status CheckRecords(Operand records, std::int64_t rows, std::int64_t words) {
  NYBBLE_RETURN_IF_ERROR(CheckTyped(records, DType::kI32, rows, words));
  if (words == 1 || records.view.column_stride == 1) return absl::OkStatus();
  return InvalidArgument("the rows of %s must be contiguous", records.name);
}

absl::StatusOr<bool> Check(const Sample& op) {
  const std::int64_t rows = op.logits.rows;
  NYBBLE_RETURN_IF_ERROR(CheckChoices({"logits", op.logits}, op.ids));
  NYBBLE_RETURN_IF_ERROR(CheckRecords({"settings", op.settings}, rows, SampleSettings::kWords));
  if (op.edits) {
    NYBBLE_RETURN_IF_ERROR(CheckRecords({"edits", *op.edits}, op.edits->rows, LogitEdit::kWords));
  }
  if (op.masks) {
    NYBBLE_RETURN_IF_ERROR(
        CheckRecords({"masks", *op.masks}, op.masks->rows, CeilDiv(op.logits.columns, 32)));
  }
  const std::int64_t listed = op.likeliest ? op.likeliest->columns : 0;
  if (op.likeliest) {
    if (!op.scores || listed > Sample::kMostLikeliest) {
      return InvalidArgument("likeliest needs scores, and has at most %d columns",
                             Sample::kMostLikeliest);
    }
    NYBBLE_RETURN_IF_ERROR(CheckTyped({"likeliest", *op.likeliest}, DType::kI32, rows, listed));
  }
  if (op.scores) {
    NYBBLE_RETURN_IF_ERROR(CheckTyped({"scores", *op.scores}, DType::kF32, rows, 1 + listed));
  }
  return rows != 0;
}

absl::StatusOr<bool> Check(const Gemm& op) {
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"a", op.a}));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"b", op.b}, op.a.columns, op.b.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"c", op.c}, op.a.rows, op.b.columns));
  return !op.c.empty();
}

absl::StatusOr<bool> Check(const Dequantize& op) {
  const WeightsInfo& info = op.weights.info();
  NYBBLE_RETURN_IF_ERROR(
      CheckFloats({"y", op.y}, op.rows ? op.rows->columns : info.rows(), info.inputs));
  if (op.rows) NYBBLE_RETURN_IF_ERROR(CheckIds({"rows", *op.rows}, op.y.rows));
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Copy& op) {
  NYBBLE_RETURN_IF_ERROR(CheckShape({"to", op.to}, op.from.rows, op.from.columns));
  if (op.from.dtype != op.to.dtype && !(IsFloat(op.from.dtype) && IsFloat(op.to.dtype))) {
    return InvalidArgument("%s cannot be converted to %s", DTypeName(op.from.dtype),
                           DTypeName(op.to.dtype));
  }
  return op.from != op.to && !op.to.empty();
}

absl::StatusOr<bool> Check(const Fill& op) {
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
  return true;
}

}  // namespace

absl::StatusOr<bool> CheckShapes(const Operation& operation) {
  return Visit(operation, [](const auto& op) { return Check(op); });
}

}  // namespace nybble
