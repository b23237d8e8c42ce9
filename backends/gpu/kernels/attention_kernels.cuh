// Attention on any GPU, in f32. Its time is that of reading the caches.
//
// A block takes one token, a span of its keys, and up to four query heads that share them. A team
// of lanes, with 8 of a head's values each, takes a key at a time and keeps a running softmax for
// each head. The teams' parts are merged in shared memory, and the spans' parts by a second kernel.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_ATTENTION_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_ATTENTION_KERNELS_CUH_

#include <cfloat>
#include <cstdint>

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/token_kernels.cuh"

namespace nybble::gpu {

// Over no keys. It is finite, so that differences are never NaN.
inline constexpr float kLowestScore = -FLT_MAX;

NYBBLE_DEVICE void AddScaled(Octet& sums, const Octet& values, float scale) {
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i)
    sums.values[i] = fmaf(values.values[i], scale, sums.values[i]);
}

// A run of a token's keys. There is nothing to do unless `count` is positive.
struct Span {
  int first;
  int count;
  bool is_alone;
};

// One token, one of its spans, and query heads that share a head of the caches.
struct SpanJob {
  int token;
  int split;
  int first_head;
  int heads;

  static NYBBLE_DEVICE unsigned ForEachToken(const AttentionArguments& arguments, int most_heads) {
    return arguments.heads / arguments.sharers * CeilDiv(arguments.sharers, most_heads) *
           arguments.splits;
  }

  // The last tokens, which have the most keys, come first.
  static NYBBLE_DEVICE SpanJob At(const AttentionArguments& arguments, unsigned index,
                                  int most_heads) {
    const unsigned token_jobs = ForEachToken(arguments, most_heads);
    const int runs = CeilDiv(arguments.sharers, most_heads);
    const auto in_token = static_cast<int>(index % token_jobs);
    const int run = in_token / arguments.splits;
    const int sharer = run % runs * most_heads;
    return {.token = static_cast<int>(arguments.q.rows - 1 - index / token_jobs),
            .split = in_token % arguments.splits,
            .first_head = run / runs * arguments.sharers + sharer,
            .heads = min(most_heads, arguments.sharers - sharer)};
  }

  NYBBLE_DEVICE Span SpanAt(const AttentionArguments& arguments, int start) const {
    const int keys = start + token + 1;
    const int length = arguments.SpanOf(keys);
    return {split * length, min(length, keys - split * length), length >= keys};
  }
};

// What some of a token's keys give 8 values of one head.
struct SpanPart {
  Softmax softmax = {kLowestScore, 0};
  Octet sums = {};

  // Of the parts at every `step`th place below `end`.
  static NYBBLE_DEVICE SpanPart Merge(const Softmax* softmaxes, const Octet* sums, int end,
                                      int step) {
    SpanPart whole;
    float& largest = whole.softmax.largest;
    for (int i = 0; i < end; i += step) largest = fmaxf(largest, softmaxes[i].largest);
    for (int i = 0; i < end; i += step) {
      const float share = exp2f(softmaxes[i].largest - largest);
      whole.softmax.total = fmaf(softmaxes[i].total, share, whole.softmax.total);
      AddScaled(whole.sums, sums[i], share);
    }
    return whole;
  }

  // Writes y if the span is the token's only one, and otherwise scratch. `head` is of the job's.
  template <typename Math>
  NYBBLE_DEVICE void Store(const AttentionArguments& arguments, const SpanJob& job, int head,
                           int column, bool is_alone) const {
    head += job.first_head;
    if (is_alone) {
      Octet outputs = sums;
      ScaleEach(outputs, __fdividef(1, softmax.total));
      StoreOctet<Math>(arguments.y, job.token, head * arguments.head_size + column, outputs);
      return;
    }
    const int part = (job.token * arguments.heads + head) * arguments.splits + job.split;
    if (column == 0) arguments.softmaxes[part] = softmax;
    StoreVectors<Math>(arguments.sums + std::int64_t{part} * arguments.head_size + column,
                       DType::kF32, sums);
  }
};

