#include "backends/gpu/attention_operations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "backend/cache_range.h"
#include "backends/gpu/attention_arguments.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

// With fewer, a warp of a prompt kernel is not even full.
constexpr int kMinPromptTokens = 16;

struct AttentionPlan {
  Kernel<AttentionArguments> kernel = nullptr;
  std::int64_t blocks = 0;
  int threads = kSpanThreads;
  bool loops = false;    // The kernel takes more jobs than it has blocks.
  bool appends = false;  // It needs no launch before it.
  int splits = 1;
  std::int64_t sums_at = 0;  // In scratch, after the softmaxes.
  std::int64_t scratch_bytes = 0;
};

bool IsLikeCache(const TensorView& view) {
  return view.dtype == DType::kF16 && IsWholeVectors(view);
}

// Only the device knows how long the context is, so there are splits enough for full caches.
AttentionPlan PlanAttention(const KernelLauncher& launcher, const Attention& op) {
  const std::int64_t tokens = op.q.rows;
  const AttentionKernels kernels = launcher.attention_kernels();
  const auto size = std::ranges::lower_bound(kTensorHeadSizes, op.head_size);
  const AttentionKernels::ForHeadSize tensor = kernels.tensor[size - kTensorHeadSizes.begin()];
  if (tokens >= kMinPromptTokens && tensor.prompt != nullptr) {
    return {tensor.prompt, CeilDiv(tokens, kPromptTokens) * op.heads(), kPromptThreads};
  }
  const bool has_tensor_cores = tensor.spans != nullptr;
  const std::int64_t jobs =
      tokens * op.kv_heads() *
      CeilDiv(op.heads() / op.kv_heads(), has_tensor_cores ? kTensorSpanHeads : kSpanHeads);
  AttentionPlan plan = {.kernel = has_tensor_cores ? tensor.spans : kernels.attend_spans,
                        .blocks = jobs,
                        .loops = !has_tensor_cores,
                        .appends = has_tensor_cores && IsLikeCache(op.k) && IsLikeCache(op.v)};
  const int residents = has_tensor_cores ? 2 : 3;  // On a multiprocessor, as registers allow.
  const std::int64_t splits =
      std::min<std::int64_t>({residents * launcher.multiprocessors() / jobs, kMaxAttentionSplits,
                              CeilDiv(op.key_cache.rows, AttentionArguments::kSpanMultiple)});
  if (splits <= 1) return plan;
  const std::int64_t parts = tokens * op.heads() * splits;
  plan.blocks *= splits;
  plan.splits = static_cast<int>(splits);
  plan.sums_at = RoundUp(parts * std::int64_t{sizeof(Softmax)}, Buffer::kAlignment);
  plan.scratch_bytes = plan.sums_at + parts * op.head_size * SizeOf(DType::kF32);
  return plan;
}

bool HasWholeHeads(const RopeArguments& rope) {
  const bool pairs_fit =
      rope.is_interleaved
          ? rope.pairs % 4 == 0
          : rope.pairs >= 8 && std::has_single_bit(static_cast<unsigned>(rope.pairs));
  return pairs_fit && rope.head_size % 8 == 0 && rope.head_size <= kMaxWholeHeadSize &&
         IsWholeVectors(rope.x) && IsWholeVectors(rope.y);
}

}  // namespace

absl::StatusOr<std::int64_t> AttentionScratchBytes(const KernelLauncher& launcher,
                                                   const Attention& op) {
  if (std::max({op.key_cache.rows, op.q.columns, op.q.rows * op.heads()}) > kMaxRows) {
    return Unimplemented("%d tokens of %d heads, in caches of %d rows, pass a GPU's limit of 2^30",
                         op.q.rows, op.heads(), op.key_cache.rows);
  }
  return PlanAttention(launcher, op).scratch_bytes;
}

absl::Status RunAttention(KernelLauncher& launcher, const Attention& op, const Target& target) {
  const AttentionPlan plan = PlanAttention(launcher, op);
  const AttentionKernels kernels = launcher.attention_kernels();
  const double scale = op.scale.value_or(1 / std::sqrt(op.head_size));
  const AttentionArguments arguments = {
      .q = op.q,
      .k = op.k,
      .v = op.v,
      .y = op.y,
      .key_cache = op.key_cache,
      .value_cache = op.value_cache,
      .start = Ids(op.start),
      .faults = target.faults,
      .head_size = op.head_size,
      .heads = static_cast<int>(op.heads()),
      .sharers = static_cast<int>(op.heads() / op.kv_heads()),
      .scale = static_cast<float>(scale * std::numbers::log2e),
      .appends = plan.appends,
      .splits = plan.splits,
      .softmaxes = reinterpret_cast<Softmax*>(target.scratch.data()),
      .sums = reinterpret_cast<float*>(target.scratch.data() + plan.sums_at)};
  if (!plan.appends) {
    NYBBLE_RETURN_IF_ERROR(LaunchThreads(launcher, {kernels.append, arguments},
                                         op.k.rows * op.k.columns / 8, target.stream));
  }
  NYBBLE_RETURN_IF_ERROR((plan.loops ? LaunchLooping : LaunchWhole)(
      launcher, {plan.kernel, arguments},
      {.blocks = plan.blocks, .threads = plan.threads, .is_dependent = true}, target.stream));
  if (plan.splits > 1) {
    const std::int64_t blocks = CeilDiv(op.y.rows * op.y.columns / 8 * kLanes, kBlockThreads);
    NYBBLE_RETURN_IF_ERROR(LaunchWhole(launcher, {kernels.merge_spans, arguments},
                                       {.blocks = blocks, .is_dependent = true}, target.stream));
  }
  if (!RoundsToCaches(op)) return absl::OkStatus();
  return LaunchThreads(launcher, {kernels.check_range, arguments}, op.y.rows * kBlockThreads,
                       target.stream);
}

absl::Status RunRope(KernelLauncher& launcher, const Rope& op, const Target& target) {
  void* stream = target.stream;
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
                             .faults = target.faults};
  const AttentionKernels kernels = launcher.attention_kernels();
  const std::int64_t heads = op.y.columns / op.head_size;
  if (HasWholeHeads(arguments)) {
    arguments.head_shift = std::bit_width(static_cast<unsigned>(op.head_size / 8 - 1));
    arguments.token_blocks =
        static_cast<int>(CeilDiv(heads << arguments.head_shift, kBlockThreads));
    const std::int64_t blocks = op.y.rows * arguments.token_blocks;
    if (blocks <= kMaxGridThreads / kBlockThreads) {
      return LaunchWhole(launcher, {kernels.rope_whole, arguments},
                         {.blocks = blocks, .is_dependent = true}, stream);
    }
  }
  return LaunchThreads(launcher, {kernels.rope, arguments}, op.y.rows * heads * kLanes, stream);
}

absl::Status RunArgMax(KernelLauncher& launcher, const ArgMax& op, void* stream) {
  const ArgMaxArguments arguments = {op.x, Ids(op.ids), op.require_finite};
  const std::int64_t threads = RoundUp(CeilDiv(op.x.columns, 8), kLanes);
  return LaunchLooping(
      launcher, {launcher.attention_kernels().arg_max, arguments},
      {.blocks = op.x.rows,
       .threads = static_cast<int>(std::min<std::int64_t>(threads, kArgMaxThreads)),
       .is_dependent = true},
      stream);
}

}  // namespace nybble::gpu
