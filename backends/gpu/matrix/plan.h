// How one product is launched, and what that depends on.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_PLAN_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_PLAN_H_

#include <array>
#include <cstdint>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/matrix/tiles.h"
#include "backends/gpu/tile_formats.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

// NVIDIA's driver keeps this much of a multiprocessor's shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

struct Chip {
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  // Whether the code that this build has for the chip uses these.
  MatrixUnit unit = {};
  bool has_wgmma = false;
  bool has_clusters = false;
  // How many multiprocessors clusters of each size can occupy, with one block on each.
  std::array<int, kMaxSplits + 1> clustered_multiprocessors = {};
  // Kernels count blocks in 32 bits, and AMD counts a grid's threads so.
  std::int64_t max_blocks = std::int64_t{1} << 30;

  constexpr bool CanRun(const Tile& tile, Format format) const {
    if (tile.family == Family::kHopper) return has_wgmma;
    // F16 weights are multiplied as they are.
    if (unit.flushes_subnormals && format == Format::kF16) return false;
    return tile.RunsOn(unit, KindOf(format));
  }
  // Whether x can be an operand with no scaling and no conversion.
  constexpr bool TakesAsItIs(const Product& product) const {
    return product.IsPlain() && !unit.flushes_subnormals;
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
  int block_strips = 0;  // For the in-order kernel.
  int batch_blocks = 0;  // For few rows, the blocks that share a batch.
  FewRowsMemory few_rows = {};
  HopperMemory hopper = {};
  bool follows_sibling = false;  // As in `HopperArguments`.
  double microseconds = 0;       // Expected, of a plan that was searched for.

  // Scratch holds the prepared rows, their scales, and a list of batches or else parcels of partial
  // sums: those that exist.
  bool prepares = false;
  std::int64_t slot_scales_at = 0;
  std::int64_t rest_at = 0;
  std::int64_t scratch_bytes = 0;
};

constexpr int PreparedColumns(const PackedMatrix& weights) {
  return RoundUp(weights.tiles_per_strip * weights.tile_depth, kPreparedMultiple);
}

constexpr std::int64_t BytesToRead(const Product& product) {
  const PackedMatrix& weights = product.weights;
  return std::int64_t{weights.strips} * weights.tiles_per_strip * weights.tile_bytes *
         (product.IsGated() ? 2 : 1);
}

// Whether the few-rows kernel can copy x as it lies, and so ahead of its use.
constexpr bool FewRowsCopiesInputs(const Product& product, const Chip& chip) {
  return chip.unit.multiplies_codes && SizeOf(product.x.dtype) == 2 && !product.ScalesInputs();
}

// Whether it is probably a step of a decoder's layer, and so follows a kernel of another shape.
constexpr bool IsInLayer(const Product& product) {
  return product.IsNormalized() || product.accumulate;
}

// These take half as long again to decode as other formats.
constexpr bool IsLookedUp(Format format) {
  return KindOf(format) == CodeKind::kTable || HasCodebook(KindOf(format));
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_PLAN_H_
