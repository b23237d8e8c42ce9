// Attention for a few tokens, on tensor cores. Its time is that of reading the caches.
//
// A block takes one token, a span of its keys, and up to 8 query heads that share them. Its warps
// take 16 keys at a time, straight into registers, and meet once to merge their parts.
//
// Scores are queries times keys, which leaves lane 4h + c with four of head h's. As weights those
// are a B operand, so the sums are values times weights: lane 4o + c has octet o of every 64
// columns, for heads 2c and 2c + 1.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_SPAN_ATTENTION_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_SPAN_ATTENTION_CUH_

#include <cstdint>

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/matrix/kernels/attention_operands.cuh"
#include "backends/gpu/matrix/kernels/copies.cuh"
#include "backends/gpu/matrix/kernels/rotated_heads.cuh"
#include "backends/gpu/matrix/kernels/span_parts.cuh"

namespace nybble::gpu {

template <typename Math, int kHeadSize, bool kHasBytes, bool kRotates = false>
class TensorSpanBlock {
  static constexpr int kKeys = kKeyGroup;  // Of a warp, at a time.
  static constexpr int kWarps = kSpanThreads / kLanes;
  static constexpr int kOctets = kHeadSize / Octet::kSize;
  static constexpr int kRuns = kHeadSize / kRunColumns;
  static constexpr int kOwnOctets = kOctets / 8;
  static constexpr bool kLoadsEarly = kHeadSize <= 128;  // As registers allow.
  static constexpr int kStep = kWarps * kKeys;
  using Query = HeadQuery<Math, kRuns>;
  using Parts = SpanParts<Math, kHeadSize>;
  using Heads = RotatedHeads<Math, kHeadSize>;

 public:
  NYBBLE_DEVICE TensorSpanBlock(const AttentionArguments& arguments, typename Parts::Shared& shared)
      : arguments_(arguments), parts_(arguments, job_, shared) {}

  NYBBLE_DEVICE void Run() {
    if (Math::StartsEarly() && !kHasBytes) PrefetchFirstKeys();
    Math::WaitForPrerequisites();
    if (!arguments_.takes_singles) ReportBadSequences(arguments_);
    if (!Begin()) return MergeForOthers();
    const int head = job_.first_head + lane_ / 4;
    const bool exists = lane_ / 4 < job_.heads;
    const int size = arguments_.head_size;
    Attend(arguments_.appends ? Query(arguments_, FloatsAt(arguments_.q, span_.row, head * size),
                                      exists ? size : 0)
                              : Query(arguments_, span_.row, head, exists));
  }

  // If its inputs are settled, the first keys and values are in registers before the token exists.
  NYBBLE_DEVICE void Run(const RotatingArguments& arguments, typename Heads::Shared& shared) {
    if (!arguments.is_settled) Math::WaitForPrerequisites();
    Heads heads(arguments, job_, shared);
    if (!Begin()) {
      Math::FollowPrevious();
      return MergeForOthers();
    }
    heads.Prepare(span_.row);
    if (arguments.is_settled) PrefetchNextKeys();
    Math::FollowPrevious();
    heads.Stage();
    staged_ = &shared;
    Attend(Query(arguments_, shared.query(lane_ / 4), lane_ / 4 < job_.heads ? kHeadSize : 0));
  }

 private:
  // Starts the first loads, unless the block has no keys.
  NYBBLE_DEVICE bool Begin() {
    span_ = Span::Of(arguments_, job_.slot, job_.split);
    if (!span_.IsEmpty()) {
      page_ = PageOf(FirstKey());
      next_page_ = PageOf(FirstKey() + kStep);
    }
    parts_.Expect(span_);
    if (span_.IsEmpty()) return false;
    if (kLoadsEarly) LoadKeys(page_, FirstKey());
    if (kLoadsEarly) LoadValues(page_, FirstKey());
    softmax_ = FirstSoftmax<Math>(arguments_, job_.first_head + lane_ / 4,
                                  job_.split == 0 && thread_ % 4 == 0 && thread_ / 4 < job_.heads,
                                  kLargestWeight);
    return true;
  }

  NYBBLE_DEVICE int FirstKey() const { return (span_.keys.first & -kKeys) + warp_ * kKeys; }

  NYBBLE_DEVICE void MergeForOthers() const {
    if (parts_.is_cluster() && span_.extent != 0) parts_.Finish(span_);
  }

