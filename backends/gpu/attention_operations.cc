#include "backends/gpu/attention_operations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include "backend/overlap.h"
#include "backends/gpu/attention_arguments.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

// With fewer, a warp of a prompt kernel is not even full.
constexpr int kMinPromptTokens = 16;

// A batch that fills the chip still splits long contexts, so that one of them does not hold it up.
constexpr int kMostSplitsOfFullBatch = 8;

// So many blocks on tensor cores finish such short contexts sooner than splits could be merged.
constexpr int kShortContext = 512;
constexpr int kBlocksForShortContext = 32;

// Up to here a cluster's blocks are enough for a context, and they save the launch that merges.
constexpr int kClusteredContext = 2048;

// More would still be on its way when the next product needs its x.
constexpr std::int64_t kMostUpcomingBytes = 7 << 20;

// From here one block would take longer to read a row of logits than several take to meet.
constexpr int kClusteredVocabulary = 16384;

struct AttentionPlan {
  AttentionArguments arguments;
  Kernel<AttentionArguments> prompt = nullptr;  // Either may be left out.
  Kernel<AttentionArguments> spans = nullptr;
  Kernel<RotatingArguments> rotating_spans = nullptr;  // What may stand in for `spans`.
  Launch prompt_launch = {};
  std::int64_t span_blocks = 0;
  bool spans_loop = false;   // That kernel takes more jobs than it has blocks.
  std::int64_t sums_at = 0;  // In scratch, after the softmaxes.
  std::int64_t scratch_bytes = 0;
};

bool IsLikeCache(const TensorView& view) {
  return view.dtype == DType::kF16 && IsWholeVectors(view);
}

// Only the device knows how long the contexts are, so there are splits enough for the longest.
void PlanSplits(int multiprocessors, bool has_clusters, AttentionPlan& plan) {
  AttentionArguments& arguments = plan.arguments;
  const int capacity = arguments.batch.capacity;
  const bool is_short = !plan.spans_loop && capacity <= kShortContext;
  const bool can_cluster = has_clusters && !plan.spans_loop && capacity <= kClusteredContext;
  if (is_short && !can_cluster && plan.span_blocks >= kBlocksForShortContext) return;
  // On a multiprocessor, as registers allow. Short spans leave room for the next product.
  const int residents = plan.spans_loop ? 3 : is_short && can_cluster ? 1 : 2;
  arguments.filling_splits = static_cast<int>(std::clamp<std::int64_t>(
      std::int64_t{residents} * multiprocessors / plan.span_blocks, 1, kMaxAttentionSplits));
  const int for_long = arguments.takes_singles ? capacity / AttentionArguments::kLongSpan : 1;
  const int splits =
      std::min(std::max(arguments.filling_splits, std::min(for_long, kMostSplitsOfFullBatch)),
               CeilDiv(capacity, AttentionArguments::kSpanMultiple));
  if (splits <= 1) return;
  if (can_cluster) {
    arguments.is_clustered = true;
    arguments.splits = arguments.filling_splits =
        static_cast<int>(std::bit_floor<unsigned>(std::min(splits, kMostClusterSpans)));
    plan.span_blocks *= arguments.splits;
    return;
  }
  const std::int64_t parts = std::int64_t{arguments.slots} * arguments.heads * splits;
  arguments.splits = splits;
  plan.span_blocks *= splits;
  plan.sums_at = RoundUp(parts * std::int64_t{sizeof(Softmax)}, Buffer::kAlignment);
  plan.scratch_bytes = plan.sums_at + parts * arguments.stored_size() * SizeOf(DType::kF32);
}

// Which kernel it is does not depend on the batch.
void PlanPrompts(const AttentionKernels& kernels, Kernel<AttentionArguments> general,
                 int multiprocessors, AttentionPlan& plan) {
  AttentionArguments& arguments = plan.arguments;
  const auto runs_of = [&](int tokens) {
    return CeilDiv(std::int64_t{arguments.batch.rows}, tokens) + arguments.batch.sequences - 1;
  };
  const int index = HopperPromptShape::IndexFor(arguments.head_size);
  if (kernels.hopper_prompts[index] == nullptr || arguments.cache_type() != DType::kF16 ||
      arguments.soft_cap != 0 || arguments.sharers > HopperPromptShape::kGroupRows) {
    plan.prompt = general;
    plan.prompt_launch = {.blocks = runs_of(kPromptTokens) * arguments.heads,
                          .threads = kPromptThreads,
                          .is_dependent = true};
    return;
  }
  const HopperPromptShape& shape = kHopperPromptShapes[index];
  // Work for one warpgroup in each block is better than idle multiprocessors.
  const int fewest = HopperPromptShape::kGroupRows / arguments.sharers;
  arguments.block_tokens = runs_of(fewest) * arguments.kv_heads <= multiprocessors
                               ? fewest
                               : shape.rows / arguments.sharers;
  arguments.has_plain_heads = arguments.head_size == arguments.stored_size() &&
                              IsLikeCache(arguments.q) && IsLikeCache(arguments.y) &&
                              arguments.scale >= 0;
  plan.prompt = kernels.hopper_prompts[index];
  plan.prompt_launch = {.blocks = runs_of(arguments.block_tokens) * arguments.kv_heads,
                        .threads = HopperPromptShape::kThreads,
                        .shared_bytes = shape.SharedBytes(),
                        .is_dependent = true};
}

