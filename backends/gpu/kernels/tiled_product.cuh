// The f32 product for many rows, whose time is that of its multiply-adds.
//
// A block multiplies 8 strips by 64 slots, in rounds of 32 columns. In each, a group of lanes
// decodes its strip and a thread stages 8 inputs, both into shared memory with a line for each
// column. A thread then adds to its 8 outputs of 4 slots, with three loads for every 32
// multiply-adds.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_TILED_PRODUCT_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_TILED_PRODUCT_CUH_

#include <cstdint>

#include "backends/gpu/float_decoder.h"
#include "backends/gpu/float_tiles.h"
#include "backends/gpu/kernels/slot_steps.cuh"

namespace nybble::gpu {

template <typename Tiles, typename Math>
class TiledBlock {
  using Decoder = FloatDecoder<Tiles, Math>;
  static constexpr int kSlots = kManyRowsTile.slots;
  static constexpr int kOctets = kManyRowsTile.strips * kStripRows / Octet::kSize;  // Of outputs.
  static constexpr int kOwnSlots = 4;
  static constexpr int kRoundSteps = 2;
  static constexpr int kSliceRounds = kSliceSteps / kRoundSteps;
  static constexpr int kRoundColumns = kRoundSteps * kStepDepth;
  static constexpr int kRoundOctets = kRoundColumns / Octet::kSize;
  static_assert(kSlots * kRoundOctets == kBlockThreads);
  static_assert(kSlots / kOwnSlots * kOctets == kBlockThreads);

  struct alignas(16) Quartet {
    float values[4];
  };

 public:
  struct Shared {
    // Every octet's first half, then every second half, so that neighbouring threads read
    // neighbouring banks.
    Quartet weights[kRoundColumns][2 * kOctets + 1];
    Quartet inputs[kRoundColumns][kSlots / kOwnSlots + 1];
    float norm_scales[kSlots];
  };

  NYBBLE_DEVICE TiledBlock(const Product& product, Shared& shared, Batch batch, int first_strip)
      : product_(product), shared_(shared), batch_(batch), first_strip_(first_strip) {}

  NYBBLE_DEVICE void Run() {
    const PackedMatrix& weights = product_.weights;
    // Groups past the last strip repeat it, and their sums are dropped.
    const int strip = min(first_strip_ + group_, weights.strips - 1);
    NYBBLE_ROLLED
    for (int tile = 0; tile < weights.tiles_per_strip; ++tile) {
      const std::uint8_t* packed = weights.Tile(batch_.place, strip, tile);
      Decoder decoder(weights, packed + Tiles::kScalesAt, lane_);
      typename Decoder::Codes codes = {};
      NYBBLE_ROLLED
      for (int round = 0; round < Decoder::kSteps / kRoundSteps; ++round) {
        if (round % kSliceRounds == 0) codes.Load(packed, lane_, round / kSliceRounds);
        const Octet inputs = LoadRowInputs<Math>(
            product_, RowOfSlot(product_, batch_, thread_ / kRoundOctets),
            tile * Tiles::kDepth + round * kRoundColumns + thread_ % kRoundOctets * Octet::kSize,
            squares_);
        __syncthreads();
        StageWeights(decoder, codes, round);
        StageInputs(inputs);
        __syncthreads();
        if (first_slot_ < batch_.count) Multiply();
      }
    }
    const float scale = NormScale(product_, Math::SumAmongLanes(squares_, kRoundOctets));
    if (thread_ % kRoundOctets == 0) shared_.norm_scales[thread_ / kRoundOctets] = scale;
    __syncthreads();
    Finish();
  }

 private:
  // The decoder needs constant steps, and only this part of a round is worth repeating for them.
  NYBBLE_DEVICE void StageWeights(Decoder& decoder, const typename Decoder::Codes& codes,
                                  int round) const {
    NYBBLE_UNROLL
    for (int step = 0; step < Decoder::kSteps; ++step) {
      if (step / kRoundSteps != round) continue;
      const StepWeights weights = decoder.Decode(codes, step);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int column = step % kRoundSteps * kStepDepth + i % 4 / 2 * 8 + lane_ % 4 * 2 + i % 2;
        const int octet = 2 * group_ + i / 4;
        shared_.weights[column][lane_ / 16 * kOctets + octet].values[lane_ / 4 % 4] =
            weights.rows[i / 4][i % 4];
      }
    }
  }

  NYBBLE_DEVICE void StageInputs(const Octet& inputs) const {
    const int slot = thread_ / kRoundOctets;
    NYBBLE_UNROLL
    for (int i = 0; i < Octet::kSize; ++i) {
      shared_.inputs[thread_ % kRoundOctets * Octet::kSize + i][slot / kOwnSlots]
          .values[slot % kOwnSlots] = inputs.values[i];
    }
  }

  NYBBLE_DEVICE void Multiply() {
#pragma unroll 8
    for (int column = 0; column < kRoundColumns; ++column) {
      const Quartet weights[2] = {shared_.weights[column][octet_],
                                  shared_.weights[column][kOctets + octet_]};
      const Quartet inputs = shared_.inputs[column][first_slot_ / kOwnSlots];
      NYBBLE_UNROLL
      for (int slot = 0; slot < kOwnSlots; ++slot) {
        NYBBLE_UNROLL
        for (int i = 0; i < Octet::kSize; ++i) {
          float& sum = sums_[slot].values[i];
          sum = fmaf(weights[i / 4].values[i % 4], inputs.values[slot], sum);
        }
      }
    }
  }

  // The sums move along, because registers cannot be indexed.
  NYBBLE_DEVICE void Finish() {
    const int output = first_strip_ * kStripRows + octet_ * Octet::kSize;
    NYBBLE_ROLLED
    for (int slot = first_slot_; slot < min(first_slot_ + kOwnSlots, batch_.count); ++slot) {
      FinishOutputs<Math>(product_, batch_, slot, output, sums_[0], shared_.norm_scales[slot]);
      NYBBLE_UNROLL
      for (int i = 1; i < kOwnSlots; ++i) sums_[i - 1] = sums_[i];
    }
  }

  const Product& product_;
  Shared& shared_;
  const Batch batch_;
  const int first_strip_;
  const int thread_ = static_cast<int>(threadIdx.x);
  const int group_ = thread_ / kLanes;
  const int lane_ = thread_ % kLanes;
  // Which sums are this thread's.
  const int octet_ = thread_ % kOctets;
  const int first_slot_ = thread_ / kOctets * kOwnSlots;
  Octet sums_[kOwnSlots] = {};
  float squares_ = 0;  // Of the inputs that it stages.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_TILED_PRODUCT_CUH_
