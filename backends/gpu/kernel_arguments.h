// What kernels are passed. A view with a null pointer stands for one that is absent.

#ifndef NYBBLE_BACKENDS_GPU_KERNEL_ARGUMENTS_H_
#define NYBBLE_BACKENDS_GPU_KERNEL_ARGUMENTS_H_

#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "base/arithmetic.h"
#include "nybble/activation.h"
#include "nybble/tensor_view.h"

namespace nybble::gpu {

// Whether each row is aligned runs of 8 values, at a pitch whose bytes fit in 32 bits.
inline bool IsWholeVectors(const TensorView& view) {
  constexpr std::int64_t kLimit = 1 << 28;
  const bool has_pitch = view.row_stride * SizeOf(view.dtype) % 16 == 0 &&
                         view.row_stride < kLimit && view.row_stride > -kLimit;
  return view.column_stride == 1 && view.columns % 8 == 0 && view.columns < kLimit &&
         reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0 && (view.rows == 1 || has_pitch);
}

// Pinned memory where kernels note what went wrong, for the next wait to report.
struct DeferredFaults {
  std::uint32_t bad_offsets;
  std::uint32_t bad_id;
  std::uint32_t cache_range;
  std::uint32_t norm_overflow;
};

// Which rows each expert serves. A dense product is one expert with no arrays.
struct Routing {
  const std::int32_t* offsets = nullptr;
  const std::int32_t* source_rows = nullptr;
  const std::int32_t* destination_rows = nullptr;
  const std::int32_t* places = nullptr;
  int slots = 0;
  int experts = 1;
  int stack_size = 1;
  std::int64_t source_row_count = 0;
  DeferredFaults* faults = nullptr;

  // Kernels take an expert's slots a batch at a time. Expert e's batches are numbered from
  // offsets[e] / size + e, which needs no sum over the experts, and leaves a few numbers unused.
  constexpr int BatchCount(int size) const {
    return offsets == nullptr ? (slots + size - 1) / size : slots / size + experts;
  }
};

// Consecutive slots of one expert. There is nothing to do unless `count` is positive.
struct alignas(16) Batch {
  int expert;
  int place;  // Of its weights, in the stack.
  int first_slot;
  int count;
};

// Any Linear or GroupedLinear.
struct Product {
  PackedMatrix weights = {};
  PackedMatrix gate = {};  // If it has experts, its shape and tiles are like the weights'.
  Routing routing = {};

  TensorView x = {};
  TensorView norm_weight = {};
  float epsilon = 0;
  TensorView input_scale = {};
  const std::int32_t* input_order = nullptr;
  // Set once x has been prepared: what each slot's row must be multiplied by. It is negative for a
  // slot that has no row.
  const float* slot_scales = nullptr;

  TensorView y = {};
  TensorView bias = {};
  Activation activation = Activation::kNone;
  bool accumulate = false;
  // There is no gate and no activation, and the rows of y are whole, aligned vectors.
  bool is_simple = false;
  bool reads_whole_inputs = false;  // `HasWholeInputs`, and they have no order of their own.
  int block_strips = 1;             // For the kernels that work in f32.

