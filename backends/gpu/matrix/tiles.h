// The matrix kernels' shapes, shared memory and arguments, which host and device share.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_TILES_H_
#define NYBBLE_BACKENDS_GPU_MATRIX_TILES_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/matrix/matrix_unit.h"
#include "backends/gpu/packed_layout.h"
#include "backends/gpu/tile_formats.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

enum class Family : std::uint8_t { kFewRows, kManyRows, kHopper, kInOrder };

// What one block computes at a time.
struct Tile {
  std::string_view name;  // The family, then the slots, by the outputs if those are fixed.
  Family family;
  int slots;
  int strips;                     // For few rows and in order, the fewest.
  int warps;                      // That multiply. For few rows and in order, the most.
  int blocks_per_multiprocessor;  // That registers allow.

  // Hopper's tiles are CUDA's own. The largest of the others leaves no registers for copying
  // through or for a codebook, and dot products would flush a dense format's subnormal weights.
  constexpr bool RunsOn(MatrixUnit unit, CodeKind kind) const {
    if (family == Family::kInOrder) return unit.copies_ahead;
    if (slots == 1)
      return unit.multiplies_codes || (unit.multiplies_pairs && kind != CodeKind::kDense);
    return family != Family::kHopper && unit.multiplies_matrices &&
           (slots <= 64 || (unit.copies_ahead && !HasCodebook(kind)));
  }

  // For few rows. Tiles that wait in registers leave room for fewer.
  constexpr int MostWarps(MatrixUnit unit) const {
    return slots == 1 || unit.copies_ahead ? warps : warps / 2;
  }

  constexpr int strips_per_warp() const { return strips / warps; }
  // With a gate, half of the strips are its.
  constexpr int OutputStrips(const Product& product) const {
    return product.IsGated() ? strips / 2 : strips;
  }

  // The slices in a stage of activations: as many as make 16 KiB, so that barriers are rare.
  constexpr int StageSlices(int tile_depth) const {
    return std::clamp(128 / slots, 1, tile_depth / kSliceDepth);
  }
  constexpr int SliceBytes() const { return slots * kSliceDepth * 2; }

  // Whether two blocks may share their copies of activations, which spares the L2 cache.
  constexpr bool CanPair() const { return family == Family::kHopper && slots >= 128; }

  // Hopper blocks have one more warpgroup, which copies.
  constexpr int threads() const { return kLanes * (family == Family::kHopper ? warps + 4 : warps); }
};

inline constexpr auto kTiles = std::to_array<Tile>({
    {"few-rows/1", Family::kFewRows, 1, 1, 16, 2},
    {"few-rows/8", Family::kFewRows, 8, 1, 16, 1},
    {"many-rows/32x64", Family::kManyRows, 32, 4, 4, 2},
    {"many-rows/64x128", Family::kManyRows, 64, 8, 4, 2},
    {"many-rows/128x128", Family::kManyRows, 128, 8, 4, 2},
    {"hopper/16x64", Family::kHopper, 16, 4, 4, 3},
    {"hopper/16x128", Family::kHopper, 16, 8, 8, 2},
    {"hopper/32x64", Family::kHopper, 32, 4, 4, 3},
    {"hopper/32x128", Family::kHopper, 32, 8, 8, 2},
    {"hopper/48x128", Family::kHopper, 48, 8, 8, 2},
    {"hopper/64x128", Family::kHopper, 64, 8, 8, 2},
    {"hopper/96x128", Family::kHopper, 96, 8, 8, 1},
    {"hopper/128x128", Family::kHopper, 128, 8, 8, 1},
    {"hopper/128x192", Family::kHopper, 128, 12, 12, 1},
    {"hopper/160x128", Family::kHopper, 160, 8, 8, 1},
    {"hopper/256x128", Family::kHopper, 256, 8, 8, 1},
    {"in-order/1", Family::kInOrder, 1, 1, 16, 2},
});

inline constexpr int kMaxSplits = 8;  // The largest cluster that every Hopper chip allows.

// Sums pass through shared memory on their way out, a strip's 16 to a line, 16 slots at a time.
inline constexpr int kSumsLineFloats = kStripRows + 4;
inline constexpr int kSumsPassSlots = 16;
inline constexpr int kSumsPassBytes = kSumsPassSlots * kSumsLineFloats * 4;

// The few-rows kernel's shared memory, for each warp: a ring of tiles, a tile's depth of each row
// of x, its sums for each strip, and the ring's barriers.
struct FewRowsMemory {
  static constexpr int kMaxStages = 6;
  // The padding avoids bank conflicts, and holds a `RowNotes`.
  static constexpr int InputRowBytes(int tile_depth) { return tile_depth * 2 + 16; }

