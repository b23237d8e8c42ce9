// Attention for a prompt on sm_90a, from caches of f16 and with no soft cap.
//
// A block takes a run of tokens and one head of the caches. Its rows are those tokens' queries, for
// every head that shares that one. One warpgroup copies tiles of keys and of values into a ring,
// and two multiply, each its own 64 rows. A tile's scores never leave registers: they update a
// running softmax, and become the A operand that meets the values.
//
// The softmax takes nearly as long as the products, so it is hidden twice. A warpgroup weighs one
// tile while the values of the one before are being added, and the two warpgroups take turns to
// start their products.
//
// Tiles start at fixed positions, and one that a token does not see changes nothing for it, so a
// token's bits do not depend on the batch.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PROMPT_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PROMPT_CUH_

#include <cfloat>
#include <cstdint>

#include "backends/cuda/kernels/cuda_policy.cuh"
#include "backends/cuda/kernels/hopper_prompt_tiles.cuh"
#include "backends/cuda/kernels/hopper_ptx.cuh"
#include "backends/cuda/kernels/wgmma.cuh"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/hopper_prompt_shape.h"
#include "backends/gpu/matrix/kernels/prompt_attention.cuh"

namespace nybble::cuda {

// A warpgroup that multiplies. A lane has two rows, 8 apart, and two columns in every 8.
template <int kIndex>
class HopperPromptMultiplier : HopperPromptBlock<kIndex> {
  using Block = HopperPromptBlock<kIndex>;
  using Block::arguments_, Block::both_work_, Block::keys_, Block::lane_, Block::ring_;
  using Block::kHeadSize, Block::kKeys, Block::kPanelBytes, Block::kRows, Block::kSplitsColumns;
  static constexpr int kGroupRows = gpu::HopperPromptShape::kGroupRows;
  static constexpr int kThreads = 2 * gpu::HopperPromptShape::kGroupThreads;
  static constexpr int kColumns = kSplitsColumns ? kHeadSize / 2 : kHeadSize;  // Of the values.
  static constexpr int kQueryPanelBytes = kRows * kPanelRowBytes;
  // Numbers of barriers. Each warpgroup has its own for its turn.
  static constexpr int kTogether = 1;
  static constexpr int kTurns = 2;

 public:
  NYBBLE_DEVICE explicit HopperPromptMultiplier(const Block& block) : Block(block) {}

  NYBBLE_DEVICE void Run() {
    if (arguments_.has_plain_heads) [[likely]] {
      CopyQueries();
    } else {
      ConvertQueries();
    }
    FenceForCopyEngine();
    SyncGroups(kTogether);
    const bool works = group_ == 0 || both_work_;
    if (works) Attend();
    SyncGroups(kTogether);
    if (works) Finish();
  }

 private:
  NYBBLE_DEVICE int TokenOf(int row) const { return row * tokens_in_row_ >> 16; }
  NYBBLE_DEVICE int HeadOf(int row) const {
    return (Block::kv_head_ - TokenOf(row)) * arguments_.sharers + row;
  }
  NYBBLE_DEVICE int OwnRow(int half) const { return warp_row_ + half * 8 + lane_ / 4; }
  NYBBLE_DEVICE float& StagedScale(int row) const {
    return reinterpret_cast<float*>(Block::shared_ + Block::kScalesAt)[row];
  }

  // In q or y, if they have plain heads.
  NYBBLE_DEVICE std::uint16_t* HalvesOf(const TensorView& view, int row) const {
    return gpu::FloatsAt(view, Block::rows_.first + TokenOf(row),
                         HeadOf(row) * arguments_.head_size);
  }
  // Zero times a hidden score would be NaN.
  NYBBLE_DEVICE void StageScale(int row, float inverse_range) const {
    StagedScale(row) = fmaxf(fabsf(arguments_.scale) * inverse_range, FLT_MIN);
  }

  NYBBLE_DEVICE void CopyQueries() const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int column = thread % 8 * gpu::Octet::kSize;
    const std::uint32_t to = SharedAddress(Block::shared_) + OctetInPanel(thread / 8, thread % 8);
    NYBBLE_UNROLL
    for (int first = 0; first < kRows; first += kThreads / 8) {
      const int row = first + thread / 8;
      const std::uint16_t* from = HalvesOf(arguments_.q, row) + column;
      NYBBLE_UNROLL
      for (int panel = 0; panel < Block::kPanels; ++panel) {
        CudaPolicy::StartCopyOrZero(
            to + panel * kQueryPanelBytes + first * kPanelRowBytes, from + panel * kPanelColumns,
            row < Block::queries_ && panel * kPanelColumns + column < arguments_.head_size);
      }
    }
    if (thread < kRows) StageScale(thread, 1);
    gpu::FinishCopies<CudaPolicy>();
  }

