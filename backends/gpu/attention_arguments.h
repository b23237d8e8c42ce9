// What the kernels around attention are passed, and their geometry.

#ifndef NYBBLE_BACKENDS_GPU_ATTENTION_ARGUMENTS_H_
#define NYBBLE_BACKENDS_GPU_ATTENTION_ARGUMENTS_H_

#include <array>
#include <cstdint>

#include "backend/attention_call.h"
#include "backend/rank_key.h"
#include "backend/sample_call.h"
#include "backends/gpu/hopper_prompt_shape.h"
#include "backends/gpu/kernel_arguments.h"
#include "base/arithmetic.h"
#include "nybble/tensor_view.h"

namespace nybble::gpu {

struct RopeArguments {
  TensorView x;
  TensorView y;
  const std::int32_t* positions;
  int head_size;
  int pairs;
  bool is_interleaved;
  double ratio;  // Of each pair's frequency to the one before.
  TensorView divisors;
  float magnitude;
  TensorView norm_weight;
  float epsilon;
  DeferredFaults* faults;
  // For `RotateWholeHeads`: a head has 2^this threads, a token this many blocks, and a thread this
  // many octets.
  int head_shift = 0;
  int token_blocks = 0;
  int own_octets = 1;

  constexpr bool HeadsShareWeights() const { return norm_weight.columns == head_size; }
};
inline constexpr int kMaxWholeHeadSize = 8 * kLanes;
inline constexpr int kMostRopeOctets = 4;

struct ArgMaxArguments {
  TensorView x;
  std::int32_t* ids;
  bool require_finite;
};

struct SampleArguments {
  SampleCall call;
  DeferredFaults* faults;
  int blocks;  // That share a row: one, or a cluster of `kSampleBlocks`.
};
inline constexpr int kSampleBlocks = 8;

// A block's shared memory.
struct SampleMemory {
  SampleSettings settings;
  std::uint32_t own_counts[DigitSearch::kDigits];
  std::uint32_t counts[DigitSearch::kDigits];  // Of the whole row.
  // Results take turns, since other blocks may still be reading the last.
  std::uint32_t parts[2];
};

// A softmax over some keys: its weights are 2^(score - largest), and they add up to `total`.
struct alignas(8) Softmax {
  float largest;
  float total;
};

// Its scale and soft cap give scores as exponents of two.
struct AttentionArguments : AttentionCall {
  DeferredFaults* faults = nullptr;
  // The span kernels work on slots. Those are the batch's rows, or else the sequences that have a
  // single token, which the prompt kernel then leaves alone.
  bool takes_singles = false;
  int slots = 0;
  // q, k and v are whole vectors of f16, and y is whole vectors. The span kernel takes them where
  // they lie, and appends to the caches itself.
  bool appends = false;

  // A token's keys are dealt out in spans to as many as `splits` blocks, which leave their parts in
  // scratch, by slot, head and split. More than fill the chip are used only for long spans.
  int splits = 1;
  int filling_splits = 1;
  Softmax* softmaxes = nullptr;
  float* sums = nullptr;
  // Or those blocks are a cluster, which merges its parts itself. `splits` is then a power of two.
  bool is_clustered = false;
  // Memory is idle while parts are merged, so each warp that merges fetches so much of this into
  // L2.
  const std::uint8_t* upcoming = nullptr;
  int upcoming_warp_bytes = 0;

  // For Hopper's prompt kernel. Plain heads of q and y are whole vectors of f16, with a scale that
  // is not negative.
  int block_tokens = 0;
  bool has_plain_heads = false;

  static constexpr int kSpanMultiple = 64;
  static constexpr int kLongSpan = 2048;
  constexpr int SpanOf(int keys) const {
    const int filling = CeilDiv(keys, filling_splits);
    const int least = CeilDiv(keys, splits);
    const int wanted = filling < kLongSpan ? filling : kLongSpan;
    return RoundUp(wanted > least ? wanted : least, kSpanMultiple);
  }
};

// `Rope`, and then attention for single tokens whose q and k are its results. The first blocks
// attend, and turn the heads that they need for themselves. The others store `Rope`'s y.
struct RotatingArguments {
  AttentionArguments attention;
  RopeArguments rope;
  unsigned span_blocks;
  // No kernel that may still be running writes anything that it reads, but for x and v.
  bool is_settled;
};

inline constexpr int kSpanThreads = 128;
inline constexpr int kMostClusterSpans = 8;
// The most query heads of one block, without tensor cores and with them.
inline constexpr int kSpanHeads = 4;
inline constexpr int kTensorSpanHeads = 8;
inline constexpr int kMaxAttentionSplits = kLanes;
inline constexpr int kArgMaxThreads = 1024;

inline constexpr int kPromptTokens = 64;  // Of one head, for a block.
inline constexpr int kPromptThreads = 128;
// Kernels on tensor cores pad a head to one of these sizes.
inline constexpr std::array kTensorHeadSizes = {64, 128, 256};

struct AttentionKernels {
  struct ForCache {
    Kernel<AttentionArguments> prompt = nullptr;
    Kernel<AttentionArguments> spans = nullptr;
  };
  struct ForHeadSize {
    ForCache halves;
    ForCache bytes;
    Kernel<RotatingArguments> rotating_spans = nullptr;
  };

  Kernel<RopeArguments> rope, rope_whole;
  Kernel<ArgMaxArguments> arg_max;
  Kernel<SampleArguments> sample;
  Kernel<AttentionArguments> append, attend_spans, attend_wide_spans, merge_spans, check_range;
  std::array<ForHeadSize, kTensorHeadSizes.size()> tensor = {};  // Null without tensor cores.
  bool has_clusters = false;
  // For caches of f16. Null without wgmma.
  std::array<Kernel<AttentionArguments>, kHopperPromptShapes.size()> hopper_prompts = {};
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_ATTENTION_ARGUMENTS_H_
