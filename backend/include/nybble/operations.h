// The operations that a `Stream` runs. Unless one says otherwise, its views are f32, f16 or bf16 in
// any mixture and with any strides, and its output must not overlap its inputs. An output with no
// rows makes it a no-op. The table after each struct is for generic code: see <nybble/table.h>.

#ifndef NYBBLE_OPERATIONS_H_
#define NYBBLE_OPERATIONS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "nybble/activation.h"
#include "nybble/table.h"
#include "nybble/tensor_view.h"
#include "nybble/weights.h"

namespace nybble {

// Later releases add kinds, so a switch over these needs a default.
enum class OperationKind : std::uint8_t {
  kLinear,
  kGroupedLinear,
  kGemm,
  kDequantize,
  kCopy,
  kFill,
  kUpload,
  kDownload,
  kHostFunction,
  kMultiLinear,
  kRoute,
  kSortByExpert,
  kCombine,
  kRmsNorm,
  kGatedActivation,
  kAdd,
  kRope,
  kAttention,
  kArgMax,
  kPagedAttention,
  kSample,
  kCausalConvolution,
  kGatedDeltaRule,
  kSigmoidGate,
  kClampedGate,
};

enum class Precision : std::uint8_t {
  kDefault,  // The backend's fastest, within its documented bound.
  kHigh,     // Decodes and multiplies in f32.
};

// Replaces each row of x by x / sqrt(mean(x^2) + epsilon) * weight. If the squares pass f32's
// range, the result is still right or the next wait reports it as InvalidArgument.
struct Normalization {
  TensorView weight = {};  // [1, K]
  float epsilon = 1e-5F;   // Positive.
};
template <>
inline constexpr auto kTable<Normalization> = Table{
    "Normalization",
    Member("weight", &Normalization::weight, Role::kRead),
    Member("epsilon", &Normalization::epsilon),
};

// Makes a product y = activation(x G^T) * (x U^T), element by element. It excludes a bias.
enum class Gating : std::uint8_t {
  kNone,
  kMatrix,  // G is `gate` and U is `weights`. Their shapes are equal; their formats need not be.
  kHalves,  // `weights` has 2N outputs: the first N are G, and the last N are U.
};

// y = activation((norm(x) * input_scale) W^T + bias), for W of N outputs and K inputs.
struct Linear {
  static constexpr OperationKind kKind = OperationKind::kLinear;

  Weights weights = {};
  TensorView x = {};  // [M, K]
  TensorView y = {};  // [M, N]
  std::optional<Normalization> norm = {};
  std::optional<TensorView> input_scale = {};  // [1, K]
  std::optional<TensorView> bias = {};         // [1, N]
  Gating gating = Gating::kNone;
  Weights gate = {};  // For `Gating::kMatrix` only.
  Activation activation = Activation::kNone;
  bool accumulate = false;  // Adds the result to y.
  Precision precision = Precision::kDefault;
  bool batch_invariant = false;  // A row's bits do not depend on the other rows or their number.
};
template <>
inline constexpr auto kTable<Linear> = Table{
    "Linear",
    Member("weights", &Linear::weights),
    Member("x", &Linear::x, Role::kRead),
    Member("y", &Linear::y, Role::kWritten),
    Member("norm", &Linear::norm, Field::kNorm),
    Member("input_scale", &Linear::input_scale, Role::kRead, Field::kInputScale),
    Member("bias", &Linear::bias, Role::kRead, Field::kBias),
    Member("gating", &Linear::gating, Field::kGating),
    Member("gate", &Linear::gate, Field::kGating),
    Member("activation", &Linear::activation, Field::kActivation),
    Member("accumulate", &Linear::accumulate, Field::kAccumulate),
    Member("precision", &Linear::precision, Field::kPrecision),
    Member("batch_invariant", &Linear::batch_invariant, Field::kBatchInvariant),
};

// `Linear` over E experts. Expert e serves slots `offsets[e]` to `offsets[e + 1] - 1`, and slot s
// reads row `source_rows[s]` of x and writes row `destination_rows[s]` of y. Other rows of y are
// left alone.
//
// Offsets, ids and places are read on the device. Offsets are clamped to the slots there are, a
// slot with an id or a place out of range is skipped, and the next wait reports either as
// InvalidArgument.
struct GroupedLinear {
  static constexpr OperationKind kKind = OperationKind::kGroupedLinear;
  // The place of an expert that is not in the stack. Its slots are skipped, and that is no error.
  static constexpr std::int32_t kAbsent = -1;

