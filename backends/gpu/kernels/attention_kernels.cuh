// Attention on any GPU, in f32. Its time is that of reading the caches.
//
// A block takes one token, a span of its keys, and up to four query heads that share them. A team
// of lanes, with 8 or 16 of a head's values each, takes a key at a time and keeps a running softmax
// for each head. The teams' parts are merged in shared memory, and the spans' parts by a second
// kernel.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_ATTENTION_KERNELS_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_ATTENTION_KERNELS_CUH_

#include <cfloat>
#include <cstdint>

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/cache_kernels.cuh"
#include "backends/gpu/kernels/cooperation.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/kernels/sample_kernel.cuh"
#include "backends/gpu/kernels/token_kernels.cuh"

namespace nybble::gpu {

// Over no keys. It is finite, so that differences are never NaN.
inline constexpr float kLowestScore = -FLT_MAX;

NYBBLE_DEVICE void AddScaled(Octet& sums, const Octet& values, float scale) {
  NYBBLE_UNROLL
  for (int i = 0; i < Octet::kSize; ++i)
    sums.values[i] = fmaf(values.values[i], scale, sums.values[i]);
}

// What a head's softmax starts from. One of the threads that share it `counts_sink`. `unit` is the
// weight of the largest score.
template <typename Math>
NYBBLE_DEVICE Softmax FirstSoftmax(const AttentionArguments& arguments, int head, bool counts_sink,
                                   float unit = 1) {
  constexpr float kLog2E = 1.44269504F;
  if (arguments.sinks.data == nullptr || !counts_sink) return {kLowestScore, 0};
  const float sink = LoadElement<Math>(arguments.sinks, 0, head) * kLog2E;
  const float largest = fmaxf(sink, kLowestScore);
  return {largest, unit * exp2f(sink - largest)};
}

NYBBLE_DEVICE float Capped(const AttentionArguments& arguments, float score) {
  return arguments.soft_cap * tanhf(__fdividef(score, arguments.soft_cap));
}

// A run of one token's keys.
struct Span {
  int sequence = 0;
  int row = 0;
  int position = 0;
  KeyRange keys = {0, -1};
  bool is_alone = true;  // There is nothing to merge it with.
  // The token's spans are this long, and together cover this many keys from the start of a group.
  int length = 0;
  int extent = 0;

  NYBBLE_DEVICE bool IsEmpty() const { return keys.last < keys.first; }

  static NYBBLE_DEVICE Span Of(const AttentionArguments& arguments, int slot, int split) {
    const bool is_single = arguments.takes_singles;
    const SequenceRows rows =
        is_single ? arguments.batch.RowsOf(slot) : arguments.batch.RowsAround(slot);
    if (is_single && rows.count < 0) arguments.faults->bad_id = 1;
    if (is_single ? rows.count != 1 : !rows.Has(slot)) return {};
    return OfRow(arguments, rows, is_single ? rows.first : slot, split);
  }

  // Spans meet between groups of keys.
  static NYBBLE_DEVICE Span OfRow(const AttentionArguments& arguments, const SequenceRows& rows,
                                  int row, int split) {
    const KeyRange seen = arguments.KeysSeenFrom(rows.PositionOf(row), rows.length());
    const int base = seen.first & -kKeyGroup;
    const int length = arguments.SpanOf(seen.last + 1 - base);
    const int first = base + split * length;
    return {.sequence = rows.sequence,
            .row = row,
            .position = rows.PositionOf(row),
            .keys = {max(first, seen.first), first + min(length - 1, seen.last - first)},
            .is_alone = length > seen.last - base,
            .length = length,
            .extent = seen.last + 1 - base};
  }
};

// One token, one of its spans, and query heads that share a head of the caches.
struct SpanJob {
  int slot;
  int split;
  int kv_head;
  int first_head;
  int heads;

  static NYBBLE_DEVICE unsigned ForEachSlot(const AttentionArguments& arguments, int most_heads) {
    return arguments.kv_heads * CeilDiv(arguments.sharers, most_heads) * arguments.splits;
  }

