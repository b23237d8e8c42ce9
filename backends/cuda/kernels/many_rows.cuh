// The product for many rows on chips without wgmma. It takes no gate.
//
// A block multiplies a batch of slots by a run of strips, over all of K or over one split of it.
// Its 4 warps share the activations, and each decodes strips of its own, so every weight is decoded
// once for each batch. Copies run two stages of activations ahead, and bring a tile of weights
// along with the stage that it starts in.
//
// x is contiguous, aligned f16.

#ifndef NYBBLE_BACKENDS_CUDA_KERNELS_MANY_ROWS_CUH_
#define NYBBLE_BACKENDS_CUDA_KERNELS_MANY_ROWS_CUH_

#include <cstdint>

#include "backends/cuda/kernels/ampere_ptx.cuh"
#include "backends/cuda/kernels/cuda_math.cuh"
#include "backends/cuda/kernels/tile_sums.cuh"
#include "backends/cuda/tiles.h"
#include "backends/gpu/tile_decoder.h"

namespace nybble::cuda {

template <typename Tiles, int kIndex>
class ManyRowsWarp {
  static constexpr int kSlots = kTiles[kIndex].slots;
  static constexpr int kWarps = kTiles[kIndex].warps;
  static constexpr int kStrips = kTiles[kIndex].strips_per_warp();
  static constexpr int kSliceBytes = kTiles[kIndex].SliceBytes();
  static constexpr int kStageSlices = kTiles[kIndex].StageSlices(Tiles::kDepth);
  static constexpr int kTileStages = Tiles::kSlices / kStageSlices;
  static constexpr int kInputStages = ManyRowsMemory::kInputStages;
  static constexpr int kWeightStages = ManyRowsMemory::WeightStages(kTiles[kIndex], Tiles::kDepth);
  static constexpr int kWeightsAt = ManyRowsMemory::InputBytes(kTiles[kIndex], Tiles::kDepth);
  static constexpr int kPasses = kSlots / kSumsPassSlots;
  static constexpr bool kFetchesSteps = Tiles::kLowBits == 32;  // A slice of f32 is 32 registers.
  using Decoder = gpu::TileDecoder<Tiles, CudaMath>;

 public:
  NYBBLE_DEVICE ManyRowsWarp(const ManyRowsArguments& arguments, std::uint8_t* shared,
                             gpu::Batch batch, int batch_index, int block_of_strips, int split)
      : arguments_(arguments),
        shared_(shared),
        batch_(batch),
        batch_index_(batch_index),
        first_strip_((block_of_strips * kWarps + warp_) * kStrips),
        split_(split) {}

  NYBBLE_DEVICE void Run() {
    for (int step = 0; step < kInputStages - 1; ++step) CopyWeights(step);
    const float range = Uniform(WeightRange(product_.weights, batch_.place).forward);
    CudaMath::WaitForPrerequisites();
    for (int step = 0; step < kInputStages - 1; ++step) CopyInputs(step);
    int stage = 0;
    NYBBLE_ROLLED
    for (int tile = 0; tile < tiles_.end - tiles_.begin; ++tile) {
      Decoder decoders[kStrips];
      NYBBLE_UNROLL
      for (int part = 0; part < kTileStages; ++part) {
        WaitForCopies<kInputStages - 2>();
        __syncthreads();
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips && part == 0; ++strip) {
          decoders[strip] = Decoder(product_.weights, TileIn(tile, strip), lane_, range);
        }
        NYBBLE_UNROLL
        for (int slice = 0; slice < kStageSlices; ++slice) {
          MultiplySlice(decoders, part * kStageSlices + slice, SliceIn(stage, slice), [&] {
            // The tensor cores now have work to do while the copies are started.
            if (slice > 0) return;
            CopyWeights(tile * kTileStages + part + kInputStages - 1);
            CopyInputs(tile * kTileStages + part + kInputStages - 1);
          });
        }
        stage = stage + 1 == kInputStages ? 0 : stage + 1;
      }
    }
    CudaMath::ReleaseDependents();
    WaitForCopies<0>();
    __syncthreads();
    Finish(gpu::RangeScale::InverseOf(range));
  }

 private:
  NYBBLE_DEVICE std::uint8_t* TileIn(unsigned tile, int strip) const {
    return shared_ + kWeightsAt +
           ((tile % kWeightStages * kWarps + warp_) * kStrips + strip) *
               Tiles::Bytes(product_.weights);
  }
  NYBBLE_DEVICE std::uint32_t SliceIn(int stage, int slice) const {
    return SharedAddress(shared_) + (stage * kStageSlices + slice) * kSliceBytes;
  }
  // A slot's 128 bytes are permuted by its number, so that 8 slots' pieces lie in different banks.
  static NYBBLE_DEVICE int PieceAt(int slot, int piece) {
    return slot * 128 + (piece ^ slot % 8) * 16;
  }

