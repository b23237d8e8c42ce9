// Attention for a prompt, on tensor cores.
//
// A block takes 64 tokens of one head, and each warp 16 of them, whose queries and sums stay in
// registers. Keys and values pass through shared memory a tile at a time, each arriving while the
// other is in use. A tile's scores never leave registers: they update a running softmax, and become
// the A operand that meets the values.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_PROMPT_ATTENTION_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_PROMPT_ATTENTION_CUH_

#include <cstdint>

#include "backends/cuda/kernels/attention_operands.cuh"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/kernels/attention_kernels.cuh"
#include "backends/gpu/kernels/elements.cuh"

namespace nybble::cuda {

// `Math` also has `Multiply`, `LoadTransposed`, `StartCopy` and `FinishCopies`.
template <typename Math, int kHeadSize>
class PromptBlock {
  static constexpr int kKeys = kHeadSize > 128 ? 16 : 64;  // In a tile, as registers allow.
  static constexpr int kOctets = kHeadSize / gpu::Octet::kSize;
  static constexpr int kRuns = kHeadSize / kRunColumns;
  static constexpr int kWarpTokens = 16;

 public:
  // Each row is padded so that the loads of its readers fall on different banks.
  struct Shared {
    union {
      gpu::Vector keys[kKeys][kOctets + 4];
      alignas(16) float outputs[gpu::kPromptTokens][32 + 8];
    };
    gpu::Vector values[kKeys][kOctets + 1];
  };

  NYBBLE_DEVICE PromptBlock(const gpu::AttentionArguments& arguments, Shared& shared, int head,
                            int first_token, int start)
      : arguments_(arguments),
        shared_(shared),
        head_(head),
        first_token_(first_token),
        start_(start) {}

  NYBBLE_DEVICE void Run() {
    StartTile(arguments_.key_cache, shared_.keys, 0);
    LoadQueries();
    const int warp_position = start_ + first_token_ + thread_ / gpu::kLanes * kWarpTokens;
    NYBBLE_ROLLED
    for (int first = 0; first < key_count_; first += kKeys) {
      const bool is_seen = first < warp_position + kWarpTokens;
      float scores[kKeys / 8][4] = {};
      Math::FinishCopies();
      __syncthreads();
      StartTile(arguments_.value_cache, shared_.values, first);
      if (is_seen) Score(scores);
      Math::FinishCopies();
      __syncthreads();
      if (first + kKeys < key_count_) StartTile(arguments_.key_cache, shared_.keys, first + kKeys);
      if (!is_seen) continue;
      Weigh(scores, warp_position + lane_ / 4 - first);
      AddValues(scores);
    }
    Finish();
  }

 private:
  // What lies past the head, or past the block's last key, becomes zero.
  template <int kPitch>
  NYBBLE_DEVICE void StartTile(const TensorView& cache, gpu::Vector (&tile)[kKeys][kPitch],
                               int first) const {
    constexpr int kRowsAtOnce = gpu::kPromptThreads / kOctets;
    const int octet = thread_ % kOctets;
    const int column =
        head_ / arguments_.sharers * arguments_.head_size + octet * gpu::Octet::kSize;
    const auto* halves = static_cast<const std::uint16_t*>(cache.data);
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / kRowsAtOnce; ++i) {
      const int row = i * kRowsAtOnce + thread_ / kOctets;
      const bool exists =
          first + row < key_count_ && octet * gpu::Octet::kSize < arguments_.head_size;
      Math::StartCopy(&tile[row][octet],
                      exists ? halves + (first + row) * cache.row_stride + column : halves, exists);
    }
  }

  // This lane has two tokens, 8 apart.
  NYBBLE_DEVICE int OwnRow(int half) const {
    return thread_ / gpu::kLanes * kWarpTokens + half * 8 + lane_ / 4;
  }
  NYBBLE_DEVICE bool Exists(int row, int column) const {
    return first_token_ + row < arguments_.q.rows && column < arguments_.head_size;
  }