  // Four lanes take a query. A power of two brings it inside f16's range, and it takes the sign of
  // the scale, so that scores can be compared before they are scaled.
  NYBBLE_DEVICE void ConvertQueries() const {
    NYBBLE_ROLLED
    for (auto row = static_cast<int>(threadIdx.x / 4); row < kRows; row += kThreads / 4) {
      const TensorView query = arguments_.HeadOf(arguments_.q, HeadOf(row));
      const auto for_each = [&](const auto& work) {
        NYBBLE_ROLLED
        for (int octet = lane_ % 4; octet < kHeadSize / gpu::Octet::kSize; octet += 4) {
          const int column = row < Block::queries_ ? octet * gpu::Octet::kSize : kHeadSize;
          work(octet, gpu::LoadOctet<CudaMath>(query, Block::rows_.first + TokenOf(row), column));
        }
      };
      gpu::RangeScale range = {1, 1};
      if (query.dtype != DType::kF16) {
        float magnitude = 0;
        for_each([&](int /*octet*/, const gpu::Octet& values) {
          magnitude = fmaxf(magnitude, gpu::LargestMagnitude(values));
        });
        range = gpu::RangeScale::For(CudaMath::LargestAmongLanes(gpu::MagnitudeBits(magnitude), 4));
      }
      if (lane_ % 4 == 0) StageScale(row, range.inverse);
      for_each([&](int octet, const gpu::Octet& values) {
        const int at = octet / 8 * kQueryPanelBytes + OctetInPanel(row, octet % 8);
        *reinterpret_cast<gpu::Vector*>(Block::shared_ + at) =
            gpu::ToHalves<CudaMath>(values, arguments_.scale < 0 ? -range.forward : range.forward);
      });
    }
  }

