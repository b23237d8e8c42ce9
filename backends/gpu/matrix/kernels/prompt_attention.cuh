// Attention for a prompt, on tensor cores.
//
// A block takes 64 tokens of one head, and each warp 16 of them, whose queries and sums stay in
// registers. Keys and values pass through shared memory a tile at a time, each arriving while the
// other is in use. A tile's scores never leave registers: they update a running softmax, and become
// the A operand that meets the values. Tiles start at fixed positions, and one that a token does
// not see changes nothing for it, so a token's bits do not depend on the batch.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_PROMPT_ATTENTION_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_PROMPT_ATTENTION_CUH_

#include <cstdint>

#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"
#include "backends/gpu/kernels/elements.cuh"
#include "backends/gpu/matrix/kernels/attention_operands.cuh"
#include "backends/gpu/matrix/kernels/copies.cuh"

namespace nybble::gpu {

// Those that any of some tokens see. The last of the rows stands in for any token after it.
NYBBLE_DEVICE KeyRange KeysOfTokens(const AttentionArguments& arguments, const SequenceRows& rows,
                                    int first, int count) {
  const auto seen_by = [&](int token) {
    return arguments.KeysSeenFrom(rows.start + min(token, rows.count - 1), rows.length());
  };
  return {seen_by(first).first, seen_by(first + count - 1).last};
}

template <typename Math, int kHeadSize, bool kHasBytes>
class PromptBlock {
  // In a tile, as registers allow. Without copying ahead, several blocks must fit in 64 KiB.
  static constexpr int kKeys = kHeadSize > 128 ? 16 : Math::kUnit.copies_ahead ? 64 : 32;
  static constexpr int kOctets = kHeadSize / Octet::kSize;
  static constexpr int kRuns = kHeadSize / kRunColumns;
  static constexpr int kWarpTokens = 16;
  static constexpr int kWaveTokens = kWarpTokens * Math::kUnit.wave_warps();
  using Scores = Octet[kKeys / 16];

 public:
  // Each row is padded so that the loads of its readers fall on different banks.
  struct Shared {
    union {
      Vector keys[kKeys][kOctets + 4];
      alignas(16) float outputs[kPromptTokens][32 + 8];
    };
    Vector values[kKeys][kOctets + 1];
    // Only the end needs these again, and the widest heads have no registers to keep them in.
    int head;
    int first_row;
  };

  NYBBLE_DEVICE PromptBlock(const AttentionArguments& arguments, Shared& shared, int head,
                            const SequenceRows& rows)
      : arguments_(arguments), shared_(shared), head_(head), rows_(rows) {}

  NYBBLE_DEVICE void Run() {
    int first = keys_.first & -kKeys;
    Pages pages;
    LookUp(first, pages);
    StartTile(arguments_.keys, shared_.keys, pages, first);
    LoadQueries();
    if (thread_ == 0) {
      shared_.head = head_;
      shared_.first_row = rows_.first;
    }
    const int wave_token = FirstInWave<Math>(thread_ / kLanes) * kWarpTokens;
    const KeyRange wave_keys = KeysOf(wave_token, kWaveTokens);
    const bool has_tokens = Exists(wave_token, 0);
    NYBBLE_ROLLED
    for (; first <= keys_.last; first += kKeys) {
      const bool is_seen = has_tokens && first <= wave_keys.last && first + kKeys > wave_keys.first;
      Scores scores = {};
      FinishCopies<Math>();
      __syncthreads();
      StartTile(arguments_.values, shared_.values, pages, first);
      LookUp(first + kKeys, pages);
      if (is_seen) Score(scores);
      FinishCopies<Math>();
      __syncthreads();
      if (first + kKeys <= keys_.last)
        StartTile(arguments_.keys, shared_.keys, pages, first + kKeys);
      if (!is_seen) continue;
      Weigh(scores, first);
      AddValues(scores);
    }
    Finish();
  }

 private:
  using Pages = int[kKeys / kKeyGroup];

  NYBBLE_DEVICE KeyRange KeysOf(int first, int count) const {
    return KeysOfTokens(arguments_, rows_, first, count);
  }