  Weights weights = {};
  TensorView x = {};                                // [any, K]
  TensorView y = {};                                // [any, N]
  TensorView offsets = {};                          // [1, E + 1], contiguous i32, ascending
  std::optional<TensorView> source_rows = {};       // [1, slots], contiguous i32; else s itself
  std::optional<TensorView> destination_rows = {};  // The same, and no id appears twice.
  // [1, E], contiguous i32: which matrix of `weights` and of `gate` each expert is. With it the
  // stack may have any size; without it the stack is the E experts in order.
  std::optional<TensorView> expert_places = {};
  std::optional<Normalization> norm = {};
  std::optional<TensorView> input_scale = {};  // [1, K]
  std::optional<TensorView> bias = {};         // [E, N], by expert and not by place
  Gating gating = Gating::kNone;
  Weights gate = {};
  Activation activation = Activation::kNone;
  bool accumulate = false;
  Precision precision = Precision::kDefault;
  bool batch_invariant = false;

  std::int64_t experts() const { return offsets.columns - 1; }
  std::int64_t slots() const { return source_rows ? source_rows->columns : x.rows; }
};
template <>
inline constexpr auto kTable<GroupedLinear> = Table{
    "GroupedLinear",
    Member("weights", &GroupedLinear::weights),
    Member("x", &GroupedLinear::x, Role::kRead),
    Member("y", &GroupedLinear::y, Role::kWritten),
    Member("offsets", &GroupedLinear::offsets, Role::kRead),
    Member("source_rows", &GroupedLinear::source_rows, Role::kRead, Field::kRowIds),
    Member("destination_rows", &GroupedLinear::destination_rows, Role::kRead, Field::kRowIds),
    Member("expert_places", &GroupedLinear::expert_places, Role::kRead, Field::kExpertPlaces),
    Member("norm", &GroupedLinear::norm, Field::kNorm),
    Member("input_scale", &GroupedLinear::input_scale, Role::kRead, Field::kInputScale),
    Member("bias", &GroupedLinear::bias, Role::kRead, Field::kBias),
    Member("gating", &GroupedLinear::gating, Field::kGating),
    Member("gate", &GroupedLinear::gate, Field::kGating),
    Member("activation", &GroupedLinear::activation, Field::kActivation),
    Member("accumulate", &GroupedLinear::accumulate, Field::kAccumulate),
    Member("precision", &GroupedLinear::precision, Field::kPrecision),
    Member("batch_invariant", &GroupedLinear::batch_invariant, Field::kBatchInvariant),
};

// One matrix of a `MultiLinear`.
struct Projection {
  Weights weights = {};                 // N outputs and K inputs, in any format
  TensorView y = {};                    // [M, N], apart from every other projection's
  std::optional<TensorView> bias = {};  // [1, N]
};
template <>
inline constexpr auto kTable<Projection> = Table{
    "Projection",
    Member("weights", &Projection::weights),
    Member("y", &Projection::y, Role::kWritten),
    Member("bias", &Projection::bias, Role::kRead, Field::kBias),
};

// A `Linear` for each projection, such as q, k and v, with the input prepared once for them all.
struct MultiLinear {
  static constexpr OperationKind kKind = OperationKind::kMultiLinear;

  TensorView x = {};  // [M, K]
  std::optional<Normalization> norm = {};
  std::optional<TensorView> input_scale = {};  // [1, K]
  std::vector<Projection> projections = {};
  Precision precision = Precision::kDefault;
  bool batch_invariant = false;
};
template <>
inline constexpr auto kTable<MultiLinear> = Table{
    "MultiLinear",
    Member("x", &MultiLinear::x, Role::kRead),
    Member("norm", &MultiLinear::norm, Field::kNorm),
    Member("input_scale", &MultiLinear::input_scale, Role::kRead, Field::kInputScale),
    Member("projections", &MultiLinear::projections),
    Member("precision", &MultiLinear::precision, Field::kPrecision),
    Member("batch_invariant", &MultiLinear::batch_invariant, Field::kBatchInvariant),
};

// Chooses `top` of E experts for each of T tokens, weighs them by a softmax in f32, and sorts the
// choices as `SortByExpert` does. Rank 0 is the largest logit, and a tie goes to the lower expert.
// A NaN ranks below every number, and counts as minus infinity in the softmax.
struct Route {
  static constexpr OperationKind kKind = OperationKind::kRoute;

  TensorView logits = {};   // [T, E]
  int top = 1;              // From 1 to E.
  bool renormalize = true;  // The softmax is over the chosen experts, and not over all E.