  NYBBLE_DEVICE void Attend() {
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = min(TokenOf(OwnRow(half)), Block::tokens_ - 1);
      seen_[half] = gpu::KeysOfTokens(arguments_, Block::rows_, token, 1);
      scales_[half] = StagedScale(OwnRow(half));
      const gpu::Softmax sink =
          gpu::FirstSoftmax<CudaMath>(arguments_, HeadOf(OwnRow(half)), /*counts_sink=*/true);
      bases_[half] = BaseFor(sink.largest);
      totals_[half] =
          lane_ % 4 == 0 ? sink.total * CudaMath::NormalExp2(sink.largest - bases_[half]) : 0;
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) scores_[i] = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) sums_[i] = 0;
    int first = Block::first_tile_;
    WaitForTile();
    FinishScores<0>(StartScores());
    Weigh(first);
    RoundWeights();
    WaitForTile();
    if (group_ == 1) PassTurn();
    NYBBLE_ROLLED
    for (first += kKeys; first <= keys_.last; first += kKeys) {
      WaitForTurn();
      const std::uint32_t keys = StartScores();
      WaitForTile();
      const std::uint32_t values = StartValues();
      PassTurn();
      FinishScores<1>(keys);
      Weigh(first);
      // This wait's branch also stops ptxas from waiting for the values before it weighs.
      WaitForTile();
      FinishValues(values);
      RoundWeights();
      if (CudaMath::LanesWhere(kept_[0] != 1 || kept_[1] != 1) == 0) continue;
      NYBBLE_UNROLL
      for (int i = 0; i < kColumns / 2; ++i) sums_[i] *= kept_[i / 2 % 2];
    }
    FinishValues(StartValues());
    if (group_ == 0) WaitForTurn();  // The other has passed it once more.
  }

  NYBBLE_DEVICE void WaitForTurn() const {
    if (both_work_) SyncGroups(kTurns + group_);
  }
  NYBBLE_DEVICE void PassTurn() const {
    if (both_work_) SignalGroup(kTurns + 1 - group_);
  }

  // The copies went through another proxy than wgmma reads through.
  NYBBLE_DEVICE void WaitForTile() const {
    ring_.WaitUntilFull();
    FenceForCopyEngine();
  }
  // Returns the barrier that releases the tile.
  NYBBLE_DEVICE std::uint32_t Commit() {
    CommitProducts();
    const std::uint32_t empty = ring_.empty();
    ring_.Advance();
    return empty;
  }
  NYBBLE_DEVICE void Release(std::uint32_t empty) const {
    __syncwarp();
    if (lane_ == 0) Arrive(empty);
  }

  NYBBLE_DEVICE std::uint32_t StartScores() {
    std::uint32_t own = SharedAddress(Block::shared_) + (warp_row_ & kGroupRows) * kPanelRowBytes;
    // Otherwise every step's descriptor would be kept, and there are too many.
    if (kSplitsColumns) own = CudaMath::Uniform(own);
    const std::uint64_t queries = SwizzledRowsDescriptor(own);
    const std::uint64_t keys = SwizzledRowsDescriptor(Block::Tile());
    PinEach(scores_);
    PinEach(sums_);
    FenceProducts();
    NYBBLE_UNROLL
    for (int step = 0; step < kHeadSize / 16; ++step) {
      const auto along = [&](int panel_bytes) {
        return step / 4 * panel_bytes / 16 + step % 4 * 2;
      };
      StartSharedProduct<kKeys>(scores_, queries + along(kQueryPanelBytes),
                                keys + along(kPanelBytes), /*adds=*/step > 0);
    }
    return Commit();
  }
  template <int kPending>
  NYBBLE_DEVICE void FinishScores(std::uint32_t empty) {
    WaitForProducts<kPending>();
    PinEach(scores_);
    Release(empty);
  }

  NYBBLE_DEVICE std::uint32_t StartValues() {
    const std::uint64_t values = SwizzledColumnsDescriptor(
        Block::Tile() + first_column_ / kPanelColumns * kPanelBytes, kPanelBytes);
    PinEach(sums_);
    PinEach(weights_);
    FenceProducts();
    NYBBLE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step)
      StartTransposedProduct<kColumns>(sums_, weights_ + 4 * step, values + step * kPanelRowBytes);
    return Commit();
  }
  NYBBLE_DEVICE void FinishValues(std::uint32_t empty) {
    WaitForProducts<0>();
    PinEach(sums_);
    Release(empty);
  }

  // Calls `change(score, half, key)`, where the key is counted from this lane's first.
  template <typename Change>
  NYBBLE_DEVICE void ForEachScore(const Change& change) {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) change(scores_[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  // Weights become halves, so the largest is near 2^14, which leaves the most room below it.
  static NYBBLE_DEVICE float BaseFor(float largest) { return __fadd_ru(largest, -14); }

  // Turns the scores of the tile at `first` into weights.
  NYBBLE_DEVICE void Weigh(int first) {
    float scales[] = {scales_[0], scales_[1]};
    if (CudaMath::LanesWhere(first < seen_[1].first || first + kKeys - 1 > seen_[0].last) != 0) {
      const int own_first = first + lane_ % 4 * 2;
      ForEachScore([&](float& score, int half, int key) {
        if (key < seen_[half].first - own_first || key > seen_[half].last - own_first)
          score = -INFINITY;
      });
    }
    float largest[] = {-INFINITY, -INFINITY};
    ForEachScore(
        [&](float score, int half, int /*key*/) { largest[half] = fmaxf(largest[half], score); });
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float wanted = BaseFor(
          scales[half] *
          CudaMath::MergeLanes(largest[half], [](float a, float b) { return fmaxf(a, b); }, 4));
      // A weight has room to double, so the sums seldom need scaling.
      const float base = wanted - bases_[half] > 1 ? wanted : bases_[half];
      kept_[half] = CudaMath::NormalExp2(bases_[half] - base);
      totals_[half] *= kept_[half];
      bases_[half] = base;
    }
    // A base comes from a rounded product, and from here on an exact one may be far from that.
    const auto is_huge = [&](int half) { return fabsf(bases_[half]) > 0x1p20F; };
    if (CudaMath::LanesWhere(is_huge(0) || is_huge(1)) != 0) [[unlikely]] {
      ForEachScore(
          [&](float& score, int half, int /*key*/) { score *= is_huge(half) ? scales[half] : 1; });
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) scales[half] = is_huge(half) ? 1 : scales[half];
    }
    ForEachScore([&](float& score, int half, int /*key*/) {
      score = CudaMath::NormalExp2(fmaf(score, scales[half], -bases_[half]));
      totals_[half] += score;
    });
    PinEach(scores_);
  }

  NYBBLE_DEVICE void RoundWeights() {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 4; ++i)
      weights_[i] = CudaMath::RoundToHalves(scores_[2 * i], scores_[2 * i + 1]);
    PinEach(weights_);
  }

  // A warp's rows go through shared memory, from which a lane can take 8 neighbours.
  NYBBLE_DEVICE void Finish() const {
    using Lines = float[16][kColumns + 8];
    static_assert(8 * sizeof(Lines) <= Block::kScalesAt);
    Lines& lines = reinterpret_cast<Lines*>(Block::shared_)[warp_];
    const float shares[] = {__fdividef(1, CudaMath::SumAmongLanes(totals_[0], 4)),
                            __fdividef(1, CudaMath::SumAmongLanes(totals_[1], 4))};
    NYBBLE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      *reinterpret_cast<float2*>(&lines[i % 2 * 8 + lane_ / 4][i / 2 * 8 + lane_ % 4 * 2]) = {
          sums_[2 * i] * shares[i % 2], sums_[2 * i + 1] * shares[i % 2]};
    }
    __syncwarp();
    // Four lanes take a row, so that each finds its place in y only twice.
    NYBBLE_ROLLED
    for (int half = 0; half < 2 && OwnRow(half) < Block::queries_; ++half) {
      const int row = OwnRow(half);
      const int own = lane_ % 4 * gpu::Octet::kSize;
      const auto octet_at = [&](int run) {
        return gpu::LoadVectors<CudaMath>(&lines[half * 8 + lane_ / 4][run + own], DType::kF32);
      };
      if (arguments_.has_plain_heads) [[likely]] {
        std::uint16_t* const to = HalvesOf(arguments_.y, row) + first_column_ + own;
        NYBBLE_UNROLL
        for (int run = 0; run < kColumns; run += gpu::kRunColumns) {
          const gpu::Vector halves = gpu::ToHalves<CudaMath>(octet_at(run));
          if (first_column_ + own + run < arguments_.head_size)
            *reinterpret_cast<gpu::Vector*>(to + run) = halves;
        }
        continue;
      }
      NYBBLE_ROLLED
      for (int run = 0; run < kColumns; run += gpu::kRunColumns) {
        gpu::StoreOctet<CudaMath>(arguments_.HeadOf(arguments_.y, HeadOf(row)),
                                  Block::rows_.first + TokenOf(row), first_column_ + own + run,
                                  octet_at(run));
      }
    }
  }

  // With 16 bits of fraction, which is exact for a block's rows and saves dividing.
  const int tokens_in_row_ = CeilDiv(1 << 16, arguments_.sharers);
  const int warp_ = gpu::WarpIndex<CudaPolicy>();
  const int group_ = warp_ / 4;
  const int warp_row_ = warp_ * 16 % kRows;
  const int first_column_ = kSplitsColumns ? group_ * kColumns : 0;
  KeyRange seen_[2];
  float scales_[2];
  float bases_[2];   // A weight is 2^(scaled score - base).
  float totals_[2];  // Of this lane's weights.
  float kept_[2];    // The share of the sums that the newest tile leaves.
  float scores_[kKeys / 2];
  std::uint32_t weights_[kKeys / 4];
  float sums_[kColumns / 2];
};

template <int kIndex>
__global__ void __launch_bounds__(gpu::HopperPromptShape::kThreads, 1)
    AttendHopperPrompt(const __grid_constant__ gpu::AttentionArguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  CudaMath::FollowPrevious();
  gpu::ReportBadSequences(arguments);
  const auto job = gpu::PromptJob::Own(arguments, arguments.block_tokens, arguments.kv_heads);
  if (job.rows.count <= 0) return;
  // Only if it knows that these are the same in every lane does ptxas let products overlap.
  const SequenceRows rows = {CudaMath::Uniform(job.rows.sequence),
                             CudaMath::Uniform(job.rows.first), CudaMath::Uniform(job.rows.count),
                             CudaMath::Uniform(job.rows.start)};
  const HopperPromptBlock<kIndex> block(arguments, {rows, job.head}, CudaMath::SharedMemory());
  block.InitializeRing();
  if (gpu::WarpIndex<CudaPolicy>() >= 8) {
    GiveUpRegisters<40>();
    HopperPromptCopier<kIndex>(block).Run();
  } else {
    TakeRegisters<232>();
    HopperPromptMultiplier<kIndex>(block).Run();
  }
#endif
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PROMPT_CUH_