// Prompts go to the prompt kernel and single tokens to a span kernel. With `batch_invariant`, one
// kernel takes both, and splits nothing.
AttentionPlan PlanAttention(const KernelLauncher& launcher, const AttentionCall& call) {
  AttentionPlan plan = {.arguments = {call}};
  AttentionArguments& arguments = plan.arguments;
  arguments.scale *= std::numbers::log2e_v<float>;
  arguments.soft_cap *= std::numbers::log2e_v<float>;
  if (!call.attends()) return plan;

  const RaggedBatch& batch = call.batch;
  const AttentionKernels kernels = launcher.attention_kernels();
  const auto size = std::ranges::lower_bound(kTensorHeadSizes, call.head_size);
  AttentionKernels::ForCache tensor;
  if (size != kTensorHeadSizes.end() && call.cache_type() != DType::kBF16) {
    const AttentionKernels::ForHeadSize& both = kernels.tensor[size - kTensorHeadSizes.begin()];
    tensor = call.cache_type() == DType::kU8 ? both.bytes : both.halves;
    if (*size == call.head_size) plan.rotating_spans = both.rotating_spans;
  }
  if (batch.longest >= kMinPromptTokens || call.batch_invariant)
    PlanPrompts(kernels, tensor.prompt, launcher.multiprocessors(), plan);
  if (plan.prompt != nullptr && (batch.sequences == 1 || call.batch_invariant)) return plan;

  arguments.takes_singles = plan.prompt != nullptr || batch.longest == 1;
  arguments.slots = arguments.takes_singles ? batch.sequences : batch.rows;
  const bool is_wide = call.head_size > kMaxWholeHeadSize;
  plan.spans_loop = tensor.spans == nullptr;
  plan.spans = !plan.spans_loop ? tensor.spans
               : is_wide        ? kernels.attend_wide_spans
                                : kernels.attend_spans;
  const int heads = !plan.spans_loop ? kTensorSpanHeads : is_wide ? kSpanHeads / 2 : kSpanHeads;
  plan.span_blocks = std::int64_t{arguments.slots} * call.kv_heads * CeilDiv(call.sharers, heads);
  arguments.appends = !plan.spans_loop && batch.longest == 1 && call.stores() &&
                      call.cache_type() == DType::kF16 && call.head_size == call.stored_size() &&
                      IsLikeCache(call.q) && IsLikeCache(call.k) && IsLikeCache(call.v) &&
                      IsWholeVectors(call.y);
  if (!call.batch_invariant) PlanSplits(launcher.multiprocessors(), kernels.has_clusters, plan);
  return plan;
}

// A group of lanes for every 8 values of the spans' results.
std::int64_t MergeThreads(const AttentionArguments& arguments) {
  return std::int64_t{arguments.slots} * arguments.heads * arguments.stored_size() / 8 * kLanes;
}

// A block has a thread for every 8 values of a row, if it can.
Launch RowLaunch(const TensorView& rows) {
  const std::int64_t threads = RoundUp(CeilDiv(rows.columns, 8), kLanes);
  return {.blocks = rows.rows,
          .threads = static_cast<int>(std::min<std::int64_t>(threads, kArgMaxThreads)),
          .is_dependent = true};
}

bool HasWholeHeads(const RopeArguments& rope) {
  const bool pairs_fit =
      rope.is_interleaved
          ? rope.pairs % 4 == 0
          : rope.pairs >= 8 && std::has_single_bit(static_cast<unsigned>(rope.pairs));
  return pairs_fit && rope.head_size % 8 == 0 && rope.head_size <= kMaxWholeHeadSize &&
         IsWholeVectors(rope.x) && IsWholeVectors(rope.y);
}