  NYBBLE_DEVICE void LookUp(int first, Pages& pages) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / kKeyGroup; ++i) {
      const int key = max(keys_.first, min(first + i * kKeyGroup, keys_.last));
      pages[i] = arguments_.pages.PageOf(rows_.sequence, key);
    }
  }

  // What lies past the head, or outside the block's keys, becomes zero.
  template <int kPitch>
  NYBBLE_DEVICE void StartTile(const AttentionCall::Cache& cache, Vector (&tile)[kKeys][kPitch],
                               const Pages& pages, int first) const {
    constexpr int kRowsAtOnce = kPromptThreads / kOctets;
    const int octet = thread_ % kOctets;
    const int column = kv_head_ * arguments_.stored_size() + octet * Octet::kSize;
    const auto for_each_row = [&](const auto& copy) {
      NYBBLE_UNROLL
      for (int group = 0; group < kKeys; group += kKeyGroup) {
        const int group_row = CacheRow(arguments_, pages[group / kKeyGroup], first + group);
        const auto copy_row = [&](int i) {
          const int in_group = i + thread_ / kOctets;
          const int key = first + group + in_group;
          copy(&tile[group + in_group][octet], group_row + in_group,
               key >= keys_.first && key <= keys_.last &&
                   octet * Octet::kSize < arguments_.head_size);
        };
        if constexpr (kHasBytes && kHeadSize > 128) {
          // Bytes pass through registers, and such a head leaves few.
          NYBBLE_ROLLED
          for (int i = 0; i < kKeyGroup; i += kRowsAtOnce) copy_row(i);
        } else {
          NYBBLE_UNROLL
          for (int i = 0; i < kKeyGroup; i += kRowsAtOnce) copy_row(i);
        }
      }
    };
    if constexpr (kHasBytes) {
      for_each_row([&](Vector* to, int row, bool exists) {
        CachedOctet cached = {};
        if (exists) cached.LoadBytes(cache, row, kv_head_, column);
        cached.TurnBytesToHalves<Math>();
        *to = {cached.words[0], cached.words[1], cached.words[2], cached.words[3]};
      });
    } else {
      for_each_row([&](Vector* to, int row, bool exists) {
        StartVectorCopy<Math>(to, exists ? FloatsAt(cache.heads, row, column) : cache.heads.data,
                              exists);
      });
    }
  }

  // This lane has two tokens, 8 apart.
  NYBBLE_DEVICE int OwnRow(int half) const {
    return thread_ / kLanes * kWarpTokens + half * 8 + lane_ / 4;
  }
  NYBBLE_DEVICE bool Exists(int row, int column) const {
    return row < rows_.count && column < arguments_.head_size;
  }

  NYBBLE_DEVICE void LoadQueries() {
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const HeadQuery<Math, kRuns> query(arguments_, rows_.first + OwnRow(half), head_,
                                         Exists(OwnRow(half), 0));
      softmaxes_[half] = FirstSoftmax<Math>(arguments_, head_, lane_ % 4 == 0, kLargestWeight);
      scales_[half] = query.scale;
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kRuns; ++i)
        queries_[i / 2].words[i % 2 * 2 + half] = query.runs[i / 4].words[i % 4];
    }
  }

  NYBBLE_DEVICE void Score(Scores& scores) const {
    typename Math::Sums sums[kKeys / 16] = {};
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const typename Math::Operand queries[] = {Math::AsRows(queries_[2 * run]),
                                                Math::AsRows(queries_[2 * run + 1])};
      NYBBLE_UNROLL
      for (int sixteen = 0; sixteen < kKeys / 16; ++sixteen) {
        const Vector upper = shared_.keys[16 * sixteen + lane_ / 4][4 * run + lane_ % 4];
        const Vector lower = shared_.keys[16 * sixteen + 8 + lane_ / 4][4 * run + lane_ % 4];
        NYBBLE_UNROLL
        for (int i = 0; i < 4; i += 2) {
          const Vector keys = {upper.words[i], upper.words[i + 1], lower.words[i],
                               lower.words[i + 1]};
          Math::Multiply(sums[sixteen], queries[i / 2], Math::AsColumns(keys));
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) scores[i] = Math::Unpack(sums[i]);
  }

  // This lane's `i`th, of one of its tokens.
  static NYBBLE_DEVICE float& ScoreOf(Scores& scores, int half, int i) {
    return scores[i / 4].values[i / 2 % 2 * 4 + 2 * half + i % 2];
  }

  // Calls `change(score, key)` for one token's, where the key is of the tile.
  template <typename Change>
  NYBBLE_DEVICE void ForEachScore(Scores& scores, int half, const Change& change) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 4; ++i) {
      change(ScoreOf(scores, half, i), i / 2 * 8 + i % 2 + lane_ % 4 * 2);
    }
  }

  // Turns the scores of the tile at `first` into weights.
  NYBBLE_DEVICE void Weigh(Scores& scores, int first) {
    float kept[2];
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      ForEachScore(scores, half, [&](float& score, int /*key*/) { score *= scales_[half]; });
      if (arguments_.soft_cap != 0) {
        ForEachScore(scores, half,
                     [&](float& score, int /*key*/) { score = Capped(arguments_, score); });
      }
      if (const KeyRange seen = KeysOf(OwnRow(half), 1);
          first < seen.first || first + kKeys - 1 > seen.last) {
        ForEachScore(scores, half, [&](float& score, int key) {
          if (key < seen.first - first || key > seen.last - first) score = -INFINITY;
        });
      }
      Softmax& softmax = softmaxes_[half];
      float largest = softmax.largest;
      ForEachScore(scores, half,
                   [&](float score, int /*key*/) { largest = fmaxf(largest, score); });
      largest = Math::MergeLanes(largest, [](float a, float b) { return fmaxf(a, b); }, 4);
      kept[half] = exp2f(softmax.largest - largest);
      softmax = {largest, softmax.total * kept[half]};
      ForEachScore(scores, half, [&](float& score, int /*key*/) {
        score = WeightOf(score, largest);
        softmax.total += score;
      });
    }
    Math::ScaleRows(sums_, kept);
  }

  NYBBLE_DEVICE void AddValues(const Scores& weights) {
    NYBBLE_UNROLL
    for (int sixteen = 0; sixteen < kKeys / 16; ++sixteen) {
      const typename Math::Operand rows = Math::AsRows(ToHalves<Math>(weights[sixteen], 1));
      NYBBLE_UNROLL
      for (int octet = 0; octet < kOctets; octet += 2) {
        const auto at = [&](int key, int i) {
          return &shared_.values[16 * sixteen + key][octet + i];
        };
        Math::Multiply(sums_[octet / 2], rows, Math::LoadTransposed(at));
      }
    }
  }

  // 32 columns at a time go through the keys' memory, from which a lane can take 8 neighbours.
  NYBBLE_DEVICE void Finish() const {
    const float shares[] = {__fdividef(1, Math::SumAmongLanes(softmaxes_[0].total, 4)),
                            __fdividef(1, Math::SumAmongLanes(softmaxes_[1].total, 4))};
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const Octet sums[] = {Math::Unpack(sums_[2 * run]), Math::Unpack(sums_[2 * run + 1])};
      NYBBLE_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int half = i % 4 / 2;
        shared_.outputs[OwnRow(half)][i / 4 * 8 + lane_ % 4 * 2 + i % 2] =
            sums[i / 8].values[i % 8] * shares[half];
      }
      Math::SyncLanes();
      NYBBLE_ROLLED
      for (int half = 0; half < 2; ++half) {
        const int column = lane_ % 4 * Octet::kSize;
        if (!Exists(OwnRow(half), 32 * run + column)) continue;
        StoreOctet<Math>(arguments_.HeadOf(arguments_.y, shared_.head),
                         shared_.first_row + OwnRow(half), 32 * run + column,
                         LoadVectors<Math>(&shared_.outputs[OwnRow(half)][column], DType::kF32));
      }
      Math::SyncLanes();
    }
  }

  const AttentionArguments& arguments_;
  Shared& shared_;
  const int head_;
  const SequenceRows rows_;  // The sequence's, from this block's first on.
  const int kv_head_ = head_ / arguments_.sharers;
  const KeyRange keys_ = KeysOf(0, kPromptTokens);
  const int thread_ = static_cast<int>(threadIdx.x);
  const int lane_ = thread_ % kLanes;
  Vector queries_[2 * kRuns];
  float scales_[2];
  Softmax softmaxes_[2];  // Totals by lane.
  typename Math::Sums sums_[kOctets / 2] = {};
};