  NYBBLE_DEVICE void Attend(const Query& query) {
    const int ahead_of_wave = (warp_ - FirstInWave<Math>(warp_)) * kKeys;
    NYBBLE_ROLLED
    for (int first = FirstKey(); first - ahead_of_wave <= span_.keys.last; first += kStep) {
      const int next = first + kStep;
      const bool loads_next = kLoadsEarly && next - ahead_of_wave <= span_.keys.last;
      const bool meets_token = kRotates && first + kKeys > span_.position;
      const int later_page = PageOf(next + kStep);
      if (!kLoadsEarly) LoadKeys(page_, first);
      if (meets_token) TakeStagedKey(first);
      float weights[4];
      TurnToHalves(keys_);
      Score(query, first, weights);
      if (!kLoadsEarly) {
        Math::SyncLanes();  // Or else the values are loaded while the keys still need registers.
        LoadValues(page_, first);
      }
      if (loads_next) LoadKeys(next_page_, next);
      Weigh(weights);
      if (meets_token) TakeStagedValue(first);
      TurnToHalves(values_);
      AddValues(weights);
      if (loads_next) LoadValues(next_page_, next);
      page_ = next_page_;
      next_page_ = later_page;
    }
    if (!parts_.is_cluster() || FirstKey() <= span_.keys.last) GiveParts();
    if (arguments_.appends && job_.split == 0 && job_.first_head % arguments_.sharers == 0)
      Append();
    parts_.Finish(span_);
  }

  // While the kernels before it run, this guesses from a length and pages that they may yet change.
  // The reads are volatile, so that they leave nothing stale in the multiprocessor's cache.
  NYBBLE_DEVICE void PrefetchFirstKeys() const {
    const auto peek = [](const volatile std::int32_t* address) { return *address; };
    if (!arguments_.takes_singles || arguments_.pages.ids == nullptr) return;
    const int length = peek(arguments_.batch.lengths + job_.slot);
    if (length < 1 || length > arguments_.batch.capacity) return;
    const Span span = Span::OfRow(arguments_, {.count = 1, .start = length - 1}, 0, job_.split);
    if (span.IsEmpty()) return;
    NYBBLE_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      const int ahead = (turn * kSpanThreads + thread_) / 2;
      const int key = span.keys.first + min(ahead, span.keys.last - span.keys.first);
      PrefetchHead(arguments_.pages.RowIn(peek(arguments_.pages.EntryOf(job_.slot, key)), key));
    }
  }

  // Those of this warp's second turn.
  NYBBLE_DEVICE void PrefetchNextKeys() const {
    const int key = FirstKey() + kStep + lane_ / 2;
    if (key <= span_.keys.last) PrefetchHead(arguments_.pages.RowIn(next_page_, key));
  }

  // Even threads take the key, and odd ones the value.
  NYBBLE_DEVICE void PrefetchHead(int row) const {
    constexpr int kLineValues = 64;
    const std::uint16_t* head = thread_ % 2 == 0
                                    ? FloatsAt(arguments_.keys.heads, row, cache_column_)
                                    : FloatsAt(arguments_.values.heads, row, cache_column_);
    NYBBLE_UNROLL
    for (int column = 0; column < kHeadSize; column += kLineValues) {
      if (column < arguments_.head_size) Math::Prefetch(head + column);
    }
  }

  // Keys outside the span repeat its nearest.
  NYBBLE_DEVICE int InSpan(int key) const {
    return max(span_.keys.first, min(key, span_.keys.last));
  }
  NYBBLE_DEVICE int PageOf(int key) const {
    return arguments_.pages.PageOf(span_.sequence, InSpan(key));
  }
  NYBBLE_DEVICE bool Exists(int octet) const {
    return octet * Octet::kSize < (kRotates ? kHeadSize : arguments_.head_size);
  }

