// The product for many rows on chips without wgmma. It takes no gate.
//
// A block multiplies a batch of slots by a run of strips, over all of K or over one split of it.
// Its 4 warps share the activations, and each decodes strips of its own, so every weight is decoded
// once for each batch. Copies run two stages of activations ahead, and bring a tile of weights
// along with the stage that it starts in. A chip that cannot copy ahead has one stage of each, and
// holds the next of activations in registers.
//
// x is contiguous, aligned f16.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_MANY_ROWS_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_MANY_ROWS_CUH_

#include <cstdint>

#include "backends/gpu/matrix/kernels/copies.cuh"
#include "backends/gpu/matrix/kernels/tile_sums.cuh"
#include "backends/gpu/matrix/tiles.h"
#include "backends/gpu/tile_decoder.h"

namespace nybble::gpu {

template <typename Tiles, typename Math, int kIndex>
class ManyRowsWarp {
  static constexpr int kSlots = kTiles[kIndex].slots;
  static constexpr int kWarps = kTiles[kIndex].warps;
  static constexpr int kStrips = kTiles[kIndex].strips_per_warp();
  static constexpr int kSliceBytes = kTiles[kIndex].SliceBytes();
  static constexpr bool kCopiesAhead = Math::kUnit.copies_ahead;
  static constexpr auto kMemory = ManyRowsMemory::For(kTiles[kIndex], Math::kUnit, Tiles::kDepth);
  static constexpr int kStageSlices = kMemory.stage_slices;
  static constexpr int kTileStages = Tiles::kSlices / kStageSlices;
  static constexpr int kInputStages = kMemory.input_stages;
  static constexpr int kWeightStages = kMemory.weight_stages;
  static constexpr int kWeightsAt = kMemory.weights_at;
  static constexpr int kStepsAhead = kCopiesAhead ? kInputStages - 1 : 1;
  static constexpr int kSlotsAtOnce = kWarps * kLanes / 8;  // Of a slice, that the block copies.
  static constexpr int kPasses = kSlots / kSumsPassSlots;
  // A slice of f32 is 32 registers, and so would be the addresses in a codebook.
  static constexpr bool kFetchesSteps = Tiles::kLowBits == 32 || Tiles::kHasCodebook;
  using Address = decltype(Math::InShared(nullptr));
  using Decoder = TileDecoder<Tiles, Math>;

 public:
  NYBBLE_DEVICE ManyRowsWarp(const ManyRowsArguments& arguments, std::uint8_t* shared, Batch batch,
                             int batch_index, int block_of_strips, int split)
      : arguments_(arguments),
        shared_(shared),
        batch_(batch),
        batch_index_(batch_index),
        first_strip_((block_of_strips * kWarps + warp_) * kStrips),
        split_(split) {}

  NYBBLE_DEVICE void Run() {
    for (int step = 0; step < kInputStages - 1; ++step) CopyWeights(step);
    const float range = Math::Uniform(WeightRange(product_.weights, batch_.place).forward);
    Math::WaitForPrerequisites();
    for (int step = 0; step < kStepsAhead; ++step) CopyInputs(step);
    int stage = 0;
    NYBBLE_ROLLED
    for (int tile = 0; tile < tiles_.end - tiles_.begin; ++tile) {
      Decoder decoders[kStrips];
      NYBBLE_UNROLL
      for (int part = 0; part < kTileStages; ++part) {
        WaitForStep(tile * kTileStages + part);
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips && part == 0; ++strip) {
          decoders[strip] = Decoder(product_.weights, TileIn(tile, strip), lane_, range);
        }
        NYBBLE_UNROLL
        for (int slice = 0; slice < kStageSlices; ++slice) {
          MultiplySlice(decoders, part * kStageSlices + slice, SliceIn(stage, slice), [&] {
            // The tensor cores now have work to do while the copies are started.
            if (slice > 0) return;
            if (kCopiesAhead) CopyWeights(tile * kTileStages + part + kStepsAhead);
            CopyInputs(tile * kTileStages + part + kStepsAhead);
          });
        }
        stage = stage + 1 == kInputStages ? 0 : stage + 1;
      }
    }
    Math::ReleaseDependents();
    FinishCopies<Math>();
    __syncthreads();
    Finish(RangeScale::InverseOf(range));
  }

 private:
  NYBBLE_DEVICE std::uint8_t* TileIn(unsigned tile, int strip) const {
    return shared_ + kWeightsAt +
           ((tile % kWeightStages * kWarps + warp_) * kStrips + strip) *
               Tiles::Bytes(product_.weights);
  }
  NYBBLE_DEVICE Address SliceIn(int stage, int slice) const {
    return Math::InShared(shared_) + (stage * kStageSlices + slice) * kSliceBytes;
  }
  // A slot's 128 bytes are permuted by its number, so that 8 slots' pieces lie in different banks.
  static NYBBLE_DEVICE int PieceAt(int slot, int piece) {
    return slot * 128 + (piece ^ slot % 8) * 16;
  }

  NYBBLE_DEVICE int OwnPieceAt() const {
    return PieceAt(static_cast<int>(threadIdx.x / 8), lane_ % 8);
  }

  NYBBLE_DEVICE void WaitForStep(int step) const {
    if constexpr (kCopiesAhead) {
      Math::template WaitForCopies<kInputStages - 2>();
    } else {
      __syncthreads();
      CopyWeights(step);
      NYBBLE_UNROLL
      for (int slot = 0; slot < kSlots; slot += kSlotsAtOnce)
        held_[slot / kSlotsAtOnce].Store(shared_ + OwnPieceAt() + slot * 128);
    }
    __syncthreads();
  }