  // A sequence's last tokens, which have the most keys, come first.
  static NYBBLE_DEVICE SpanJob At(const AttentionArguments& arguments, unsigned index,
                                  int most_heads) {
    const unsigned slot_jobs = ForEachSlot(arguments, most_heads);
    const int runs = CeilDiv(arguments.sharers, most_heads);
    const auto in_slot = static_cast<int>(index % slot_jobs);
    const int run = in_slot / arguments.splits;
    const int sharer = run % runs * most_heads;
    return {.slot = arguments.slots - 1 - static_cast<int>(index / slot_jobs),
            .split = in_slot % arguments.splits,
            .kv_head = run / runs,
            .first_head = run / runs * arguments.sharers + sharer,
            .heads = min(most_heads, arguments.sharers - sharer)};
  }
};

// What some of a token's keys give 8 values of one head.
struct SpanPart {
  Softmax softmax = {kLowestScore, 0};
  Octet sums = {};

  // Of `count` parts, whose members the functions give. A `kMost` above one unrolls the loops.
  template <int kMost, typename SoftmaxOf, typename SumsOf>
  static NYBBLE_DEVICE SpanPart Merge(int count, const SoftmaxOf& softmax_of,
                                      const SumsOf& sums_of) {
    const auto for_each = [&](const auto& visit) {
#pragma unroll kMost
      for (int i = 0; i < (kMost > 1 ? kMost : count); ++i) {
        if (i < count) visit(i);
      }
    };
    SpanPart whole;
    float& largest = whole.softmax.largest;
    for_each([&](int i) { largest = fmaxf(largest, softmax_of(i).largest); });
    for_each([&](int i) {
      const float share = exp2f(softmax_of(i).largest - largest);
      whole.softmax.total = fmaf(softmax_of(i).total, share, whole.softmax.total);
      AddScaled(whole.sums, sums_of(i), share);
    });
    return whole;
  }

  // All 32 lanes call it, and each gets the whole of its aligned run of `width` lanes.
  template <typename Math>
  NYBBLE_DEVICE void MergeAmongLanes(int width = kLanes) {
    const float largest =
        Math::MergeLanes(softmax.largest, [](float a, float b) { return fmaxf(a, b); }, width);
    const float share = exp2f(softmax.largest - largest);
    softmax = {largest, softmax.total * share};
    ScaleEach(sums, share);
    for (int apart = width / 2; apart > 0; apart /= 2) {
      softmax.total += Math::FromLaneApart(softmax.total, apart);
      NYBBLE_UNROLL
      for (float& sum : sums.values) sum += Math::FromLaneApart(sum, apart);
    }
  }

  // Writes y if the span is the token's only one, and otherwise scratch. `head` is of the job's.
  template <typename Math>
  NYBBLE_DEVICE void Store(const AttentionArguments& arguments, const SpanJob& job,
                           const Span& span, int head, int column) const {
    head += job.first_head;
    if (span.is_alone) {
      Octet outputs = sums;
      ScaleEach(outputs, __fdividef(1, softmax.total));
      const TensorView& y = arguments.y;
      if (arguments.appends) {
        StoreVectors<Math>(VectorAddress(y, span.row, head * arguments.head_size + column), y.dtype,
                           outputs);
      } else {
        StoreOctet<Math>(arguments.HeadOf(y, head), span.row, column, outputs);
      }
      return;
    }
    const int part = (job.slot * arguments.heads + head) * arguments.splits + job.split;
    if (column == 0) arguments.softmaxes[part] = softmax;
    StoreVectors<Math>(arguments.sums + std::int64_t{part} * arguments.stored_size() + column,
                       DType::kF32, sums);
  }
};

// A lane has `kOwn` octets of a head, and a block as many times fewer heads.
template <typename Math, int kOwn>
class SpanBlock {
 public:
  static constexpr int kHeads = kSpanHeads / kOwn;

  // By head, then by a lane's octet.
  struct Shared {
    Softmax softmaxes[kSpanHeads][kSpanThreads];
    alignas(16) Octet sums[kSpanHeads][kSpanThreads];
  };

  NYBBLE_DEVICE SpanBlock(const AttentionArguments& arguments, Shared& shared, const SpanJob& job,
                          const Span& span)
      : arguments_(arguments), shared_(shared), job_(job), span_(span) {
    while (team_lanes_ * kOwn * Octet::kSize < arguments.head_size) team_lanes_ *= 2;
    NYBBLE_UNROLL
    for (int i = 0; i < kSpanHeads; ++i) {
      const int head = job.first_head + i / kOwn;
      const bool exists = i / kOwn < job.heads;
      softmaxes_[i / kOwn] =
          FirstSoftmax<Math>(arguments, head, exists && job.split == 0 && thread_ < team_lanes_);
      if (!exists) continue;
      queries_[i] =
          LoadOctet<Math>(arguments.HeadOf(arguments.q, head), span.row, ColumnOf(i % kOwn));
    }
  }