  constexpr bool IsGrouped() const { return routing.offsets != nullptr; }
  constexpr bool IsGated() const { return gate.experts != nullptr; }
  constexpr bool IsNormalized() const { return norm_weight.data != nullptr; }
  constexpr bool ScalesInputs() const { return IsNormalized() || input_scale.data != nullptr; }
  // Whether x, and all that multiplies it, are whole vectors.
  bool HasWholeInputs() const {
    return IsWholeVectors(x) && (!IsNormalized() || IsWholeVectors(norm_weight)) &&
           (input_scale.data == nullptr || IsWholeVectors(input_scale));
  }
  // Whether x needs no scaling and no conversion.
  constexpr bool IsPlain() const { return x.dtype == DType::kF16 && !ScalesInputs(); }
};

// Finishes a gated product whose two halves were computed apart, into a row for each slot.
struct GateArguments {
  Product product;
  TensorView gate_sums;
  TensorView up_sums;
};

struct PackArguments {
  PackedMatrix matrix;
  std::uint8_t* expert;
  const std::uint8_t* rows;  // As they are stored, from `first_strip` on.
  std::int64_t row_bytes;
  int first_strip;
  int row_count;
};

struct DequantizeArguments {
  PackedMatrix weights;
  const std::int32_t* input_order;
  const std::int32_t* rows;
  DeferredFaults* faults;
  TensorView y;
};

struct GemmArguments {
  TensorView a;
  TensorView b;
  TensorView c;
  bool accumulate;
};

struct CopyArguments {
  TensorView from;
  TensorView to;
};

struct FillArguments {
  TensorView to;
  std::uint32_t bits;
};

struct NormArguments {
  TensorView x;
  TensorView weight;
  TensorView residual;
  TensorView y;
  float epsilon;
  DeferredFaults* faults;
};

// y = activation(a) * b, or a + b, or with a limit `ClampedGate`.
struct PairArguments {
  TensorView a;
  TensorView b;
  TensorView y;
  bool adds;
  Activation activation;
  float limit = 0;
  float slope = 1;
};

struct CombineArguments {
  TensorView x;
  TensorView weights;
  TensorView y;
  bool accumulate;
};

// Route, or without logits SortByExpert.
struct RouteArguments {
  static constexpr int kMostHeldLogits = 8 * kLanes;
  // Whether a warp can have a token's logits in registers, and a lane for each rank.
  constexpr bool CanHoldLogits() const {
    return experts <= kMostHeldLogits && choices.columns <= kLanes;
  }

  TensorView logits = {};
  TensorView weights = {};
  bool renormalize = false;
  TensorView choices = {};  // [T, top]. Its pointer may be null if one block does everything.
  int experts = 0;
  std::int32_t* offsets = nullptr;
  std::int32_t* source_rows = nullptr;
  std::int32_t* destination_rows = nullptr;
  DeferredFaults* faults = nullptr;
};

struct ReadArguments {
  const void* data;
  std::int64_t bytes;
  std::uint32_t* sink;  // Written very rarely, so that the loads cannot be optimised away.
};

// The portable kernels' geometry.
inline constexpr int kBlockThreads = 256;
inline constexpr int kPortableBatch = 8;
inline constexpr int kGemmTile = 32;
inline constexpr int kGateOutputs = kLanes * 8;  // Of each slot, for one block.
inline constexpr int kRouteThreads = 1024;
inline constexpr int kMaxFewChoices = 256;  // What one block routes alone.

// A kernel that reduces a row gives it a block. If the row is whole vectors and short enough, the
// threads hold it in registers. Holding more keeps more rows in flight, and less ends each sooner.
inline constexpr int kMostHeldOctets = 4;
inline constexpr int kFewHeldOctets = 2;
inline constexpr int kMaxRowThreads = 512;
constexpr bool CanHold(std::int64_t columns, int octets_each) {
  return CeilDiv(columns, 8) <= std::int64_t{octets_each} * kMaxRowThreads;
}
constexpr int RowThreads(std::int64_t columns, int octets_each) {
  const std::int64_t threads = RoundUp(CeilDiv(CeilDiv(columns, 8), octets_each), kLanes);
  return static_cast<int>(threads < kMaxRowThreads ? threads : kMaxRowThreads);
}

// Every kernel has one parameter.
template <typename Arguments>
using Kernel = void (*)(Arguments);

// The kernels that every vendor compiles.
struct FormatKernels {
  Kernel<PackArguments> pack;
  Kernel<DequantizeArguments> dequantize;
  Kernel<Product> product;
};
struct CommonKernels {
  Kernel<CopyArguments> copy;
  Kernel<FillArguments> fill;
  Kernel<GemmArguments> gemm;
  Kernel<ReadArguments> read;
  Kernel<GateArguments> gate_sums;
  Kernel<NormArguments> normalize, normalize_held, normalize_few;
  Kernel<PairArguments> merge, merge_whole;
  Kernel<CombineArguments> combine;
  Kernel<RouteArguments> route_few, choose_experts, sort_choices;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNEL_ARGUMENTS_H_
