// The f32 product for a few rows, whose time is that of reading the weights.
//
// A block multiplies one to four strips, and as many of a gate, by a batch of slots. Its 8 groups
// of lanes are dealt out to those, and take a strip's tiles in turn. A group loads a tile's codes
// straight into registers, and stages its scales and the inputs that they meet in shared memory of
// its own, so groups wait for each other only to add up. As soon as a slice's registers are free,
// the next tile's slice is loaded into them. The order of the sums depends on the weights, the chip
// and `kSlots` alone.

#ifndef NYBBLE_BACKENDS_GPU_KERNELS_VECTOR_PRODUCT_CUH_
#define NYBBLE_BACKENDS_GPU_KERNELS_VECTOR_PRODUCT_CUH_

#include <algorithm>
#include <cstdint>

#include "backends/gpu/float_decoder.h"
#include "backends/gpu/float_tiles.h"
#include "backends/gpu/kernel_arguments.h"
#include "backends/gpu/kernels/slot_steps.cuh"

namespace nybble::gpu {

template <typename Tiles, typename Math, int kSlots>
class VectorBlock {
  using Decoder = FloatDecoder<Tiles, Math>;
  static constexpr int kGroups = kBlockThreads / kLanes;
  // Less than a tile for several slots, so that AMD's 64 KiB hold three blocks.
  static constexpr int kStagedColumns = kSlots == 1 ? Tiles::kDepth : 128;
  static constexpr int kStagedSteps = kStagedColumns / kStepDepth;
  static constexpr int kStagedOctets = kStagedColumns / Octet::kSize;
  static constexpr int kSlotLanes = kLanes / kSlots;  // They stage one slot.
  // With one slot there are fewer sums than weights to scale.
  static constexpr bool kScalesSums = kSlots == 1 && Decoder::kHasFractions;
  static constexpr int kGroupOctets = Decoder::kGroupSteps * kStepDepth / Octet::kSize;
  static constexpr int kVectorBytes = sizeof(Vector);
  static constexpr int kTileScaleVectors = Tiles::kMaxScaleBytes / kVectorBytes;
  static constexpr int kOwnScaleVectors = CeilDiv(kTileScaleVectors, kLanes);

  struct alignas(8) Pair {
    float values[2];
  };
  // The inputs that one lane needs for a step.
  struct alignas(16) StepInputs {
    Pair pairs[2];
  };

 public:
  struct Shared {
    // By the lane's place in its four. One spare step keeps those on different banks.
    StepInputs inputs[kGroups][kSlots][4][kStagedSteps + 1];
    Vector scales[kGroups][std::max(kTileScaleVectors, 1)];
    alignas(16) float shares[kGroups][kStagedOctets];  // Each octet's, of the mean of a group of x.
    float squares[kGroups][kSlots];
    float sums[kGroups][kSlots][kStripRows];
  };

  NYBBLE_DEVICE VectorBlock(const Product& product, Shared& shared, Batch batch, int first_strip)
      : product_(product), shared_(shared), batch_(batch), first_strip_(first_strip) {}