  NYBBLE_DEVICE void Attend() {
    const int teams = kSpanThreads / team_lanes_;
    NYBBLE_ROLLED
    for (int first = span_.keys.first; first <= span_.keys.last; first += kKeysAtOnce * teams) {
      CachedOctet keys[kKeysAtOnce][kOwn] = {};
      CachedOctet values[kKeysAtOnce][kOwn] = {};
      bool exist[kKeysAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        const int key = first + i * teams + thread_ / team_lanes_;
        exist[i] = key <= span_.keys.last;
        if (!exist[i]) continue;
        const int row = CacheRow(arguments_, arguments_.pages.PageOf(span_.sequence, key), key);
        Load(arguments_.keys, row, keys[i]);
        Load(arguments_.values, row, values[i]);
      }
      float scores[kHeads][kKeysAtOnce] = {};
      Score(keys, scores);
      AddValues(scores, values, exist);
    }
  }

  NYBBLE_DEVICE void Finish() const {
    NYBBLE_UNROLL
    for (int i = 0; i < kSpanHeads; ++i) {
      shared_.softmaxes[i][thread_] = softmaxes_[i / kOwn];
      shared_.sums[i][thread_] = sums_[i];
    }
    __syncthreads();
    const int i = thread_ / team_lanes_;
    if (i / kOwn < job_.heads && ColumnOf(i % kOwn) < arguments_.head_size) {
      const int first = thread_ % team_lanes_;
      const SpanPart part = SpanPart::Merge<1>(
          kSpanThreads / team_lanes_,
          [&](int team) { return shared_.softmaxes[i][first + team * team_lanes_]; },
          [&](int team) { return shared_.sums[i][first + team * team_lanes_]; });
      part.Store<Math>(arguments_, job_, span_, i / kOwn, ColumnOf(i % kOwn));
    }
    __syncthreads();
  }

 private:
  static constexpr int kKeysAtOnce =
      4 / kOwn;  // For each team, so that enough loads are in flight.
  using Octets = CachedOctet[kKeysAtOnce][kOwn];
  using Scores = float[kHeads][kKeysAtOnce];

  // Of one of this thread's octets, in a head.
  NYBBLE_DEVICE int ColumnOf(int own) const {
    return (own * team_lanes_ + thread_ % team_lanes_) * Octet::kSize;
  }

  NYBBLE_DEVICE void Load(const AttentionCall::Cache& cache, int row, CachedOctet* octets) const {
    NYBBLE_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      if (ColumnOf(own) >= arguments_.head_size) continue;
      const int column = job_.kv_head * arguments_.stored_size() + ColumnOf(own);
      if (arguments_.cache_type() == DType::kU8) {
        octets[own].LoadBytes(cache, row, job_.kv_head, column);
      } else {
        octets[own].LoadFloats(FloatsAt(cache.heads, row, column));
      }
    }
  }

  NYBBLE_DEVICE void Score(const Octets& keys, Scores& scores) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeysAtOnce * kOwn; ++i) {
      const Octet key = keys[i / kOwn][i % kOwn].template Widen<Math>(arguments_.cache_type());
      NYBBLE_UNROLL
      for (int j = 0; j < kHeads * Octet::kSize; ++j) {
        const Octet& query = queries_[j % kHeads * kOwn + i % kOwn];
        float& score = scores[j % kHeads][i / kOwn];
        score = fmaf(query.values[j / kHeads], key.values[j / kHeads], score);
      }
    }
    const auto change_each = [&](const auto& change) {
      NYBBLE_UNROLL
      for (int i = 0; i < kHeads * kKeysAtOnce; ++i) {
        float& score = scores[i / kKeysAtOnce][i % kKeysAtOnce];
        score = change(score);
      }
    };
    NYBBLE_ROLLED
    for (int apart = team_lanes_ / 2; apart > 0; apart /= 2) {
      change_each([&](float score) { return score + Math::FromLaneApart(score, apart); });
    }
    change_each([&](float score) { return score * arguments_.scale; });
    if (arguments_.soft_cap != 0)
      change_each([&](float score) { return Capped(arguments_, score); });
  }

  NYBBLE_DEVICE void AddValues(Scores& scores, const Octets& values, const bool* exist) {
    NYBBLE_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      Softmax& softmax = softmaxes_[head];
      float largest = softmax.largest;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeysAtOnce; ++i) {
        if (!exist[i]) scores[head][i] = -INFINITY;
        largest = fmaxf(largest, scores[head][i]);
      }
      const float kept = exp2f(softmax.largest - largest);
      softmax = {largest, softmax.total * kept};
      NYBBLE_UNROLL
      for (int own = 0; own < kOwn; ++own) ScaleEach(sums_[head * kOwn + own], kept);
      NYBBLE_UNROLL
      for (float& score : scores[head]) {
        score = exp2f(score - largest);
        softmax.total += score;
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kKeysAtOnce * kOwn; ++i) {
      const Octet value = values[i / kOwn][i % kOwn].template Widen<Math>(arguments_.cache_type());
      NYBBLE_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        AddScaled(sums_[head * kOwn + i % kOwn], value, scores[head][i / kOwn]);
      }
    }
  }

  const AttentionArguments& arguments_;
  Shared& shared_;
  const SpanJob job_;
  const Span span_;
  const int thread_ = static_cast<int>(threadIdx.x);
  int team_lanes_ = 1;
  Octet queries_[kSpanHeads] = {};
  Softmax softmaxes_[kHeads];
  Octet sums_[kSpanHeads] = {};
};