  // Before them all lies a copy of any codebook, for `CodeProduct`.
  template <typename Tiles>
  static constexpr int BookBytes(MatrixUnit unit) {
    if constexpr (Tiles::kHasCodebook) {
      return unit.multiplies_codes ? sizeof(spread_book<typename Tiles::BlockFormat>) : 0;
    }
    return 0;
  }

  static constexpr FewRowsMemory For(const Tile& tile, const Product& product, int strips,
                                     int stages) {
    const PackedMatrix& weights = product.weights;
    const int rows = std::min(tile.slots, product.routing.slots);
    FewRowsMemory memory = {.stages = stages, .inputs_at = stages * weights.tile_bytes};
    memory.sums_at = memory.inputs_at + rows * InputRowBytes(weights.tile_depth);
    memory.barriers_at =
        memory.sums_at + (product.IsGated() ? 2 : 1) * strips * kLanes * (tile.slots == 1 ? 8 : 16);
    memory.warp_bytes = memory.barriers_at + RoundUp(8 * stages, 16);
    return memory;
  }

  int stages = 0;
  int inputs_at = 0;
  int sums_at = 0;
  int barriers_at = 0;
  int warp_bytes = 0;
};

// What a product says of its outputs, worked out on the host because the next kernel waits for
// them.
struct FewRowsOutputs {
  static constexpr FewRowsOutputs Of(const Product& product) {
    const TensorView& y = product.y;
    return {.data = static_cast<std::uint8_t*>(y.data),
            .row_bytes = y.row_stride * SizeOf(y.dtype),
            .column_bytes = y.column_stride * SizeOf(y.dtype),
            .columns = static_cast<int>(y.columns),
            .inverse_inputs = 1 / static_cast<float>(product.x.columns),
            .epsilon = product.epsilon,
            .dtype = y.dtype,
            .activation = product.activation,
            .is_normalized = product.IsNormalized(),
            .has_bias = product.bias.data != nullptr,
            .accumulate = product.accumulate};
  }

  std::uint8_t* data;
  std::int64_t row_bytes;
  std::int64_t column_bytes;
  int columns;
  float inverse_inputs;  // For the norm.
  float epsilon;
  DType dtype;
  Activation activation;
  bool is_normalized;
  bool has_bias;
  bool accumulate;
};

// How x reaches a few-rows warp's shared memory.
enum class Staging : std::uint8_t {
  kCopy,
  kConvert,
  kFloats,  // The same for one slot of f32, whose only factors are a norm's, in f32 too.
  kGather,  // From a copy of its only row, which follows the warps' memory.
};

// A grouped product for one token, whose blocks take its choices in turn and find their own
// experts.
struct OwnRouting {
  // `Combine`'s y. The blocks that share a run of outputs are then a cluster, whose first adds up.
  struct Combined {
    std::uint8_t* data = nullptr;
    std::int64_t column_bytes = 0;
    DType dtype = DType::kF32;
    bool accumulate = false;
  };

  static constexpr int kMostWarps = 14;

  constexpr int RankOf(unsigned block) const { return static_cast<int>(block % top); }
  constexpr bool combines() const { return combined.data != nullptr; }

  int top = 0;              // Zero for any other product.
  int choice_at = 0;        // Of an `OwnChoice`, in shared memory.
  bool is_settled = false;  // The route's inputs can be read without waiting.
  bool scatters = false;    // A choice's row of y is its rank, and not its slot.
  Combined combined = {};
  RouteArguments route = {};
};

// With `Combine`, the terms of its sums follow, by output and then by rank.
struct OwnChoice {
  Batch batch;
  float weight;
  std::uint64_t inbox;
};

struct FewRowsArguments {
  FewRowsOutputs outputs;
  int warps;
  int gates;  // One or none.
  Staging staging;
  bool stages_bf16;
  bool is_grouped;
  bool releases_early = false;

  FewRowsMemory memory;

  // The blocks that share a batch. The first `longer_blocks` have one more than `block_strips`.
  int blocks;
  int block_strips;
  int longer_blocks;
  // The first `busier_warps` take this many turns along K, and the rest one fewer.
  int turns;
  int busier_warps;
  Product product;
  OwnRouting own_routing = {};
};

// Two dense products in one launch. The second's blocks follow the first's.
struct FewRowsPair {
  FewRowsArguments first;
  FewRowsArguments second;
};

// The format of a second product that a format's kernel can take on. Each pair is a kernel of its
// own, so these are only the commonest: what GGUF's K_M recipes give v, beside q and k.
constexpr std::optional<Format> CompanionOf(Format format) {
  if (format == Format::kQ4_K || format == Format::kQ5_K) return Format::kQ6_K;
  return std::nullopt;
}

// The in-order kernel's shared memory is each warp's ring, sums and barriers, and then x.
struct InOrderArguments {
  FewRowsMemory memory;
  int inputs_at;
  int split_shift;  // There is a power of two of splits.
  int gates;
  int block_strips;
  Product product;
};