template <typename Math>
class SpanBlock {
  static constexpr int kKeysAtOnce = 4;  // For each team, so that enough loads are in flight.

 public:
  struct Shared {
    Softmax softmaxes[kSpanHeads][kSpanThreads];
    alignas(16) Octet sums[kSpanHeads][kSpanThreads];
  };

  NYBBLE_DEVICE SpanBlock(const AttentionArguments& arguments, Shared& shared, const SpanJob& job)
      : arguments_(arguments), shared_(shared), job_(job) {
    while (team_lanes_ * Octet::kSize < arguments.head_size) team_lanes_ *= 2;
    column_ = thread_ % team_lanes_ * Octet::kSize;
    NYBBLE_UNROLL
    for (int head = 0; head < kSpanHeads; ++head) {
      softmaxes_[head] = {kLowestScore, 0};
      if (head >= job.heads || column_ >= arguments.head_size) continue;
      queries_[head] =
          LoadOctet<Math>(arguments.q, job.token, ColumnOf(job.first_head + head, column_));
    }
  }

  NYBBLE_DEVICE void Attend(int first_key, int count) {
    const int teams = kSpanThreads / team_lanes_;
    const std::int64_t column = ColumnOf(job_.first_head / arguments_.sharers, column_);
    NYBBLE_ROLLED
    for (int done = 0; done < count; done += kKeysAtOnce * teams) {
      StoredOctet keys[kKeysAtOnce] = {};
      StoredOctet values[kKeysAtOnce] = {};
      bool exist[kKeysAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        const int index = done + i * teams + thread_ / team_lanes_;
        exist[i] = index < count;
        if (!exist[i] || column_ >= arguments_.head_size) continue;
        keys[i].Load(arguments_.key_cache.Address(first_key + index, column), DType::kF16);
        values[i].Load(arguments_.value_cache.Address(first_key + index, column), DType::kF16);
      }
      AddKeys(keys, values, exist);
    }
  }

  NYBBLE_DEVICE void Finish(bool is_alone) const {
    NYBBLE_UNROLL
    for (int head = 0; head < kSpanHeads; ++head) {
      shared_.softmaxes[head][thread_] = softmaxes_[head];
      shared_.sums[head][thread_] = sums_[head];
    }
    __syncthreads();
    if (const int head = thread_ / team_lanes_;
        head < job_.heads && column_ < arguments_.head_size) {
      const int first = thread_ % team_lanes_;
      const SpanPart part = SpanPart::Merge(&shared_.softmaxes[head][first],
                                            &shared_.sums[head][first], kSpanThreads, team_lanes_);
      part.Store<Math>(arguments_, job_, head, column_, is_alone);
    }
    __syncthreads();
  }

 private:
  NYBBLE_DEVICE std::int64_t ColumnOf(std::int64_t head, int column) const {
    return head * arguments_.head_size + column;
  }

  NYBBLE_DEVICE void AddKeys(const StoredOctet* keys, const StoredOctet* values,
                             const bool* exist) {
    float scores[kSpanHeads][kKeysAtOnce] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const Octet key = Widen<Math>(keys[i], DType::kF16);
      NYBBLE_UNROLL
      for (int j = 0; j < kSpanHeads * Octet::kSize; ++j) {
        float& score = scores[j % kSpanHeads][i];
        score = fmaf(queries_[j % kSpanHeads].values[j / kSpanHeads], key.values[j / kSpanHeads],
                     score);
      }
    }
    NYBBLE_ROLLED
    for (int apart = team_lanes_ / 2; apart > 0; apart /= 2) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSpanHeads * kKeysAtOnce; ++i) {
        float& score = scores[i / kKeysAtOnce][i % kKeysAtOnce];
        score += Math::FromLaneApart(score, apart);
      }
    }
    NYBBLE_UNROLL
    for (int head = 0; head < kSpanHeads; ++head) {
      Softmax& softmax = softmaxes_[head];
      float largest = softmax.largest;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        scores[head][i] = exist[i] ? scores[head][i] * arguments_.scale : -INFINITY;
        largest = fmaxf(largest, scores[head][i]);
      }
      const float kept = exp2f(softmax.largest - largest);
      softmax = {largest, softmax.total * kept};
      ScaleEach(sums_[head], kept);
      NYBBLE_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        const float weight = exp2f(scores[head][i] - largest);
        softmax.total += weight;
        AddScaled(sums_[head], Widen<Math>(values[i], DType::kF16), weight);
      }
    }
  }

  const AttentionArguments& arguments_;
  Shared& shared_;
  const SpanJob job_;
  const int thread_ = static_cast<int>(threadIdx.x);
  int team_lanes_ = 1;
  int column_;  // Of this thread's values, in a head.
  Octet queries_[kSpanHeads] = {};
  Softmax softmaxes_[kSpanHeads];
  Octet sums_[kSpanHeads] = {};
};