template <typename Math, int kOwn>
__global__ void __launch_bounds__(kSpanThreads, 2) AttendSpans(const AttentionArguments arguments) {
  using Block = SpanBlock<Math, kOwn>;
  __shared__ typename Block::Shared shared;
  const unsigned jobs = arguments.slots * SpanJob::ForEachSlot(arguments, Block::kHeads);
  Math::FollowPrevious();
  if (!arguments.takes_singles) ReportBadSequences(arguments);
  for (unsigned index = blockIdx.x; index < jobs; index += gridDim.x) {
    const SpanJob job = SpanJob::At(arguments, index, Block::kHeads);
    const Span span = Span::Of(arguments, job.slot, job.split);
    if (span.IsEmpty()) continue;
    Block block(arguments, shared, job, span);
    block.Attend();
    block.Finish();
  }
}

// A group of lanes takes 8 values of y, and each lane one span's part of them.
template <typename Math>
__global__ void __launch_bounds__(kBlockThreads, 2) MergeSpans(const AttentionArguments arguments) {
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  const int split = min(lane, arguments.splits - 1);
  const auto head_octets = static_cast<unsigned>(arguments.stored_size() / Octet::kSize);
  const unsigned octet = (blockIdx.x * kBlockThreads + threadIdx.x) / kLanes;
  const unsigned head = octet / head_octets;  // Of all the slots'.
  const auto slot = static_cast<int>(head / arguments.heads);
  const unsigned part = head * arguments.splits + split;
  const float* sums =
      arguments.sums + (std::int64_t{part} * head_octets + octet % head_octets) * Octet::kSize;
  if (slot >= arguments.slots) return;
  Math::FollowPrevious();
  // All the loads start at once, though only the span says whether the part was written.
  SpanPart own = {arguments.softmaxes[part], LoadVectors<Math>(sums, DType::kF32)};
  const Span span = Span::Of(arguments, slot, split);
  if (span.is_alone) return;
  if (span.IsEmpty() || lane != split) own = {};
  own.MergeAmongLanes<Math>();
  ScaleEach(own.sums, __fdividef(1, own.softmax.total));
  if (lane != 0) return;
  if (const int bytes = arguments.upcoming_warp_bytes; bytes != 0)
    Math::PrefetchRange(arguments.upcoming + std::int64_t{octet} * bytes, bytes);
  StoreOctet<Math>(arguments.HeadOf(arguments.y, head % arguments.heads), span.row,
                   octet % head_octets * Octet::kSize, own.sums);
}

template <typename Math>
AttentionKernels MakeAttentionKernels() {
  return {.rope = &RotateHeads<Math>,
          .rope_whole = &RotateWholeHeads<Math>,
          .arg_max = &FindLargest<Math>,
          .sample = &SampleRows<Math>,
          .append = &AppendToCaches<Math>,
          .attend_spans = &AttendSpans<Math, 1>,
          .attend_wide_spans = &AttendSpans<Math, 2>,
          .merge_spans = &MergeSpans<Math>,
          .check_range = &CheckCacheRange<Math>};
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_ATTENTION_KERNELS_CUH_