  // The outputs.
  TensorView weights = {};                 // [T, top], f32, by rank
  TensorView offsets = {};                 // [1, E + 1], contiguous i32
  TensorView source_rows = {};             // [1, T * top], contiguous i32
  TensorView destination_rows = {};        // The same.
  std::optional<TensorView> experts = {};  // [T, top], i32, by rank
};
template <>
inline constexpr auto kTable<Route> = Table{
    "Route",
    Member("logits", &Route::logits, Role::kRead),
    Member("top", &Route::top),
    Member("renormalize", &Route::renormalize),
    Member("weights", &Route::weights, Role::kWritten),
    Member("offsets", &Route::offsets, Role::kWritten),
    Member("source_rows", &Route::source_rows, Role::kWritten),
    Member("destination_rows", &Route::destination_rows, Role::kWritten),
    Member("experts", &Route::experts, Role::kWritten),
};

// Gives each choice of an expert a slot of a `GroupedLinear`, in order of expert, then of token,
// then of rank. A slot's source row is its token, and its destination row is token * top + rank.
//
// A choice out of range gets no slot, and the next wait reports it as InvalidArgument. The slots
// left over, from `offsets[E]` on, get rows of -1.
struct SortByExpert {
  static constexpr OperationKind kKind = OperationKind::kSortByExpert;

  TensorView experts = {};  // [T, top], i32. A token may name an expert twice.

  // The outputs.
  TensorView offsets = {};           // [1, E + 1], contiguous i32
  TensorView source_rows = {};       // [1, T * top], contiguous i32
  TensorView destination_rows = {};  // The same.
};
template <>
inline constexpr auto kTable<SortByExpert> = Table{
    "SortByExpert",
    Member("experts", &SortByExpert::experts, Role::kRead),
    Member("offsets", &SortByExpert::offsets, Role::kWritten),
    Member("source_rows", &SortByExpert::source_rows, Role::kWritten),
    Member("destination_rows", &SortByExpert::destination_rows, Role::kWritten),
};

// y[t] = the sum of weights[t, r] * x[t * top + r], in f32 and in order of r.
struct Combine {
  static constexpr OperationKind kKind = OperationKind::kCombine;

  TensorView x = {};        // [T * top, N]
  TensorView weights = {};  // [T, top], with a top of at least 1
  TensorView y = {};        // [T, N]
  bool accumulate = false;  // Adds the sum to y.
};
template <>
inline constexpr auto kTable<Combine> = Table{
    "Combine",
    Member("x", &Combine::x, Role::kRead),
    Member("weights", &Combine::weights, Role::kRead),
    Member("y", &Combine::y, Role::kWritten),
    Member("accumulate", &Combine::accumulate, Field::kAccumulate),
};

// y = x / sqrt(mean(x^2) + epsilon) * weight, row by row and in f32. y may be the identical view
// of x.
struct RmsNorm {
  static constexpr OperationKind kKind = OperationKind::kRmsNorm;

  TensorView x = {};       // [M, K]
  TensorView weight = {};  // [1, K]
  TensorView y = {};       // [M, K]
  float epsilon = 1e-5F;   // Positive.
  // [M, K], apart from x and y. x is first added to it, and y is the norm of what it then holds.
  std::optional<TensorView> residual = {};
};
template <>
inline constexpr auto kTable<RmsNorm> = Table{
    "RmsNorm",
    Member("x", &RmsNorm::x, Role::kElementwise),
    Member("weight", &RmsNorm::weight, Role::kRead),
    Member("y", &RmsNorm::y, Role::kWritten),
    Member("epsilon", &RmsNorm::epsilon),
    Member("residual", &RmsNorm::residual, Role::kUpdated),
};

// y = activation(gate) * up, element by element: SwiGLU, or GeGLU. y may be the identical view of
// either.
struct GatedActivation {
  static constexpr OperationKind kKind = OperationKind::kGatedActivation;

  TensorView gate = {};               // [M, N], or without `up` [M, 2N]: the gate and then up
  std::optional<TensorView> up = {};  // [M, N]
  TensorView y = {};                  // [M, N]
  Activation activation = Activation::kSilu;

  // Each is [M, N], wherever it lies.
  TensorView gate_values() const { return gate.Columns(0, y.columns); }
  TensorView up_values() const { return up ? *up : gate.Columns(y.columns, y.columns); }
};
template <>
inline constexpr auto kTable<GatedActivation> = Table{
    "GatedActivation",
    Member("gate", &GatedActivation::gate, Role::kElementwise),
    Member("up", &GatedActivation::up, Role::kElementwise),
    Member("y", &GatedActivation::y, Role::kWritten),
    Member("activation", &GatedActivation::activation),
};

// gpt-oss's gate, element by element and in f32: y = g * sigmoid(slope * g) * (u + 1), where g is
// the gate, lowered to `limit`, and u is `up`, brought within `limit` of zero. A NaN stays one. y
// may be the identical view of either.
struct ClampedGate {
  static constexpr OperationKind kKind = OperationKind::kClampedGate;