RopeArguments ArgumentsOf(const Rope& op, DeferredFaults* faults, int block_threads) {
  const int pairs = (op.rotated_size != 0 ? op.rotated_size : op.head_size) / 2;
  const Normalization norm = op.head_norm.value_or(Normalization{});
  RopeArguments arguments = {.x = op.x,
                             .y = op.y,
                             .positions = Ids(op.positions),
                             .head_size = op.head_size,
                             .pairs = pairs,
                             .is_interleaved = op.pairs == RopePairs::kInterleaved,
                             .ratio = std::pow(double{op.base}, -1.0 / pairs),
                             .divisors = op.divisors.value_or(TensorView{}),
                             .magnitude = op.magnitude,
                             .norm_weight = norm.weight,
                             .epsilon = norm.epsilon,
                             .faults = faults};
  if (!HasWholeHeads(arguments)) return arguments;
  arguments.head_shift = std::bit_width(static_cast<unsigned>(op.head_size / 8 - 1));
  arguments.token_blocks =
      static_cast<int>(CeilDiv(op.y.columns / op.head_size << arguments.head_shift, block_threads));
  return arguments;
}

AttentionPlan PlanAttention(const KernelLauncher& launcher, const AttentionCall& call,
                            const Target& target) {
  AttentionPlan plan = PlanAttention(launcher, call);
  plan.arguments.faults = target.faults;
  if (plan.arguments.splits > 1) {
    const std::int64_t bytes =
        std::min<std::int64_t>(std::ssize(target.upcoming), kMostUpcomingBytes);
    plan.arguments.upcoming = target.upcoming.data();
    plan.arguments.upcoming_warp_bytes =
        static_cast<int>(bytes * kLanes / MergeThreads(plan.arguments) / 16 * 16);
  }
  plan.arguments.softmaxes = reinterpret_cast<Softmax*>(target.scratch.data());
  plan.arguments.sums = reinterpret_cast<float*>(target.scratch.data() + plan.sums_at);
  return plan;
}

// A span kernel with that many more blocks, and then any merging.
absl::Status LaunchSpans(KernelLauncher& launcher, const AttentionPlan& plan,
                         const KernelCall& call, std::int64_t more_blocks, void* stream) {
  const AttentionArguments& arguments = plan.arguments;
  const int cluster_blocks = arguments.is_clustered ? arguments.splits : 1;
  const Launch launch = {.blocks = plan.span_blocks + RoundUp(more_blocks, cluster_blocks),
                         .threads = kSpanThreads,
                         .cluster_blocks = cluster_blocks,
                         .is_dependent = true,
                         .is_brief = plan.span_blocks <= launcher.multiprocessors()};
  NYBBLE_RETURN_IF_ERROR(plan.spans_loop ? LaunchLooping(launcher, call, launch, stream)
                                         : launcher.LaunchKernel(call, launch, stream));
  if (arguments.splits == cluster_blocks) return absl::OkStatus();
  return LaunchWhole(
      launcher, {launcher.attention_kernels().merge_spans, arguments},
      {.blocks = CeilDiv(MergeThreads(arguments), kBlockThreads), .is_dependent = true}, stream);
}

}  // namespace

absl::StatusOr<std::int64_t> AttentionScratchBytes(const KernelLauncher& launcher,
                                                   const AttentionCall& call) {
  const RaggedBatch& batch = call.batch;
  const std::int64_t heads = std::max(call.q.columns, call.k.columns) / call.head_size;
  const auto refuse = [&] {
    return Unimplemented("%d tokens of %d heads, in contexts of %d, pass a GPU's limits",
                         batch.rows, heads, batch.capacity);
  };
  if (std::max({std::int64_t{batch.capacity}, call.q.columns, call.keys.heads.columns}) >
          kMaxRows ||
      std::max(batch.rows, batch.sequences) * heads > kMaxRows) {
    return refuse();
  }
  const AttentionPlan plan = PlanAttention(launcher, call);
  const std::int64_t threads =
      std::max({plan.prompt != nullptr ? plan.prompt_launch.blocks * plan.prompt_launch.threads : 0,
                plan.spans_loop ? 0 : plan.span_blocks * kSpanThreads,
                plan.arguments.splits > 1 ? MergeThreads(plan.arguments) : 0});
  if (threads > kMaxGridThreads) return refuse();
  return plan.scratch_bytes;
}