  NYBBLE_DEVICE void Run() {
    const PackedMatrix& weights = product_.weights;
    const int part = group_ >> sharers_shift_;  // Strips past the matrix's edge repeat its last.
    const int strip = min(first_strip_ + (part & (product_.block_strips - 1)), weights.strips - 1);
    const std::uint8_t* tiles = part < product_.block_strips
                                    ? weights.Tile(batch_.place, strip, 0)
                                    : product_.gate.Tile(batch_.place, strip, 0);
    // Past the strip's end, its last tile is loaded in vain.
    const auto tile_at = [&](int tile) {
      return tiles + std::int64_t{min(tile, weights.tiles_per_strip - 1)} * Tiles::Bytes(weights);
    };
    int tile = group_ & (sharers_ - 1);
    LoadScales(tile_at(tile));
    NYBBLE_UNROLL
    for (int slice = 0; slice < Tiles::kSlices; ++slice)
      codes_[slice].Load(tile_at(tile), lane_, slice);
    NYBBLE_ROLLED
    for (; tile < weights.tiles_per_strip; tile += sharers_) {
      MultiplyTile(tile * Tiles::kDepth, tile_at(tile + sharers_));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kSlots; ++i) {
      const float sum = Math::SumAmongLanes(sums_[i / 2][i % 2], 4);
      if (lane_ % 4 == 0) shared_.sums[group_][i / 2][i % 2 * 8 + lane_ / 4] = sum;
    }
    const float squares = Math::SumAmongLanes(squares_, kSlotLanes);
    if (lane_ % kSlotLanes == 0) shared_.squares[group_][lane_ / kSlotLanes] = squares;
    __syncthreads();
    Finish();
    __syncthreads();
  }

 private:
  // Calls `work(own, index, word)` for each of this lane's words of a tile's scales. Copied as
  // whole vectors, AMD's compiler would keep them in memory.
  template <typename Work>
  NYBBLE_DEVICE void ForEachScaleWord(const Work& work) {
    const int count = (Tiles::Bytes(product_.weights) - Tiles::kScalesAt) / kVectorBytes;
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnScaleVectors; ++i) {
      if (lane_ + i * kLanes >= count) continue;
      NYBBLE_UNROLL
      for (int word = 0; word < 4; ++word) work(scales_[i].words[word], lane_ + i * kLanes, word);
    }
  }

  NYBBLE_DEVICE void LoadScales(const std::uint8_t* tile) {
    const auto* vectors = reinterpret_cast<const Vector*>(tile + Tiles::kScalesAt);
    ForEachScaleWord(
        [&](std::uint32_t& own, int index, int word) { own = vectors[index].words[word]; });
  }

  NYBBLE_DEVICE void MultiplyTile(int first_column, const std::uint8_t* next_tile) {
    StageInputs(first_column);
    ForEachScaleWord([&](std::uint32_t own, int index, int word) {
      shared_.scales[group_][index].words[word] = own;
    });
    Math::SyncLanes();
    LoadScales(next_tile);
    Decoder decoder(product_.weights, reinterpret_cast<std::uint8_t*>(shared_.scales[group_]),
                    lane_);
    NYBBLE_UNROLL
    for (int first = 0; first < Decoder::kSteps; first += kStagedSteps) {
      if (first > 0) StageInputs(first_column + first * kStepDepth);
      float parts[kSlots][2] = {};
      NYBBLE_UNROLL
      for (int step = first; step < first + kStagedSteps; ++step) {
        const int slice = step / kSliceSteps;
        if constexpr (kScalesSums) {
          Multiply(Decoder::Fractions(codes_[slice], step), step, parts);
          if ((step + 1) % Decoder::kGroupSteps == 0)
            AddGroup(decoder, step / Decoder::kGroupSteps, parts[0]);
        } else {
          Multiply(decoder.Decode(codes_[slice], step), step - first, sums_);
        }
        if ((step + 1) % kSliceSteps == 0) codes_[slice].Load(next_tile, lane_, slice);
      }
    }
    if constexpr (kScalesSums)
      decoder.AddOffsets(lane_, [&](int group) { return MeanOf(group); }, sums_[0]);
  }

  NYBBLE_DEVICE void StageInputs(int first) {
    Math::SyncLanes();
    NYBBLE_ROLLED
    for (int octet = lane_ % kSlotLanes; octet < kStagedOctets; octet += kSlotLanes) {
      const Octet inputs =
          LoadRowInputs<Math>(product_, row_, first + octet * Octet::kSize, squares_);
      NYBBLE_UNROLL
      for (int place = 0; place < 4; ++place) {
        shared_.inputs[group_][lane_ / kSlotLanes][place][octet >> 1].pairs[octet & 1] = {
            inputs.values[2 * place], inputs.values[2 * place + 1]};
      }
      if constexpr (kScalesSums) {
        float share = 0;
        NYBBLE_UNROLL
        for (const float value : inputs.values)
          share = fmaf(value, 1.0F / (kGroupOctets * Octet::kSize), share);
        shared_.shares[group_][octet] = share;
      }
    }
    Math::SyncLanes();
  }