  TensorView gate = {};  // [M, N]
  TensorView up = {};    // [M, N]
  TensorView y = {};     // [M, N]
  // Both are positive and finite.
  float limit = 7;
  float slope = 1.702F;
};
template <>
inline constexpr auto kTable<ClampedGate> = Table{
    "ClampedGate",
    Member("gate", &ClampedGate::gate, Role::kElementwise),
    Member("up", &ClampedGate::up, Role::kElementwise),
    Member("y", &ClampedGate::y, Role::kWritten),
    Member("limit", &ClampedGate::limit),
    Member("slope", &ClampedGate::slope),
};

// y = sigmoid(gate) * x, element by element and in f32. y may be the identical view of either.
struct SigmoidGate {
  static constexpr OperationKind kKind = OperationKind::kSigmoidGate;

  TensorView gate = {};     // [M, N], or [M, 1] to scale whole rows
  TensorView x = {};        // [M, N]
  TensorView y = {};        // [M, N]
  bool accumulate = false;  // Adds the result to y.

  // [M, N], however it was given.
  TensorView gate_values() const {
    return {gate.data, gate.dtype,      y.rows,
            y.columns, gate.row_stride, gate.columns == 1 ? 0 : gate.column_stride};
  }
};
template <>
inline constexpr auto kTable<SigmoidGate> = Table{
    "SigmoidGate",
    Member("gate", &SigmoidGate::gate, Role::kElementwise),
    Member("x", &SigmoidGate::x, Role::kElementwise),
    Member("y", &SigmoidGate::y, Role::kWritten),
    Member("accumulate", &SigmoidGate::accumulate, Field::kAccumulate),
};

// y = a + b, in f32. y may be the identical view of either.
struct Add {
  static constexpr OperationKind kKind = OperationKind::kAdd;

  TensorView a = {};  // [M, N]
  TensorView b = {};  // [M, N], or [1, N] to add to every row
  TensorView y = {};  // [M, N]
};
template <>
inline constexpr auto kTable<Add> = Table{
    "Add",
    Member("a", &Add::a, Role::kElementwise),
    Member("b", &Add::b, Role::kElementwise),
    Member("y", &Add::y, Role::kWritten),
};

// Which two of a head's r rotated values are pair j.
enum class RopePairs : std::uint8_t {
  kInterleaved,  // 2j and 2j + 1, as in GGUF's Llama
  kHalves,       // j and j + r / 2, as in Qwen and in Hugging Face's Llama
};

// Turns pair j of every head by the angle position * base^(-2j / r) / divisors[j], in f32:
// (a, b) becomes magnitude * (a cos - b sin, a sin + b cos). y may be the identical view of x.
struct Rope {
  static constexpr OperationKind kKind = OperationKind::kRope;

  TensorView x = {};          // [T, heads * head_size]
  TensorView y = {};          // The same.
  TensorView positions = {};  // [1, T], contiguous i32, read on the device
  int head_size = 0;
  // r, which is even; zero means `head_size`. The rest of a head is neither turned nor scaled.
  int rotated_size = 0;
  RopePairs pairs = RopePairs::kInterleaved;
  float base = 10000;                       // Positive.
  std::optional<TensorView> divisors = {};  // [1, r / 2]
  float magnitude = 1;
  // Normalises each head by itself first. Its weight is [1, head_size], or a row as wide as x.
  std::optional<Normalization> head_norm = {};
};
template <>
inline constexpr auto kTable<Rope> = Table{
    "Rope",
    Member("x", &Rope::x, Role::kElementwise),
    Member("y", &Rope::y, Role::kWritten),
    Member("positions", &Rope::positions, Role::kRead),
    Member("head_size", &Rope::head_size),
    Member("rotated_size", &Rope::rotated_size),
    Member("pairs", &Rope::pairs),
    Member("base", &Rope::base),
    Member("divisors", &Rope::divisors, Role::kRead),
    Member("magnitude", &Rope::magnitude),
    Member("head_norm", &Rope::head_norm),
};

// Causal attention for T tokens of one sequence, at positions p = start, start + 1 and so on. It
// stores their keys and values in rows p of the caches, and then gives each head of each token
// softmax(scale * q K^T) V over rows 0 to p. Query head h uses cache head h / (heads / kv_heads).
// Rows past the last token's are never read, but an infinity or NaN in v may reach earlier tokens.
//
// `start` is read on the device. If the tokens do not fit in the caches, nothing is written, and
// the next wait reports it as InvalidArgument. It also reports a key or a value that f16 cannot
// hold: one beyond 65504, or so small that its loss shows in y.
struct Attention {
  static constexpr OperationKind kKind = OperationKind::kAttention;
  static constexpr int kMaxHeadSize = 256;