  // Loads every `kApart`th octet of a key's head, from `first` on. No block reads what another
  // appends.
  template <int kApart, int kCount>
  NYBBLE_DEVICE void Load(const AttentionCall::Cache& cache, const TensorView& fresh, int page,
                          int key, int first, CachedOctet (&octets)[kCount]) const {
    key = InSpan(key);
    const int row = arguments_.pages.RowIn(page, key);
    const auto load_each = [&](const auto& load) {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        octets[i] = {};
        if (Exists(first + i * kApart)) load(octets[i], (first + i * kApart) * Octet::kSize);
      }
    };
    if constexpr (kHasBytes) {
      return load_each([&](CachedOctet& octet, int column) {
        octet.LoadBytes(cache, row, job_.kv_head, cache_column_ + column);
      });
    }
    const bool is_fresh = arguments_.appends && key == span_.position;
    const std::uint16_t* head = is_fresh && !kRotates ? FloatsAt(fresh, span_.row, cache_column_)
                                                      : FloatsAt(cache.heads, row, cache_column_);
    load_each([&](CachedOctet& octet, int column) {
      if (!(kRotates && is_fresh)) octet.LoadFloats(head + column);
    });
  }
  NYBBLE_DEVICE void LoadKeys(int page, int first) {
    if (!arguments_.pages.Has(page)) arguments_.faults->bad_id = 1;
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      Load<4>(arguments_.keys, arguments_.k, page, first + 8 * i + lane_ / 4, lane_ % 4, keys_[i]);
    }
  }
  NYBBLE_DEVICE void LoadValues(int page, int first) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      Load<8>(arguments_.values, arguments_.v, page, first + OwnKey(i), lane_ / 4, values_[i]);
    }
  }
  // These fill in what the loads left out.
  NYBBLE_DEVICE void TakeStagedKey(int first) {
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i) {
      if (first + i / kRuns * 8 + lane_ / 4 >= span_.position)
        keys_[i / kRuns][i % kRuns].LoadFloats(staged_->key() + i % kRuns * 4 + lane_ % 4);
    }
  }
  NYBBLE_DEVICE void TakeStagedValue(int first) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kOwnOctets; ++i) {
      if (first + OwnKey(i / kOwnOctets) < span_.position) continue;
      values_[i / kOwnOctets][i % kOwnOctets].LoadFloats(staged_->value() + i % kOwnOctets * 8 +
                                                         lane_ / 4);
    }
  }
  template <int kRows, int kCount>
  NYBBLE_DEVICE void TurnToHalves(CachedOctet (&octets)[kRows][kCount]) const {
    if constexpr (kHasBytes) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRows * kCount; ++i) {
        octets[i / kCount][i % kCount].template TurnBytesToHalves<Math>();
      }
    }
  }

  // The last warp has the least else to do.
  NYBBLE_DEVICE void Append() const {
    if (warp_ != kWarps - 1 || !Exists(lane_)) return;
    const int column = cache_column_ + lane_ * Octet::kSize;
    HeldVector key;
    HeldVector value;
    if constexpr (kRotates) {
      key.Load(staged_->key() + lane_);
      value.Load(staged_->value() + lane_);
    } else {
      key.Load(FloatsAt(arguments_.k, span_.row, column));
      value.Load(FloatsAt(arguments_.v, span_.row, column));
    }
    const int page = arguments_.pages.PageOf(span_.sequence, span_.position);
    if (!arguments_.pages.Has(page)) return;
    const int row = arguments_.pages.RowIn(page, span_.position);
    key.Store(FloatsAt(arguments_.keys.heads, row, column));
    value.Store(FloatsAt(arguments_.values.heads, row, column));
  }

  NYBBLE_DEVICE void Score(const Query& query, int first, float (&scores)[4]) const {
    float sums[2][4] = {};
    NYBBLE_UNROLL
    for (int step = 0; step < 2 * kRuns; ++step) {
      const std::uint32_t* words = &query.runs[step / 2].words[step % 2 * 2];
      const std::uint32_t operand[] = {words[0], 0, words[1], 0};
      Math::MultiplyNarrow(sums[0], operand, &keys_[0][step / 2].words[step % 2 * 2]);
      Math::MultiplyNarrow(sums[1], operand, &keys_[1][step / 2].words[step % 2 * 2]);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] = sums[i / 2][i % 2] * query.scale;
    if (arguments_.soft_cap != 0) {
      NYBBLE_UNROLL
      for (float& score : scores) score = Capped(arguments_, score);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (InSpan(first + OwnKey(i)) != first + OwnKey(i)) scores[i] = -INFINITY;
    }
  }

  // Of the four for which this lane has scores and values.
  NYBBLE_DEVICE int OwnKey(int i) const { return i / 2 * 8 + lane_ % 4 * 2 + i % 2; }

  // Turns scores into weights.
  NYBBLE_DEVICE void Weigh(float (&scores)[4]) {
    float largest = softmax_.largest;
    NYBBLE_UNROLL
    for (const float score : scores) largest = fmaxf(largest, score);
    largest = Math::MergeLanes(largest, [](float a, float b) { return fmaxf(a, b); }, 4);
    const float kept = exp2f(softmax_.largest - largest);
    softmax_ = {largest, softmax_.total * kept};
    NYBBLE_UNROLL
    for (float& score : scores) {
      score = WeightOf(score, largest);
      softmax_.total += score;
    }
    NYBBLE_UNROLL
    for (int head = 0; head < 2; ++head) {
      const float share = Math::FromLane(kept, 4 * (lane_ % 4 * 2 + head));
      NYBBLE_UNROLL
      for (int i = 0; i < 8 * kOwnOctets; ++i) sums_[i / 2][i % 2 * 2 + head] *= share;
    }
  }

  // A word's two columns are rows o and o + 8 of the A operand.
  NYBBLE_DEVICE void AddValues(const float (&weights)[4]) {
    const std::uint32_t halves[] = {Math::RoundToHalves(weights[0], weights[1]),
                                    Math::RoundToHalves(weights[2], weights[3])};
    NYBBLE_UNROLL
    for (int word = 0; word < 4 * kOwnOctets; ++word) {
      std::uint32_t operand[4];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        operand[i] = Math::PermuteBytes(values_[i / 2 * 2][word / 4].words[word % 4],
                                        values_[i / 2 * 2 + 1][word / 4].words[word % 4],
                                        i % 2 == 0 ? 0x5410 : 0x7632);
      }
      Math::MultiplyNarrow(sums_[word], operand, halves);
    }
  }

  NYBBLE_DEVICE void GiveParts() const {
    const float total = Math::SumAmongLanes(softmax_.total, 4);
    if (lane_ / 4 < job_.heads) parts_.Give(lane_ / 4, {softmax_.largest, total});
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kOwnOctets; ++i) {
      const int head = lane_ % 4 * 2 + i % 2;
      Octet sums;
      NYBBLE_UNROLL
      for (int j = 0; j < Octet::kSize; ++j)
        sums.values[j] = sums_[i / 2 * 4 + j / 2][j % 2 * 2 + i % 2];
      if (head < job_.heads) parts_.Give(head, i / 2 * 8 + lane_ / 4, sums);
    }
  }

  const AttentionArguments& arguments_;
  const SpanJob job_ = SpanJob::At(arguments_, blockIdx.x, kTensorSpanHeads);
  const Parts parts_;
  const int cache_column_ = job_.kv_head * arguments_.stored_size();
  const int thread_ = static_cast<int>(threadIdx.x);
  const int warp_ = thread_ / kLanes;
  const int lane_ = thread_ % kLanes;
  Span span_;
  int page_ = 0;
  int next_page_ = 0;
  const typename Heads::Shared* staged_ = nullptr;
  CachedOctet keys_[2][kRuns];
  CachedOctet values_[4][kOwnOctets];
  Softmax softmax_ = {kLowestScore, 0};  // Its total is by lane.
  float sums_[4 * kOwnOctets][4] = {};   // By word, then column, then head.
};