// The many-rows kernel's shared memory: stages of activations, then stages of weights.
struct ManyRowsMemory {
  static constexpr ManyRowsMemory For(const Tile& tile, MatrixUnit unit, int tile_depth) {
    if (!unit.copies_ahead) return {1, 1, 1, tile.SliceBytes()};
    const int slices = tile.StageSlices(tile_depth);
    return {.stage_slices = slices,
            .input_stages = 3,
            // Enough that the copies two stages of activations ahead never overwrite a tile in use.
            .weight_stages = slices * kSliceDepth == tile_depth ? 3 : 2,
            .weights_at = 3 * slices * tile.SliceBytes()};
  }

  int stage_slices;
  int input_stages;
  int weight_stages;
  int weights_at;
};

// A parcel is one pass of one strip's sums, in the order of the registers.
inline constexpr int kParcelBytes = kSumsPassSlots * kStripRows * 4;

struct ManyRowsArguments {
  Product product;
  int slots;  // The tile's.
  int splits;
  // With more than one split, for a second pass to add up: by batch, pass, strip and split.
  std::uint8_t* parcels;

  constexpr std::uint8_t* Parcel(int batch, int pass, int strip, int split) const {
    const std::int64_t passes_before = std::int64_t{batch} * (slots / kSumsPassSlots) + pass;
    return parcels +
           ((passes_before * product.weights.strips + strip) * splits + split) * kParcelBytes;
  }
};
inline constexpr int kAddSplitsStrips = 4;  // For a block of that pass, which has a warp for each.

// The Hopper kernel's shared memory, from a multiple of 1024: stages of activations, stages of
// weights, each warp's pass of sums, each warp's inbox, and barriers.
struct HopperMemory {
  static constexpr int kAlignment = 1024;
  static constexpr int kMaxStages = 8;
  // Two rings, then one for each warp's inbox.
  static constexpr int kBarrierBytes = (2 * 2 * kMaxStages + 16) * 8;
  // In a split job each block finishes a run of this many passes of a strip, and receives a parcel
  // of sums for each of them from every block.
  static constexpr int OwnPasses(int slots, int splits) {
    return (slots / kSumsPassSlots + splits - 1) / splits;
  }
  static constexpr int InboxBytes(const Tile& tile, int splits) {
    return splits == 1 ? 0 : OwnPasses(tile.slots, splits) * splits * kParcelBytes;
  }

  int input_stages;
  int weight_stages;
  int weights_at;
  int sums_at;
  int barriers_at;
};

struct HopperArguments {
  struct alignas(64) TensorMap {
    std::uint8_t opaque[128];
  };

  TensorMap inputs;
  Product product;
  HopperMemory memory;
  const Batch* batches;  // For a grouped product: see `PrepareArguments`.
  // At most the tile's. A dense product's batches are made even, because the copy engine is slow
  // to fill rows that lie past the end of x.
  int batch_slots;
  // A cluster is the splits of a job, or a pair of partners. At least one of these is 1.
  int splits;
  int partners;
  int own_passes;
  bool reads_once;  // Jobs that share weights, if any do, run at the same time.
  // The kernel before it has the same x and another y, and lets none start until x is complete.
  bool follows_sibling;
};

// The pass that turns x into rows of f16, one for each slot. They are padded to whole tiles of any
// format, so that several products can share them.
inline constexpr int kPreparedMultiple = 256;
struct PrepareArguments {
  Product product;
  TensorView rows;
  float* slot_scales;
  // If not null, it also lists the batches that have work. The first entry's `count` is how many
  // follow.
  Batch* batches;
  int batch_slots;
  // A row that could have skipped this pass gives the same result either way.
  bool keeps_bits;
};

// Only those of the tile's family are set.
struct TileKernel {
  Kernel<FewRowsArguments> few_rows = nullptr;
  // These two are for one slot: with `OwnRouting`, and with the format's companion if it has one.
  Kernel<FewRowsArguments> routed = nullptr;
  Kernel<FewRowsPair> few_rows_pair = nullptr;
  Kernel<FewRowsArguments> plain = nullptr;  // If there is one for dense products of f16.
  Kernel<ManyRowsArguments> many_rows = nullptr;
  Kernel<HopperArguments> hopper = nullptr;
  Kernel<InOrderArguments> in_order = nullptr;
};
// One format's, in the order of `kTiles`.
using TileKernels = std::array<TileKernel, kTiles.size()>;

struct PassKernels {
  struct Held {
    Kernel<PrepareArguments> in_order, reordered;
  };

  Kernel<PrepareArguments> prepare;
  // For rows of which each thread holds one octet, or the most that it can.
  Held prepare_one;
  Held prepare_most;
  Kernel<ManyRowsArguments> add_splits;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_TILES_H_