  TensorView q = {};      // [T, heads * head_size]
  TensorView k = {};      // [T, kv_heads * head_size]
  TensorView v = {};      // The same.
  TensorView y = {};      // As q.
  TensorView start = {};  // [1, 1], i32
  // Each is [capacity, kv_heads * head_size], in f16. Its rows are contiguous and start at
  // multiples of 16 bytes.
  TensorView key_cache = {};
  TensorView value_cache = {};
  int head_size = 0;                // A multiple of 8, up to `kMaxHeadSize`.
  std::optional<float> scale = {};  // By default 1 / sqrt(head_size).

  std::int64_t heads() const { return q.columns / head_size; }
  std::int64_t kv_heads() const { return k.columns / head_size; }
};
template <>
inline constexpr auto kTable<Attention> = Table{
    "Attention",
    Member("q", &Attention::q, Role::kRead),
    Member("k", &Attention::k, Role::kRead),
    Member("v", &Attention::v, Role::kRead),
    Member("y", &Attention::y, Role::kWritten),
    Member("start", &Attention::start, Role::kRead),
    Member("key_cache", &Attention::key_cache, Role::kUpdated),
    Member("value_cache", &Attention::value_cache, Role::kUpdated),
    Member("head_size", &Attention::head_size),
    Member("scale", &Attention::scale),
};

// `Attention` for the T tokens of S sequences, on caches that are pools of pages. Sequence s has
// rows `offsets[s]` to `offsets[s + 1] - 1` of q, k, v and y, which are the last of its
// `lengths[s]` tokens. Its position p is row `pages[s, p / page_size] * page_size + p % page_size`
// of the caches. Sequences may share pages, but not the rows that this call stores.
//
// Those three are read on the device. A sequence whose rows or length are out of range is skipped.
// A page out of range is not written, and leaves its sequence's y undefined. The next wait reports
// both as InvalidArgument. Rows of no sequence are left alone, and a page that no token sees is
// never looked up.
struct PagedAttention {
  static constexpr OperationKind kKind = OperationKind::kPagedAttention;
  static constexpr int kMaxHeadSize = 512;
  static constexpr int kMinPageSize = 16;
  // In the caches a head is padded with zeros to this many values.
  static constexpr int StoredSize(int head_size) { return (head_size + 7) / 8 * 8; }

  // Without q and y it only stores. Without k and v it only attends, to what is stored already.
  std::optional<TensorView> q = {};  // [T, heads * head_size]
  std::optional<TensorView> k = {};  // [T, kv_heads * head_size]
  std::optional<TensorView> v = {};  // The same.
  std::optional<TensorView> y = {};  // As q.
  TensorView offsets = {};           // [1, S + 1], contiguous i32, ascending
  TensorView lengths = {};           // [1, S], contiguous i32
  TensorView pages = {};             // [S, any], i32
  // Each is [whole pages, kv_heads * StoredSize(head_size)], and both are f16, bf16 or u8. Their
  // rows are contiguous, and start at multiples of 8 elements. f16 and u8 have `Attention`'s range.
  TensorView key_cache = {};
  TensorView value_cache = {};
  // For u8, where a value is (byte - 128) * scale. Each is [the caches' rows, kv_heads], in f32.
  std::optional<TensorView> key_scales = {};
  std::optional<TensorView> value_scales = {};
  int page_size = kMinPageSize;  // A power of two.
  int head_size = 0;             // Even, and up to `kMaxHeadSize`.
  // The most rows that one sequence may have; zero means T. A batch for decoding is quicker with 1.
  int longest = 0;
  std::optional<float> scale = {};  // By default 1 / sqrt(head_size).
  // If it is not zero, a token sees only those that are fewer than this many positions away.
  int window = 0;
  bool causal = true;  // Otherwise a token sees the later ones too.
  float soft_cap = 0;  // If it is not zero, each score becomes soft_cap * tanh(score / soft_cap).
  // [1, heads]: one more score in each head's softmax, whose value is zero.
  std::optional<TensorView> sinks = {};
  // A token's bits depend only on its query and on the keys and values that it sees.
  bool batch_invariant = false;
};
template <>
inline constexpr auto kTable<PagedAttention> = Table{
    "PagedAttention",
    Member("q", &PagedAttention::q, Role::kRead),
    Member("k", &PagedAttention::k, Role::kRead),
    Member("v", &PagedAttention::v, Role::kRead),
    Member("y", &PagedAttention::y, Role::kWritten),
    Member("offsets", &PagedAttention::offsets, Role::kRead),
    Member("lengths", &PagedAttention::lengths, Role::kRead),
    Member("pages", &PagedAttention::pages, Role::kRead),
    Member("key_cache", &PagedAttention::key_cache, Role::kUpdated),
    Member("value_cache", &PagedAttention::value_cache, Role::kUpdated),
    Member("key_scales", &PagedAttention::key_scales, Role::kUpdated),
    Member("value_scales", &PagedAttention::value_scales, Role::kUpdated),
    Member("page_size", &PagedAttention::page_size),
    Member("head_size", &PagedAttention::head_size),
    Member("longest", &PagedAttention::longest),
    Member("scale", &PagedAttention::scale),
    Member("window", &PagedAttention::window),
    Member("causal", &PagedAttention::causal),
    Member("soft_cap", &PagedAttention::soft_cap),
    Member("sinks", &PagedAttention::sinks, Role::kRead),
    Member("batch_invariant", &PagedAttention::batch_invariant, Field::kBatchInvariant),
};

// The next two carry a state from token to token, for the T tokens of S sequences. Sequence s has
// rows `offsets[s]` to `offsets[s + 1] - 1`. It starts from row `sources[s]` of `states`, or from
// zeros if that is `kZeroState`, and leaves its state in row `destinations[s]`. Those two may be
// equal, and sequences may share a source, but none may use another's destination.
//
// All three are read on the device. A sequence with no rows does nothing. One with rows or a state
// out of range is skipped, and the next wait reports it as InvalidArgument. Rows of no sequence are
// left alone. A token's bits do not depend on other sequences, or on how its own was cut into
// calls.
inline constexpr std::int32_t kZeroState = -1;

// Convolves each column over the last W tokens: y[t] = activation(the sum of weights[i] *
// x[t - (W - 1) + i]), in f32.
struct CausalConvolution {
  static constexpr OperationKind kKind = OperationKind::kCausalConvolution;
  static constexpr int kMostTaps = 64;