template <typename Math, int kHeadSize, bool kHasBytes>
__global__ void __launch_bounds__(kSpanThreads, 2)
    AttendTensorSpans(const AttentionArguments arguments) {
  if constexpr (AttendsWithMatrices(Math::kUnit, kHeadSize)) {
    __shared__ typename SpanParts<Math, kHeadSize>::Shared parts;
    Math::ReleaseDependents();
    TensorSpanBlock<Math, kHeadSize, kHasBytes>(arguments, parts).Run();
  }
}

template <typename Math, int kHeadSize>
__global__ void __launch_bounds__(kSpanThreads, 2)
    RotateAndAttend(const NYBBLE_GRID_CONSTANT RotatingArguments arguments) {
  if constexpr (RotatesInAttention(Math::kUnit, kHeadSize)) {
    __shared__ typename SpanParts<Math, kHeadSize>::Shared parts;
    __shared__ typename RotatedHeads<Math, kHeadSize>::Shared heads;
    if (blockIdx.x < arguments.span_blocks) {
      using Block = TensorSpanBlock<Math, kHeadSize, /*kHasBytes=*/false, /*kRotates=*/true>;
      return Block(arguments.attention, parts).Run(arguments, heads);
    }
    // The grid is whole clusters, so its last blocks may have no work.
    const unsigned block = blockIdx.x - arguments.span_blocks;
    if (block < arguments.rope.y.rows * arguments.rope.token_blocks)
      RotateRunOfHeads<Math, kSpanThreads>(arguments.rope, block, heads.turns);
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_SPAN_ATTENTION_CUH_