  NYBBLE_DEVICE void LoadQueries() {
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const HeadQuery<Math, kRuns> query(arguments_, first_token_ + OwnRow(half), head_,
                                         Exists(OwnRow(half), 0));
      scales_[half] = query.scale;
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kRuns; ++i)
        queries_[i / 2][i % 2 * 2 + half] = query.runs[i / 4].words[i % 4];
    }
  }

  NYBBLE_DEVICE void Score(float (&scores)[kKeys / 8][4]) const {
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      NYBBLE_UNROLL
      for (int eight = 0; eight < kKeys / 8; ++eight) {
        const gpu::Vector key = shared_.keys[8 * eight + lane_ / 4][4 * run + lane_ % 4];
        Math::Multiply(scores[eight], queries_[2 * run], &key.words[0]);
        Math::Multiply(scores[eight], queries_[2 * run + 1], &key.words[2]);
      }
    }
  }

  // Turns scores into weights. `last_key` is the tile's last that this lane's first token sees.
  NYBBLE_DEVICE void Weigh(float (&scores)[kKeys / 8][4], int last_key) {
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      gpu::Softmax& softmax = softmaxes_[half];
      float largest = softmax.largest;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        const bool is_seen = i / 2 * 8 + i % 2 <= last_key + 8 * half - lane_ % 4 * 2;
        score = is_seen ? score * scales_[half] : -INFINITY;
        largest = fmaxf(largest, score);
      }
      largest = Math::MergeLanes(largest, [](float a, float b) { return fmaxf(a, b); }, 4);
      const float kept = exp2f(softmax.largest - largest);
      softmax = {largest, softmax.total * kept};
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kOctets; ++i) sums_[i / 2][2 * half + i % 2] *= kept;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = WeightOf(score, largest);
        softmax.total += score;
      }
    }
  }

  NYBBLE_DEVICE void AddValues(const float (&weights)[kKeys / 8][4]) {
    NYBBLE_UNROLL
    for (int sixteen = 0; sixteen < kKeys / 16; ++sixteen) {
      std::uint32_t operand[4];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[2 * sixteen + i / 2][i % 2 * 2];
        operand[i] = Math::RoundToHalves(pair[0], pair[1]);
      }
      NYBBLE_UNROLL
      for (int octet = 0; octet < kOctets; octet += 2) {
        const gpu::Vector values =
            Math::LoadTransposed(&shared_.values[16 * sixteen + lane_ % 16][octet + lane_ / 16]);
        Math::Multiply(sums_[octet], operand, &values.words[0]);
        Math::Multiply(sums_[octet + 1], operand, &values.words[2]);
      }
    }
  }

  // 32 columns at a time go through the keys' memory, from which a lane can take 8 neighbours.
  NYBBLE_DEVICE void Finish() const {
    const float shares[] = {__fdividef(1, Math::SumAmongLanes(softmaxes_[0].total, 4)),
                            __fdividef(1, Math::SumAmongLanes(softmaxes_[1].total, 4))};
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      NYBBLE_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int half = i % 4 / 2;
        shared_.outputs[OwnRow(half)][i / 4 * 8 + lane_ % 4 * 2 + i % 2] =
            sums_[4 * run + i / 4][i % 4] * shares[half];
      }
      Math::SyncLanes();
      NYBBLE_ROLLED
      for (int half = 0; half < 2; ++half) {
        const int column = lane_ % 4 * gpu::Octet::kSize;
        if (!Exists(OwnRow(half), 32 * run + column)) continue;
        gpu::StoreOctet<Math>(
            arguments_.y, first_token_ + OwnRow(half),
            head_ * arguments_.head_size + 32 * run + column,
            gpu::LoadVectors<Math>(&shared_.outputs[OwnRow(half)][column], DType::kF32));
      }
      Math::SyncLanes();
    }
  }

  const gpu::AttentionArguments& arguments_;
  Shared& shared_;
  const int head_;
  const int first_token_;
  const int start_;
  const int key_count_ =
      start_ + min(first_token_ + gpu::kPromptTokens, static_cast<int>(arguments_.q.rows));
  const int thread_ = static_cast<int>(threadIdx.x);
  const int lane_ = thread_ % gpu::kLanes;
  std::uint32_t queries_[2 * kRuns][4];
  float scales_[2];
  gpu::Softmax softmaxes_[2] = {{gpu::kLowestScore, 0}, {gpu::kLowestScore, 0}};  // Totals by lane.
  float sums_[kOctets][4] = {};
};

// The last tokens, which have the most keys, come first in the grid.
template <typename Math, int kHeadSize>
__global__ void __launch_bounds__(gpu::kPromptThreads, 2)
    AttendPrompt(const gpu::AttentionArguments arguments) {
  using Block = PromptBlock<Math, kHeadSize>;
  __shared__ typename Block::Shared shared;
  Math::FollowPrevious();
  const int start = *arguments.start;
  if (!arguments.FitsAt(start)) return;
  const unsigned job = gridDim.x - 1 - blockIdx.x;
  Block(arguments, shared, static_cast<int>(job % arguments.heads),
        static_cast<int>(job / arguments.heads) * gpu::kPromptTokens, start)
      .Run();
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_PROMPT_ATTENTION_CUH_