  NYBBLE_DEVICE void CopyWeights(unsigned step) const {
    const gpu::PackedMatrix& weights = product_.weights;
    const int tile = static_cast<int>(step / kTileStages);
    if (tiles_.begin + tile >= tiles_.end || step % kTileStages != 0) return;
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      CopyTileAsync<Tiles::kMaxBytes>(
          SharedAddress(TileIn(tile, strip)),
          weights.Tile(batch_.place, min(first_strip_ + strip, weights.strips - 1),
                       tiles_.begin + tile),
          Tiles::Bytes(weights), lane_);
    }
  }

  // Also ends the group of copies. Past the last step it writes zeros, since a branch would keep
  // its instructions from mixing with the products.
  NYBBLE_DEVICE void CopyInputs(unsigned step) const {
    constexpr int kSlotsAtOnce = kWarps * gpu::kLanes / 8;
    const int first_slot = static_cast<int>(threadIdx.x / 8);

    NYBBLE_UNROLL
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const int column = tiles_.begin * Tiles::kDepth +
                         (step * kStageSlices + slice) * gpu::kSliceDepth + lane_ % 8 * 8;
      const int slots = column < end_column_ ? batch_.count - first_slot : 0;
      const auto pitch = static_cast<unsigned>(product_.x.row_stride) * 2;
      const auto* from =
          static_cast<const std::uint8_t*>(product_.x.data) +
          std::uint64_t{pitch} * static_cast<unsigned>(batch_.first_slot + first_slot) +
          2U * column;
      const std::uint32_t to = SliceIn(step % kInputStages, slice) + PieceAt(first_slot, lane_ % 8);
      NYBBLE_UNROLL
      for (int slot = 0; slot < kSlots; slot += kSlotsAtOnce) {
        CopyAsyncOrZero(to + slot * 128, from + std::uint64_t{pitch} * slot, slot < slots);
      }
    }
    CommitCopies();
  }

  template <typename Work>
  NYBBLE_DEVICE void MultiplySlice(const Decoder* decoders, int slice, std::uint32_t inputs,
                                   const Work& after_first_step) {
    typename Decoder::Slice fetched[kStrips];
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) fetched[strip] = decoders[strip].Fetch(slice);
    NYBBLE_UNROLL
    for (int step = 0; step < gpu::SliceOperands::kSteps; ++step) {
      // Decoding a step at a time holds fewer registers.
      gpu::Vector a[kStrips];
      NYBBLE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        if (kFetchesSteps) fetched[strip] = decoders[strip].Fetch(slice);
        decoders[strip].DecodeStep(fetched[strip], step, a[strip].words);
      }
      const std::uint32_t address =
          inputs + (PieceAt(lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2) ^ step * 32);
      __syncwarp();  // Or ptxas loads so far ahead that it spills.
      NYBBLE_UNROLL
      for (int slot = 0; slot < kSlots; slot += 16) {
        const gpu::Vector b = LoadMatrices(address + slot * 128);
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          MultiplyAccumulate(&sums_[strip * kSlots / 2 + slot / 2], a[strip].words, b.words);
          MultiplyAccumulate(&sums_[strip * kSlots / 2 + slot / 2 + 4], a[strip].words,
                             b.words + 2);
        }
      }
      if (step == 0) after_first_step();
    }
  }

  NYBBLE_DEVICE void Finish(float weight_scale) const {
    auto* lines = reinterpret_cast<float*>(shared_ + warp_ * kSumsPassBytes);
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      if (arguments_.splits == 1) {
        StripWriter(product_, batch_, first_strip_ + strip, weight_scale, lane_, lines)
            .Write<kPasses>(0, [&](int pass) { return PassOf(sums_, strip * kPasses + pass); });
      } else if (first_strip_ + strip < product_.weights.strips) {
        NYBBLE_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass * kSumsPassSlots >= batch_.count) break;
          StoreParcel(arguments_.Parcel(batch_index_, pass, first_strip_ + strip, split_), lane_,
                      sums_ + (strip * kPasses + pass) * kSumsPerPass);
        }
      }
    }
  }

  const ManyRowsArguments& arguments_;
  const gpu::Product& product_ = arguments_.product;
  std::uint8_t* const shared_;
  const int warp_ = WarpIndex();
  const int lane_ = LaneIndex();
  const gpu::Batch batch_;
  const int batch_index_;
  const int first_strip_;
  const int split_;
  const TileRange tiles_ = TileRange::OfSplit(product_.weights, split_, arguments_.splits);
  const int end_column_ = min(tiles_.end * Tiles::kDepth, static_cast<int>(product_.x.columns));
  float sums_[kStrips * kSlots / 2] = {};
};

template <typename Tiles, int kIndex, int kThreads = kTiles[kIndex].threads(),
          int kSlots = kTiles[kIndex].slots>
__global__ void __launch_bounds__(kThreads, 2)
    ManyRowsProduct(const __grid_constant__ ManyRowsArguments arguments) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) std::uint8_t shared[];
  const gpu::Routing& routing = arguments.product.routing;
  if (routing.offsets != nullptr) CudaMath::WaitForPrerequisites();
  // Neighbouring blocks share their weights, which then come from the cache.
  const unsigned batches = routing.BatchCount(kSlots);
  const auto index = static_cast<int>(blockIdx.x % batches);
  const auto job = static_cast<int>(blockIdx.x / batches);
  const gpu::Batch batch = gpu::FindBatch(routing, kSlots, index);
  if (batch.count <= 0) return;
  ManyRowsWarp<Tiles, kIndex>(arguments, shared, Uniform(batch), index, job / arguments.splits,
                              job % arguments.splits)
      .Run();
#endif
}

}  // namespace nybble::cuda

#endif  // NYBBLE_BACKENDS_CUDA_KERNELS_MANY_ROWS_CUH_
