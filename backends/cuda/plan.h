// How one product is launched, and what that depends on.

#ifndef NYBBLE_BACKENDS_CUDA_PLAN_H_
#define NYBBLE_BACKENDS_CUDA_PLAN_H_

#include <array>
#include <cstdint>

#include "backends/cuda/tiles.h"
#include "backends/gpu/kernel_arguments.h"
#include "base/arithmetic.h"
#include "formats/blocks.h"

namespace nybble::cuda {

// The driver keeps this much of a multiprocessor's shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;
// Kernels count blocks in 32 bits.
inline constexpr std::int64_t kMaxBlocks = std::int64_t{1} << 30;

struct Chip {
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  // Whether the code that this build has for the chip uses these.
  bool has_mma = false;
  bool has_wgmma = false;
  // How many multiprocessors clusters of each size can occupy, with one block on each.
  std::array<int, kMaxSplits + 1> clustered_multiprocessors = {};

  constexpr bool CanRun(const Tile& tile) const {
    return tile.family == Family::kHopper ? has_wgmma : has_mma;
  }
  // The shared memory that leaves room for this many blocks on a multiprocessor.
  constexpr int SharedBudget(int blocks) const {
    return shared_bytes_per_multiprocessor / blocks - kReservedSharedBytes;
  }
};

struct Plan {
  int tile = 0;      // In `kTiles`.
  int splits = 1;    // Of K. For few rows, a block's warps.
  int partners = 1;  // For Hopper, the blocks that share their copies of activations.
  std::int64_t blocks = 0;
  int shared_bytes = 0;
  int batch_blocks = 0;  // For few rows, the blocks that share a batch.
  FewRowsMemory few_rows = {};
  HopperMemory hopper = {};

  // Scratch holds the prepared rows, their scales, and a list of batches or else parcels of partial
  // sums: those that exist.
  bool prepares = false;
  std::int64_t slot_scales_at = 0;
  std::int64_t rest_at = 0;
  std::int64_t scratch_bytes = 0;
};

constexpr int PreparedColumns(const gpu::PackedMatrix& weights) {
  return RoundUp(weights.tiles_per_strip * weights.tile_depth, kPreparedMultiple);
}

constexpr std::int64_t BytesToRead(const gpu::Product& product) {
  const gpu::PackedMatrix& weights = product.weights;
  return std::int64_t{weights.strips} * weights.tiles_per_strip * weights.tile_bytes *
         (product.IsGated() ? 2 : 1);
}

// Whether the few-rows kernel can copy x as it lies, and so ahead of its use.
constexpr bool FewRowsCopiesInputs(const gpu::Product& product) {
  return SizeOf(product.x.dtype) == 2 && !product.ScalesInputs();
}

// Whether it is probably a step of a decoder's layer, and so follows a kernel of another shape.
constexpr bool IsInLayer(const gpu::Product& product) {
  return product.IsNormalized() || product.accumulate;
}

// These take half as long again to decode as other formats.
constexpr bool IsLookedUp(Format format) {
  bool is_looked_up = false;
  blocks::Visit(format, [&]<typename Block>(Block) { is_looked_up = !Block::kIsLinear; });
  return is_looked_up;
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_PLAN_H_