  NYBBLE_DEVICE void CopyWeights(unsigned step) const {
    const PackedMatrix& weights = product_.weights;
    const int tile = static_cast<int>(step / kTileStages);
    if (tiles_.begin + tile >= tiles_.end || step % kTileStages != 0) return;
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      StartTileCopy<Math, Tiles::kMaxBytes>(
          TileIn(tile, strip),
          weights.Tile(batch_.place, min(first_strip_ + strip, weights.strips - 1),
                       tiles_.begin + tile),
          Tiles::Bytes(weights));
    }
  }

  // Also ends the group of copies. Past the last step it writes zeros, since a branch would keep
  // its instructions from mixing with the products.
  NYBBLE_DEVICE void CopyInputs(unsigned step) {
    const int first_slot = static_cast<int>(threadIdx.x / 8);
    NYBBLE_UNROLL
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const int column = tiles_.begin * Tiles::kDepth +
                         (step * kStageSlices + slice) * kSliceDepth + lane_ % 8 * 8;
      const int slots = column < end_column_ ? batch_.count - first_slot : 0;
      const auto pitch = static_cast<unsigned>(product_.x.row_stride) * 2;
      const auto* from =
          static_cast<const std::uint8_t*>(product_.x.data) +
          std::uint64_t{pitch} * static_cast<unsigned>(batch_.first_slot + first_slot) +
          2U * column;
      const Address to = SliceIn(step % kInputStages, slice) + OwnPieceAt();
      NYBBLE_UNROLL
      for (int slot = 0; slot < kSlots; slot += kSlotsAtOnce) {
        const std::uint8_t* piece = from + std::uint64_t{pitch} * slot;
        if constexpr (kCopiesAhead) {
          Math::StartCopyOrZero(to + slot * 128, piece, slot < slots);
        } else {
          held_[slot / kSlotsAtOnce].LoadOrZero(piece, slot < slots);
        }
      }
    }
    if constexpr (kCopiesAhead) Math::CommitCopies();
  }

  template <typename Work>
  NYBBLE_DEVICE void MultiplySlice(const Decoder* decoders, int slice, Address inputs,
                                   const Work& after_first_step) {
    typename Decoder::Slice fetched[kStrips];
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) fetched[strip] = decoders[strip].Fetch(slice);
    NYBBLE_UNROLL
    for (int step = 0; step < SliceOperands::kSteps; ++step) {
      // Decoding a step at a time holds fewer registers.
      typename Math::Operand weights[kStrips];
      NYBBLE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        if (kFetchesSteps) decoders[strip].FetchCodes(slice, fetched[strip]);
        Vector fragment;
        decoders[strip].DecodeStep(fetched[strip], step, fragment.words);
        weights[strip] = Math::AsRows(fragment);
      }
      Math::SyncLanes();  // Or the compiler loads so far ahead that it spills.
      NYBBLE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const typename Math::Operand slots = Math::LoadAsColumns([&](int slot, int piece) {
          return inputs + (PieceAt(slot, piece) ^ step * 32) + pass * kSumsPassSlots * 128;
        });
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips; ++strip)
          Math::Multiply(sums_[strip][pass], weights[strip], slots);
      }
      if (step == 0) after_first_step();
    }
  }

  NYBBLE_DEVICE void Finish(float weight_scale) const {
    auto* lines = reinterpret_cast<float*>(shared_ + warp_ * kSumsPassBytes);
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      Octet sums[kPasses];
      NYBBLE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) sums[pass] = Math::Unpack(sums_[strip][pass]);
      if (arguments_.splits == 1) {
        StripWriter<Math>(product_, batch_, first_strip_ + strip, weight_scale, lane_, lines)
            .template Write<kPasses>(0, [&](int pass) { return sums[pass]; });
      } else if (first_strip_ + strip < product_.weights.strips) {
        NYBBLE_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass * kSumsPassSlots >= batch_.count) break;
          StoreParcel(arguments_.Parcel(batch_index_, pass, first_strip_ + strip, split_), lane_,
                      sums[pass]);
        }
      }
    }
  }

  const ManyRowsArguments& arguments_;
  const Product& product_ = arguments_.product;
  std::uint8_t* const shared_;
  const int warp_ = WarpIndex<Math>();
  const int lane_ = LaneIndex();
  const Batch batch_;
  const int batch_index_;
  const int first_strip_;
  const int split_;
  const TileRange tiles_ = TileRange::OfSplit(product_.weights, split_, arguments_.splits);
  const int end_column_ = min(tiles_.end * Tiles::kDepth, static_cast<int>(product_.x.columns));
  typename Math::Sums sums_[kStrips][kPasses] = {};
  HeldVector held_[kSlots / kSlotsAtOnce];
};

template <typename Tiles, typename Math, int kIndex, int kThreads = kTiles[kIndex].threads(),
          int kSlots = kTiles[kIndex].slots>
__global__ void __launch_bounds__(kThreads, 2)
    ManyRowsProduct(const NYBBLE_GRID_CONSTANT ManyRowsArguments arguments) {
  if constexpr (kTiles[kIndex].RunsOn(Math::kUnit, Tiles::kKind)) {
    const Routing& routing = arguments.product.routing;
    if (routing.offsets != nullptr) Math::WaitForPrerequisites();
    // Neighbouring blocks share their weights, which then come from the cache.
    const unsigned batches = routing.BatchCount(kSlots);
    const auto index = static_cast<int>(blockIdx.x % batches);
    const auto job = static_cast<int>(blockIdx.x / batches);
    const Batch batch = FindBatch(routing, kSlots, index);
    if (batch.count <= 0) return;
    ManyRowsWarp<Tiles, Math, kIndex>(arguments, Math::SharedMemory(), UniformBatch<Math>(batch),
                                      index, job / arguments.splits, job % arguments.splits)
        .Run();
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_MANY_ROWS_CUH_