absl::Status RunAttention(KernelLauncher& launcher, const AttentionCall& call,
                          const Target& target) {
  const AttentionPlan plan = PlanAttention(launcher, call, target);
  const AttentionKernels kernels = launcher.attention_kernels();
  const AttentionArguments& arguments = plan.arguments;
  const auto launch = [&](Kernel<AttentionArguments> kernel, std::int64_t blocks, int threads,
                          bool loops) {
    return (loops ? LaunchLooping : LaunchWhole)(
        launcher, {kernel, arguments}, {.blocks = blocks, .threads = threads, .is_dependent = true},
        target.stream);
  };
  const std::int64_t rows = call.batch.rows;
  if (call.stores() && !arguments.appends) {
    NYBBLE_RETURN_IF_ERROR(LaunchThreads(launcher, {kernels.append, arguments},
                                         rows * call.kv_heads * kLanes, target.stream));
  }
  if (plan.prompt != nullptr) {
    NYBBLE_RETURN_IF_ERROR(
        LaunchWhole(launcher, {plan.prompt, arguments}, plan.prompt_launch, target.stream));
  }
  if (plan.spans != nullptr) {
    NYBBLE_RETURN_IF_ERROR(LaunchSpans(launcher, plan, {plan.spans, arguments}, 0, target.stream));
  }
  if (!call.RoundsToHalves()) return absl::OkStatus();
  return launch(kernels.check_range, rows, kBlockThreads, /*loops=*/true);
}

bool CanRotateInAttention(const KernelLauncher& launcher, const Rope& rope,
                          const AttentionCall& call) {
  const AttentionPlan plan = PlanAttention(launcher, call);
  if (!plan.arguments.appends || plan.rotating_spans == nullptr) return false;
  const RopeArguments arguments = ArgumentsOf(rope, nullptr, kSpanThreads);
  const std::int64_t blocks = plan.span_blocks + rope.y.rows * arguments.token_blocks;
  return arguments.token_blocks != 0 && !MayOverlap(rope.x, rope.y) &&
         rope.head_size == call.head_size && IsLikeCache(rope.x) &&
         (!rope.head_norm || IsWholeVectors(rope.head_norm->weight)) &&
         rope.y.columns == call.q.columns + call.k.columns &&
         call.q == rope.y.Columns(0, call.q.columns) &&
         call.k == rope.y.Columns(call.q.columns, call.k.columns) &&
         blocks < kMaxGridThreads / kSpanThreads - kMostClusterSpans;
}

absl::Status RunRopeAndAttention(KernelLauncher& launcher, const Rope& rope,
                                 const AttentionCall& call, bool is_settled, const Target& target) {
  const AttentionPlan plan = PlanAttention(launcher, call, target);
  const RotatingArguments arguments = {.attention = plan.arguments,
                                       .rope = ArgumentsOf(rope, target.faults, kSpanThreads),
                                       .span_blocks = static_cast<unsigned>(plan.span_blocks),
                                       .is_settled = is_settled};
  return LaunchSpans(launcher, plan, {plan.rotating_spans, arguments},
                     rope.y.rows * arguments.rope.token_blocks, target.stream);
}

absl::Status RunRope(KernelLauncher& launcher, const Rope& op, const Target& target) {
  RopeArguments arguments = ArgumentsOf(op, target.faults, kBlockThreads);
  const AttentionKernels kernels = launcher.attention_kernels();
  // Each block works out its token's turns, so a chip that is full is better off with fewer.
  if (op.y.rows * arguments.token_blocks > 2 * launcher.multiprocessors()) {
    const int blocks = CeilDiv(arguments.token_blocks, kMostRopeOctets);
    arguments.own_octets = CeilDiv(std::exchange(arguments.token_blocks, blocks), blocks);
  }
  const std::int64_t blocks = op.y.rows * arguments.token_blocks;
  if (blocks != 0 && blocks <= kMaxGridThreads / kBlockThreads) {
    return LaunchWhole(launcher, {kernels.rope_whole, arguments},
                       {.blocks = blocks, .is_dependent = true}, target.stream);
  }
  return LaunchThreads(launcher, {kernels.rope, arguments},
                       op.y.rows * (op.y.columns / op.head_size) * kLanes, target.stream);
}

absl::Status RunArgMax(KernelLauncher& launcher, const ArgMax& op, void* stream) {
  const ArgMaxArguments arguments = {op.x, Ids(op.ids), op.require_finite};
  return LaunchLooping(launcher, {launcher.attention_kernels().arg_max, arguments}, RowLaunch(op.x),
                       stream);
}

absl::Status RunSample(KernelLauncher& launcher, const Sample& op, const Target& target) {
  const AttentionKernels kernels = launcher.attention_kernels();
  // The order of a row's sums depends on this, so the number of rows has no say.
  const int blocks =
      kernels.has_clusters && op.logits.columns >= kClusteredVocabulary ? kSampleBlocks : 1;
  const SampleArguments arguments = {SampleCall::Of(op, target.scratch.data()), target.faults,
                                     blocks};
  Launch launch = RowLaunch(op.logits.Columns(0, CeilDiv(op.logits.columns, blocks)));
  launch.blocks *= blocks;
  launch.cluster_blocks = blocks;
  launch.shared_bytes = sizeof(SampleMemory);
  return LaunchLooping(launcher, {kernels.sample, arguments}, launch, target.stream);
}

}  // namespace nybble::gpu