template <typename Math>
__global__ void __launch_bounds__(kSpanThreads, 2) AttendSpans(const AttentionArguments arguments) {
  __shared__ typename SpanBlock<Math>::Shared shared;
  const auto jobs =
      static_cast<unsigned>(arguments.q.rows) * SpanJob::ForEachToken(arguments, kSpanHeads);
  Math::FollowPrevious();
  const int start = *arguments.start;
  if (!arguments.FitsAt(start)) return;
  for (unsigned index = blockIdx.x; index < jobs; index += gridDim.x) {
    const SpanJob job = SpanJob::At(arguments, index, kSpanHeads);
    const Span span = job.SpanAt(arguments, start);
    if (span.count <= 0) continue;
    SpanBlock<Math> block(arguments, shared, job);
    block.Attend(span.first, span.count);
    block.Finish(span.is_alone);
  }
}

// A group of lanes takes 8 values of y, and each lane one span's part of them.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 2) MergeSpans(const AttentionArguments arguments) {
  const auto split = static_cast<int>(threadIdx.x % kLanes);
  const auto head_octets = static_cast<unsigned>(arguments.head_size / Octet::kSize);
  const unsigned token_octets = head_octets * arguments.heads;
  const unsigned octet = (blockIdx.x * kBlockThreads + threadIdx.x) / kLanes;
  const auto token = static_cast<int>(octet / token_octets);
  const unsigned part = octet / head_octets * arguments.splits + min(split, arguments.splits - 1);
  const float* sums = arguments.sums + (part * head_octets + octet % head_octets) * Octet::kSize;
  if (token >= arguments.y.rows) return;
  Math::FollowPrevious();
  // All three loads start at once, though only `start` says whether the part was written.
  const int start = *arguments.start;
  SpanPart own = {arguments.softmaxes[part], LoadVectors<Math>(sums, DType::kF32)};
  if (!arguments.FitsAt(start)) return;
  const Span span = SpanJob{token, min(split, arguments.splits - 1), 0, 0}.SpanAt(arguments, start);
  if (span.is_alone) return;
  if (span.count <= 0 || split >= arguments.splits) own = {};
  const float largest =
      Math::MergeLanes(own.softmax.largest, [](float a, float b) { return fmaxf(a, b); });
  const float share = exp2f(own.softmax.largest - largest);
  ScaleEach(own.sums, share);
  const float total = Math::SumAmongLanes(own.softmax.total * share);
  NYBBLE_UNROLL
  for (float& sum : own.sums.values) sum = Math::SumAmongLanes(sum);
  ScaleEach(own.sums, __fdividef(1, total));
  if (split == 0)
    StoreOctet<Math>(arguments.y, token, octet % token_octets * Octet::kSize, own.sums);
}

template <typename Math>
AttentionKernels MakeAttentionKernels() {
  return {.rope = &RotateHeads<Math>,
          .rope_whole = &RotateWholeHeads<Math>,
          .arg_max = &FindLargest<Math>,
          .append = &AppendToCaches<Math>,
          .attend_spans = &AttendSpans<Math>,
          .merge_spans = &MergeSpans<Math>,
          .check_range = &CheckCacheRange<Math>};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_ATTENTION_KERNELS_CUH_