  TensorView x = {};             // [T, C]
  TensorView weights = {};       // [W, C], with a W from 2 to `kMostTaps`
  TensorView y = {};             // [T, C]
  TensorView offsets = {};       // [1, S + 1], contiguous i32, ascending
  TensorView sources = {};       // [1, S], contiguous i32
  TensorView destinations = {};  // The same.
  TensorView states = {};        // [any, (W - 1) * C], f32: the last rows of x, the oldest first
  Activation activation = Activation::kNone;
};
template <>
inline constexpr auto kTable<CausalConvolution> = Table{
    "CausalConvolution",
    Member("x", &CausalConvolution::x, Role::kRead),
    Member("weights", &CausalConvolution::weights, Role::kRead),
    Member("y", &CausalConvolution::y, Role::kWritten),
    Member("offsets", &CausalConvolution::offsets, Role::kRead),
    Member("sources", &CausalConvolution::sources, Role::kRead),
    Member("destinations", &CausalConvolution::destinations, Role::kRead),
    Member("states", &CausalConvolution::states, Role::kUpdated),
    Member("activation", &CausalConvolution::activation),
};

// The gated delta rule, in f32. Each of V value heads has a D x D state M, and takes q and k from
// one of K key heads, divided by sqrt(the sum of their squares + epsilon). For each token,
//
//   M *= exp(rates * softplus(a + a_bias));  M += sigmoid(b) (v - M k) k^T;  y = M q / sqrt(D)
struct GatedDeltaRule {
  static constexpr OperationKind kKind = OperationKind::kGatedDeltaRule;
  static constexpr int kMaxHeadSize = 128;

  TensorView q = {};             // [T, K * D]
  TensorView k = {};             // The same.
  TensorView v = {};             // [T, V * D], where K divides V
  TensorView a = {};             // [T, V]
  TensorView b = {};             // The same.
  TensorView rates = {};         // [1, V]. A negative one makes the state decay.
  TensorView a_bias = {};        // The same.
  TensorView y = {};             // As v.
  TensorView offsets = {};       // [1, S + 1], contiguous i32, ascending
  TensorView sources = {};       // [1, S], contiguous i32
  TensorView destinations = {};  // The same.
  // [any, V * D * D], f32: each head's M, row by row. Its rows are contiguous, and start at
  // multiples of 32 bytes.
  TensorView states = {};
  int head_size = 0;      // D, a multiple of 8, up to `kMaxHeadSize`.
  float epsilon = 1e-6F;  // Positive.
  // Value head h takes key head h % K, as in GGUF, and not h / (V / K), as in transformers.
  bool cycles_keys = false;

