// How keys and values reach the shared memory of hopper_prompt.cuh's blocks.
//
// They go by `cp.async` and not by the copy engine, which is no faster here. It also could not zero
// the rest of a sequence's last page, where a NaN would survive a weight of zero.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PROMPT_TILES_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PROMPT_TILES_CUH_

#include <cstdint>

#include "backends/cuda/kernels/cuda_policy.cuh"
#include "backends/cuda/kernels/hopper_ptx.cuh"
#include "backends/cuda/kernels/hopper_ring.cuh"
#include "backends/gpu/attention_arguments.h"
#include "backends/gpu/hopper_prompt_shape.h"
#include "backends/gpu/matrix/kernels/prompt_attention.cuh"

namespace nybble::cuda {

// Queries, keys and values lie in panels of 64 columns, swizzled as wgmma reads them.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelColumns;
NYBBLE_DEVICE int OctetInPanel(int row, int octet) {
  return row * kPanelRowBytes + (octet ^ (row & 7)) * 16;
}

// What all of a block's warps know.
template <int kIndex>
class HopperPromptBlock {
 protected:
  using Shape = gpu::HopperPromptShape;
  static constexpr int kHeadSize = gpu::kHopperPromptShapes[kIndex].head_size;
  static constexpr int kRows = gpu::kHopperPromptShapes[kIndex].rows;
  static constexpr int kKeys = gpu::kHopperPromptShapes[kIndex].keys;
  static constexpr int kStages = gpu::kHopperPromptShapes[kIndex].stages;
  static constexpr int kTileBytes = gpu::kHopperPromptShapes[kIndex].TileBytes();
  static constexpr int kTilesAt = gpu::kHopperPromptShapes[kIndex].TilesAt();
  static constexpr int kScalesAt = gpu::kHopperPromptShapes[kIndex].ScalesAt();
  static constexpr int kBarriersAt = gpu::kHopperPromptShapes[kIndex].BarriersAt();
  static constexpr int kPanels = kHeadSize / kPanelColumns;
  static constexpr int kPanelBytes = kKeys * kPanelRowBytes;  // Of a tile.
  static constexpr bool kSplitsColumns = kRows == Shape::kGroupRows;

 public:
  NYBBLE_DEVICE HopperPromptBlock(const gpu::AttentionArguments& arguments,
                                  const gpu::PromptJob& job, std::uint8_t* shared)
      : arguments_(arguments),
        rows_(job.rows),
        kv_head_(job.head),
        shared_(shared + (0 - SharedAddress(shared)) % Shape::kAlignment) {}

  NYBBLE_DEVICE void InitializeRing() const {
    if (threadIdx.x < kStages) ring_.Initialize(lane_, both_work_ ? 8 : 4, Shape::kGroupThreads);
    FenceForCopyEngine();
    __syncthreads();
  }

 protected:
  NYBBLE_DEVICE std::uint32_t Tile() const {
    return SharedAddress(shared_) + kTilesAt + ring_.stage() * kTileBytes;
  }

  const gpu::AttentionArguments& arguments_;
  const SequenceRows rows_;
  const int kv_head_;
  std::uint8_t* const shared_;
  const int lane_ = gpu::LaneIndex();
  const int tokens_ = min(rows_.count, arguments_.block_tokens);
  const int queries_ = tokens_ * arguments_.sharers;
  const bool both_work_ = kSplitsColumns || queries_ > Shape::kGroupRows;
  const KeyRange keys_ = gpu::KeysOfTokens(arguments_, rows_, 0, tokens_);
  const int first_tile_ = keys_.first & -kKeys;  // As its first key.
  Ring ring_{SharedAddress(shared_) + kBarriersAt, kStages};
};

// The warpgroup that copies. Tiles go in the order of their use, so keys are one ahead of values.
template <int kIndex>
class HopperPromptCopier : HopperPromptBlock<kIndex> {
  using Block = HopperPromptBlock<kIndex>;
  using Block::arguments_, Block::keys_, Block::kKeys, Block::lane_, Block::ring_;
  static constexpr int kGroups = kKeys / gpu::kKeyGroup;

 public:
  NYBBLE_DEVICE explicit HopperPromptCopier(const Block& block) : Block(block) {}

  NYBBLE_DEVICE void Run() {
    int page = LookUp(Block::first_tile_);
    int earlier_row = 0;
    NYBBLE_ROLLED
    for (int first = Block::first_tile_; first - kKeys <= keys_.last; first += kKeys) {
      const int row = gpu::CacheRow(arguments_, page, first + own_group_);
      page = LookUp(first + kKeys);
      if (first <= keys_.last) Copy(arguments_.keys.heads, row, first);
      if (first > Block::first_tile_) Copy(arguments_.values.heads, earlier_row, first - kKeys);
      earlier_row = row;
    }
    gpu::FinishCopies<CudaPolicy>();
  }

 private:
  // Each lane looks up one group of the tile's keys.
  NYBBLE_DEVICE int LookUp(int first) const {
    const int key = max(keys_.first, min(first + own_group_, keys_.last));
    return arguments_.pages.PageOf(Block::rows_.sequence, key);
  }

  // What lies past the head, or outside the block's keys, becomes zero.
  NYBBLE_DEVICE void Copy(const TensorView& cache, int own_row, int first) {
    const int in_group = threadIdx.x % gpu::HopperPromptShape::kGroupThreads / 8;
    const int column = lane_ % 8 * gpu::Octet::kSize;
    const std::uint16_t* own =
        gpu::FloatsAt(cache, in_group, Block::kv_head_ * arguments_.stored_size() + column);
    const std::uint32_t to = Block::Tile() + OctetInPanel(in_group, lane_ % 8);
    ring_.WaitUntilEmpty();
    NYBBLE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const std::uint16_t* from = own + CudaMath::FromLane(own_row, group) * cache.row_stride;
      const int key = first + group * gpu::kKeyGroup + in_group;
      const bool is_seen = key >= keys_.first && key <= keys_.last;
      NYBBLE_UNROLL
      for (int panel = 0; panel < Block::kPanels; ++panel) {
        CudaPolicy::StartCopyOrZero(
            to + panel * Block::kPanelBytes + group * gpu::kKeyGroup * kPanelRowBytes,
            from + panel * kPanelColumns,
            is_seen && panel * kPanelColumns + column < arguments_.head_size);
      }
    }
    ArriveAfterCopies(ring_.full());
    ring_.Advance();
  }

  const int own_group_ = lane_ % kGroups * gpu::kKeyGroup;
};

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_HOPPER_PROMPT_TILES_CUH_