// One block's job: a run of a sequence's tokens, and a head.
struct PromptJob {
  SequenceRows rows;  // The sequence's, from the run's first on. Without any, there is no job.
  int head;

  // A sequence's runs are numbered from offset / tokens + sequence, which needs no sum over the
  // sequences, and leaves some numbers unused. The last, which have the most keys, come first.
  static NYBBLE_DEVICE PromptJob Own(const AttentionArguments& arguments, int tokens, int heads) {
    const unsigned job = gridDim.x - 1 - blockIdx.x;
    const auto run = static_cast<int>(job / heads);
    const auto first_run = [&](int sequence, int offset) { return offset / tokens + sequence; };
    SequenceRows rows = arguments.batch.RowsOf(arguments.batch.LastWhere(
        [&](int sequence, int offset) { return first_run(sequence, offset) <= run; }));
    const int own_run = run - first_run(rows.sequence, rows.first);
    if (rows.count <= (arguments.takes_singles ? 1 : 0) || own_run < 0 ||
        own_run >= CeilDiv(rows.count, tokens)) {
      return {};
    }
    const int earlier = own_run * tokens;
    rows.first += earlier;
    rows.start += earlier;
    rows.count -= earlier;
    return {rows, static_cast<int>(job % heads)};
  }
};

template <typename Math, int kHeadSize, bool kHasBytes>
__global__ void __launch_bounds__(kPromptThreads, Math::kUnit.copies_ahead ? 2 : 1)
    AttendPrompt(const AttentionArguments arguments) {
  if constexpr (AttendsWithMatrices(Math::kUnit, kHeadSize)) {
    using Block = PromptBlock<Math, kHeadSize, kHasBytes>;
    __shared__ typename Block::Shared shared;
    Math::FollowPrevious();
    ReportBadSequences(arguments);
    const PromptJob job = PromptJob::Own(arguments, kPromptTokens, arguments.heads);
    if (job.rows.count > 0) Block(arguments, shared, job.head, job.rows).Run();
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_PROMPT_ATTENTION_CUH_