  constexpr std::int64_t key_heads() const { return k.columns / head_size; }
  constexpr std::int64_t value_heads() const { return a.columns; }
  constexpr std::int64_t KeyHeadOf(std::int64_t head) const {
    return cycles_keys ? head % key_heads() : head / (value_heads() / key_heads());
  }
};
template <>
inline constexpr auto kTable<GatedDeltaRule> = Table{
    "GatedDeltaRule",
    Member("q", &GatedDeltaRule::q, Role::kRead),
    Member("k", &GatedDeltaRule::k, Role::kRead),
    Member("v", &GatedDeltaRule::v, Role::kRead),
    Member("a", &GatedDeltaRule::a, Role::kRead),
    Member("b", &GatedDeltaRule::b, Role::kRead),
    Member("rates", &GatedDeltaRule::rates, Role::kRead),
    Member("a_bias", &GatedDeltaRule::a_bias, Role::kRead),
    Member("y", &GatedDeltaRule::y, Role::kWritten),
    Member("offsets", &GatedDeltaRule::offsets, Role::kRead),
    Member("sources", &GatedDeltaRule::sources, Role::kRead),
    Member("destinations", &GatedDeltaRule::destinations, Role::kRead),
    Member("states", &GatedDeltaRule::states, Role::kUpdated),
    Member("head_size", &GatedDeltaRule::head_size),
    Member("epsilon", &GatedDeltaRule::epsilon),
    Member("cycles_keys", &GatedDeltaRule::cycles_keys),
};

// How `Sample` treats one row. The edits and the mask apply first, and then the rest in this order.
// Logits that tie are kept or dropped together.
struct SampleSettings {
  static constexpr int kWords = 12;
  static constexpr std::int32_t kNone = -1;

  float temperature = 0;   // Zero takes the largest logit, in the lowest column.
  std::int32_t top_k = 0;  // Keeps that many of the likeliest; zero keeps all.
  float top_p = 1;         // Keeps the fewest of those that have this share of their probability.
  float min_p = 0;         // Keeps those that are at least this share as likely as the likeliest.
  // The draw depends on the row's logits and settings alone, so give each token a new step.
  std::uint32_t seed_low = 0;
  std::uint32_t seed_high = 0;
  std::uint32_t step = 0;
  std::int32_t forced = kNone;  // A column to take in place of a draw.
  std::int32_t first_edit = 0;  // Rows of `edits`, in ascending order of their columns.
  std::int32_t edit_count = 0;
  std::int32_t mask = kNone;  // A row of `masks`.
  // From zero on it asks for the chosen column's score, and for this many of the likeliest.
  std::int32_t likeliest = kNone;
};

// A positive logit is divided by the penalty and a negative one multiplied. Then the bias is added.
struct LogitEdit {
  static constexpr int kWords = 3;

  std::int32_t column = 0;
  float penalty = 1;  // Positive.
  float bias = 0;     // Minus infinity rules the column out.
};

// Draws a column from the softmax of each row. The settings are read on the device. A row with one
// out of range gets `kNotFinite`, and the next wait reports it as InvalidArgument.
struct Sample {
  static constexpr OperationKind kKind = OperationKind::kSample;
  static constexpr int kMostLikeliest = 20;
  // Ids for a row that has a NaN or no finite largest value, and for one with all of it ruled out.
  static constexpr std::int32_t kNotFinite = -1;
  static constexpr std::int32_t kNoneAllowed = -2;

  TensorView logits = {};  // [M, N], with an N of at least 1
  // These three are i32, with contiguous rows.
  TensorView settings = {};              // [M, 12]: each row is a `SampleSettings`
  std::optional<TensorView> edits = {};  // [any, 3]: each row is a `LogitEdit`
  // [any, ceil(N / 32)]: column c is allowed if bit c % 32 of word c / 32 is set.
  std::optional<TensorView> masks = {};

  // The outputs. Scores are the log softmax of the logits as they were given. Only those that a row
  // asks for are written. If too few logits are finite, the rest get -1 and minus infinity.
  TensorView ids = {};                       // [1, M], contiguous i32
  std::optional<TensorView> scores = {};     // [M, 1 + L], f32: the chosen, then the likeliest
  std::optional<TensorView> likeliest = {};  // [M, L], i32. Without it L is zero.
};
template <>
inline constexpr auto kTable<Sample> = Table{
    "Sample",
    Member("logits", &Sample::logits, Role::kRead),
    Member("settings", &Sample::settings, Role::kRead),
    Member("edits", &Sample::edits, Role::kRead),
    Member("masks", &Sample::masks, Role::kRead),
    Member("ids", &Sample::ids, Role::kWritten),
    Member("scores", &Sample::scores, Role::kWritten),
    Member("likeliest", &Sample::likeliest, Role::kWritten),
};

// The column of each row's largest value. A tie goes to the lower one, and a NaN ranks below every
// number.
struct ArgMax {
  static constexpr OperationKind kKind = OperationKind::kArgMax;
  static constexpr std::int32_t kNotFinite = -1;