  NYBBLE_DEVICE void Multiply(const StepWeights& weights, int step,
                              float (&sums)[kSlots][2]) const {
    NYBBLE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const StepInputs inputs = shared_.inputs[group_][slot][lane_ % 4][step];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[slot][i % 2];
        sum = fmaf(weights.rows[i % 2][i / 2], inputs.pairs[i / 4].values[i / 2 % 2], sum);
      }
    }
  }

  NYBBLE_DEVICE void AddGroup(const Decoder& decoder, int group, float (&parts)[2]) {
    NYBBLE_UNROLL
    for (int row = 0; row < 2; ++row) {
      sums_[0][row] = fmaf(parts[row], decoder.ScaleOf(group, row), sums_[0][row]);
      parts[row] = 0;
    }
  }

  NYBBLE_DEVICE float MeanOf(int group) const {
    float mean = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kGroupOctets; ++i) mean += shared_.shares[group_][group * kGroupOctets + i];
    return mean;
  }

  // A thread finishes an output.
  NYBBLE_DEVICE void Finish() const {
    static_assert(kMostVectorStrips * kSlots * kStripRows <= kBlockThreads);
    const auto in_strip = static_cast<int>(threadIdx.x % kStripRows);
    const auto slot = static_cast<int>(threadIdx.x / kStripRows % kSlots);
    const auto strip = static_cast<int>(threadIdx.x / kStripRows / kSlots);
    const int output = (first_strip_ + strip) * kStripRows + in_strip;
    if (strip >= product_.block_strips || slot >= batch_.count || output >= product_.y.columns)
      return;
    const int row = DestinationRow(product_, batch_.first_slot + slot);
    if (row == kNoRow) return;
    const int gate_part = product_.IsGated() ? strip + product_.block_strips : strip;
    float value = 0;
    float argument = 0;
    float squares = 0;
#pragma unroll 2
    for (int sharer = 0; sharer < sharers_; ++sharer) {
      value += shared_.sums[strip * sharers_ + sharer][slot][in_strip];
      argument += shared_.sums[gate_part * sharers_ + sharer][slot][in_strip];
      squares += shared_.squares[sharer][slot];
    }
    const float scale = NormScale(product_, squares);
    argument *= scale;
    if (product_.bias.data != nullptr)
      argument += LoadElement<Math>(product_.bias, batch_.expert, output);
    value =
        Activate<Math>(product_.activation, argument) * (product_.IsGated() ? value * scale : 1);
    if (product_.accumulate) value += LoadElement<Math>(product_.y, row, output);
    Math::Store(product_.y.Address(row, output), product_.y.dtype, value);
  }

  const Product& product_;
  Shared& shared_;
  const Batch batch_;
  const int first_strip_;
  const int group_ = static_cast<int>(threadIdx.x / kLanes);
  const int lane_ = static_cast<int>(threadIdx.x % kLanes);
  // The groups of one strip.
  const int sharers_shift_ = (product_.IsGated() ? 2 : 3) - product_.block_strips / 2;
  const int sharers_ = 1 << sharers_shift_;
  const int row_ = RowOfSlot(product_, batch_, lane_ / kSlotLanes);  // Which this lane stages.
  float squares_ = 0;
  typename Decoder::Codes codes_[Tiles::kSlices];
  Vector scales_[std::max(kOwnScaleVectors, 1)] = {};
  float sums_[kSlots][2] = {};
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_KERNELS_VECTOR_PRODUCT_CUH_