  TensorView x = {};    // [M, N], with an N of at least 1
  TensorView ids = {};  // [1, M], contiguous i32
  // A row that holds a NaN, or whose largest value is infinite, gets `kNotFinite`.
  bool require_finite = false;
};
template <>
inline constexpr auto kTable<ArgMax> = Table{
    "ArgMax",
    Member("x", &ArgMax::x, Role::kRead),
    Member("ids", &ArgMax::ids, Role::kWritten),
    Member("require_finite", &ArgMax::require_finite, Field::kRequireFinite),
};

// c = a b, with f32 sums. f32 operands are multiplied in true f32.
struct Gemm {
  static constexpr OperationKind kKind = OperationKind::kGemm;

  TensorView a = {};        // [M, K]
  TensorView b = {};        // [K, N]
  TensorView c = {};        // [M, N]
  bool accumulate = false;  // Adds the product to c.
};
template <>
inline constexpr auto kTable<Gemm> = Table{
    "Gemm",
    Member("a", &Gemm::a, Role::kRead),
    Member("b", &Gemm::b, Role::kRead),
    Member("c", &Gemm::c, Role::kWritten),
    Member("accumulate", &Gemm::accumulate, Field::kAccumulate),
};

// Decodes all the rows of the weights, or those that `rows` names. It is exact for an f32 output.
// An id out of range leaves its row of y alone, and the next wait reports it as InvalidArgument.
struct Dequantize {
  static constexpr OperationKind kKind = OperationKind::kDequantize;

  Weights weights = {};
  TensorView y = {};                    // [E * N, K], or [R, K]
  std::optional<TensorView> rows = {};  // [1, R], contiguous i32
};
template <>
inline constexpr auto kTable<Dequantize> = Table{
    "Dequantize",
    Member("weights", &Dequantize::weights),
    Member("y", &Dequantize::y, Role::kWritten),
    Member("rows", &Dequantize::rows, Role::kRead, Field::kRowIds),
};

// Copies between views of one shape: of one type, bit for bit, or converting between float types.
// The two may be the identical view.
struct Copy {
  static constexpr OperationKind kKind = OperationKind::kCopy;

  TensorView from = {};
  TensorView to = {};
};
template <>
inline constexpr auto kTable<Copy> = Table{
    "Copy",
    Member("from", &Copy::from, Role::kElementwise),
    Member("to", &Copy::to, Role::kWritten),
};

// Sets every element of a view of any type. An integer type must be able to hold the value.
struct Fill {
  static constexpr OperationKind kKind = OperationKind::kFill;

  TensorView to = {};
  double value = 0;
};
template <>
inline constexpr auto kTable<Fill> = Table{
    "Fill",
    Member("to", &Fill::to, Role::kWritten),
    Member("value", &Fill::value),
};

// Copies host bytes to the device. Pinned memory is read in stream order, and must not change until
// then. Other memory is read before `Run` returns, and is refused during a capture.
struct Upload {
  static constexpr OperationKind kKind = OperationKind::kUpload;

  std::span<const std::byte> from = {};
  void* to = nullptr;
};
template <>
inline constexpr auto kTable<Upload> = Table{
    "Upload",
    Member("from", &Upload::from),
    Member("to", &Upload::to),
};

// Copies device bytes to the host, where they are ready after the next wait. During a capture the
// destination must be pinned.
struct Download {
  static constexpr OperationKind kKind = OperationKind::kDownload;

  const void* from = nullptr;
  std::span<std::byte> to = {};
};
template <>
inline constexpr auto kTable<Download> = Table{
    "Download",
    Member("from", &Download::from),
    Member("to", &Download::to),
};

// Calls `function` on the host in stream order, perhaps on another thread. It must not throw, or
// call Nybble or the vendor's runtime.
struct HostFunction {
  static constexpr OperationKind kKind = OperationKind::kHostFunction;

  // Is handed `views` as the host can reach them.
  std::function<void(std::span<const TensorView> views)> function = {};
  // What it reads and writes, of any type. On a GPU these must be pinned memory.
  std::vector<TensorView> views = {};
};
template <>
inline constexpr auto kTable<HostFunction> = Table{
    "HostFunction",
    Member("function", &HostFunction::function),
    Member("views", &HostFunction::views, Role::kShared),
};

// In the order of their kinds.
using AllOperations =
    std::tuple<Linear, GroupedLinear, Gemm, Dequantize, Copy, Fill, Upload, Download, HostFunction,
               MultiLinear, Route, SortByExpert, Combine, RmsNorm, GatedActivation, Add, Rope,
               Attention, ArgMax, PagedAttention, Sample, CausalConvolution, GatedDeltaRule,
               SigmoidGate, ClampedGate>;

}  // namespace nybble

#endif  // NYBBLE_OPERATIONS_H_
