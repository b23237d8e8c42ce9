// Multiplies a packed tile by a few rows of x without decoding its weights.
//
// A masked code is already a subnormal half, which the tensor core takes exactly. Each group gets
// sums of its own, and only those meet the group's scale, in f32. Its offset meets the sum of its
// activations. That saves two of the three instructions that decoding spends on a pair of codes.
//
// With 8 slots the tensor core's columns are the slots, and a lane gets each scale from its owner.
// With one they are 8 groups of it, so a group's sums come out in the lane that has its scale,
// beside columns that mean nothing. Where x is zero in the other lanes' columns, the four lanes'
// groups can share their sums, and then need one multiplication between them.

#ifndef NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_CODE_PRODUCT_CUH_
#define NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_CODE_PRODUCT_CUH_

#include <bit>
#include <cstdint>

#include "backends/gpu/matrix/kernels/policy.cuh"
#include "backends/gpu/matrix/kernels/staged_inputs.cuh"
#include "backends/gpu/tile_codes.h"
#include "backends/gpu/tile_groups.h"

namespace nybble::gpu {

// It needs NVIDIA's policy, from Ampere on.
template <typename Tiles, typename Math, int kSlots>
class CodeProduct {
  using Codes = SliceCodes<Tiles, Math>;
  using Groups = OwnGroups<Tiles, Math>;
  static_assert(kSlots == 1 || kSlots == 8);
  static constexpr bool kIsSingle = kSlots == 1;
  static constexpr int kOwnSlots = kIsSingle ? 1 : 2;
  static constexpr int kGroupSteps = Groups::kValues / 16;
  // A register holds 8 columns of x.
  static constexpr int kGroupRegisters = Groups::kValues / 8;
  static constexpr int kRegisters = kIsSingle ? 4 : Tiles::kDepth / 8;
  // Longer groups gain too little for the registers.
  static constexpr bool kSharesSums = kIsSingle && kGroupSteps == 1;
  // In a plane of two bits, every other group's codes lie higher than the first's.
  static constexpr bool kStepsDiffer = requires { requires Codes::kStepsDiffer; };
  static constexpr std::uint32_t kOnes = PowersOfTwo(0);
  // Where every offset is the same multiple of its scale, the sums of x take that factor once.
  static constexpr bool kOffsetIsScaled = requires { requires !Tiles::BlockFormat::kHasOffset; };
  static constexpr float kSumFactor = [] {
    if constexpr (kOffsetIsScaled) return -Groups::kZero;
    return 1;
  }();

 public:
  static constexpr bool kTakesRange = !Tiles::kHasF16Range;
  using Sums = LaneSums<kOwnSlots>;

  // Takes x, as f16 or bf16, into registers. `scales` are what this lane's slots' sums must be
  // multiplied by, and bf16 sets them.
  NYBBLE_DEVICE CodeProduct(const StagedRows& rows, float* scales) {
    const int lane = lane_;
    const std::uint8_t* row = kIsSingle ? rows.first : rows.Of(lane & 7);
    NYBBLE_UNROLL
    for (int first = 0; first < kRegisters; first += 4) {
      unsigned octet = first + (lane >> 3);
      if constexpr (kIsSingle) {
        const int own =
            min(static_cast<int>(octet / kGroupRegisters * 2) + (lane & 1), Groups::kCount - 1);
        octet = Groups::Group(lane >> 1 & 3, own) * kGroupRegisters + octet % kGroupRegisters;
      }
      const Vector loaded = Math::LoadMatrices(row + octet * 16);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) inputs_[first + i] = loaded.words[i];
    }
    if (rows.is_bf16) ConvertInputs(scales);
    if constexpr (Groups::kHasPlainOffset) SumInputs();
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kRegisters && kSharesSums; ++i) {
      const std::uint32_t masked = lane >> 3 == i / kRegisters ? inputs_[i % kRegisters] : 0;
      // Or ptxas works it out again for every tile.
      masked_[i / kRegisters][i % kRegisters] = Math::FromLane(masked, lane);
    }
  }

  // The weights count `range` times over.
  NYBBLE_DEVICE Sums Multiply(const PackedMatrix& matrix, const std::uint8_t* tile,
                              float range) const {
    const Groups groups(matrix, tile + Tiles::kScalesAt, lane_, range);
    Sums sums = {};
    float parts[4] = {};
    // Where a slice has one owner it need not be a constant. Unrolled further, that case spills.
    [[maybe_unused]] constexpr int kUnrolled =
        kIsSingle && !Groups::kInterleaved ? 2 : Tiles::kSlices;
#pragma unroll kUnrolled
    for (int slice = 0; slice < Tiles::kSlices; ++slice) {
      Codes codes;
      if constexpr (Tiles::kHasCodebook) {
        codes.Load(tile, lane_, slice, Math::SharedMemory());
      } else {
        codes.Load(tile, lane_, slice);
      }
      NYBBLE_UNROLL
      for (int first_step = 0; first_step < 4; first_step += kGroupSteps) {
        const int group = (4 * slice + first_step) / kGroupSteps;
        const int owner = Groups::OwnerOf(group);
        const std::uint32_t* b = (kSharesSums ? masked_[owner] : inputs_) +
                                 (kIsSingle ? Groups::OwnOf(group) / 2 : group) * kGroupRegisters;
        NYBBLE_UNROLL
        for (int step = 0; step < kGroupSteps; ++step) {
          Math::MultiplyNarrow(parts, PairsOf(codes, first_step + step, range).pairs, b + 2 * step);
        }
        if (kSharesSums && owner != 3) continue;
        AddGroup(groups, group, parts, sums);
        NYBBLE_UNROLL
        for (float& part : parts) part = 0;
      }
    }
    if constexpr (!Tiles::kIsDense) {
      const Sums offsets = Groups::kHasPlainOffset ? MultiplyOffsets(groups) : Sums{};
      NYBBLE_UNROLL
      for (int i = 0; i < Sums::kCount; ++i) {
        const int step = kStepsDiffer && kIsSingle ? lane_ & 1 : 0;
        const float unit = PowerOfTwo(Codes::PlainExponent(4 * step + i / kOwnSlots));
        sums.values[i] = fmaf(sums.values[i], unit, offsets.values[i]);
      }
    }
    return sums;
  }

 private:
  static NYBBLE_DEVICE float PowerOfTwo(int exponent) {
    return std::bit_cast<float>((127 + exponent) << 23);
  }

  static NYBBLE_DEVICE float Tf32Part(float value) {
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0xFFFFE000);
  }

  // Lanes 4s to 4s + 3 hold slot s, unless all hold the only one.
  NYBBLE_DEVICE void ConvertInputs(float* scales) {
    constexpr std::uint32_t kNoSigns = Twice(0x7FFF);
    std::uint32_t highest = 0;
    std::uint32_t lowest = 0;
    NYBBLE_UNROLL
    for (const std::uint32_t pair : inputs_) {
      highest = Math::HigherBF16s(highest, pair);
      lowest = Math::LowerBF16s(lowest, pair);
    }
    const std::uint32_t both = Math::HigherBF16s(highest, lowest & kNoSigns);
    const auto range = RangeScale::For(
        Math::LargestAmongLanes(max(both << 16, both & 0xFFFF0000), kIsSingle ? kLanes : 4));
    const std::uint32_t factors = Twice(std::bit_cast<std::uint32_t>(range.forward) >> 16);
    NYBBLE_UNROLL
    for (std::uint32_t& pair : inputs_) {
      pair = Math::MultiplyBF16s(pair, factors);
      pair = Math::RoundToHalves(std::bit_cast<float>(pair << 16),
                                 std::bit_cast<float>(pair & 0xFFFF0000));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnSlots; ++i) {
      scales[i] =
          kIsSingle ? range.inverse : Math::FromLane(range.inverse, 4 * (2 * (lane_ & 3) + i));
    }
  }

  static NYBBLE_DEVICE StepPairs PairsOf(const Codes& codes, int step, float range) {
    if constexpr (Tiles::kIsDense) {
      return EachPair(step, [&](int pair) { return codes.Pair(pair, range); });
    } else {
      return codes.Plain(step);
    }
  }

  NYBBLE_DEVICE void AddGroup(const Groups& groups, int group, const float* parts,
                              Sums& sums) const {
    const int owner = Groups::OwnerOf(group);
    const int own = Groups::OwnOf(group);
    NYBBLE_UNROLL
    for (int row = 0; row < 2; ++row) {
      float scale = groups.affines[own][row].scale;
      if constexpr (kStepsDiffer && !kIsSingle) scale *= PowerOfTwo(-Codes::BitOf(4 * (lane_ & 1)));
      if constexpr (kSharesSums) {
        sums.values[row] = fmaf(parts[2 * row + own % 2], scale, sums.values[row]);
      } else if constexpr (kIsSingle) {
        sums.values[row] = Math::MultiplyAddIf((lane_ & 3) == owner, parts[2 * row + own % 2],
                                               scale, sums.values[row]);
      } else {
        if (!Tiles::kIsDense) scale = Math::FromQuadLane(scale, owner);
        NYBBLE_UNROLL
        for (int i = 2 * row; i < 2 * row + 2; ++i)
          sums.values[i] = fmaf(parts[i], scale, sums.values[i]);
      }
    }
  }

  // For one slot, a lane gets its own groups' sums. Otherwise x is the A operand and B picks out
  // groups, which leaves lane 4s + c with owner c's for slot s: a B operand in its turn. That one
  // is tf32, so the sum is kept in two parts.
  NYBBLE_DEVICE void SumInputs() {
    NYBBLE_UNROLL
    for (int own = 0; own < Groups::kCount; own += kIsSingle ? 2 : 1) {
      float sums[4] = {};
      if constexpr (kIsSingle) {
        constexpr std::uint32_t kAllOnes[4] = {kOnes, kOnes, kOnes, kOnes};
        NYBBLE_UNROLL
        for (int step = 0; step < kGroupSteps; ++step) {
          Math::MultiplyNarrow(sums, kAllOnes, inputs_ + own / 2 * kGroupRegisters + 2 * step);
        }
        input_sums_[own][0] = sums[0] * kSumFactor;
        if (own + 1 < Groups::kCount) input_sums_[own + 1][0] = sums[1] * kSumFactor;
      } else {
        const auto pick = [&](int first) {
          return lane_ >> 3 == Groups::OwnerOf(first / kGroupRegisters) ? kOnes : 0;
        };
        NYBBLE_UNROLL
        for (int first = 0; first < kRegisters; first += 4) {
          const std::uint32_t picks[2] = {pick(first), pick(first + 2)};
          if (Groups::OwnOf(first / kGroupRegisters) != own) continue;
          Math::MultiplyNarrow(sums, inputs_ + first, picks);
        }
        const float sum = (sums[0] + sums[2]) * kSumFactor;
        input_sums_[own][0] = Tf32Part(sum);
        input_sums_[own][1] = sum - input_sums_[own][0];
      }
    }
  }

  NYBBLE_DEVICE Sums MultiplyOffsets(const Groups& groups) const {
    Sums sums = {};
    NYBBLE_UNROLL
    for (int own = 0; own < Groups::kCount; ++own) {
      const Affine* rows = groups.affines[own];
      const float upper = kOffsetIsScaled ? rows[0].scale : rows[0].offset;
      const float lower = kOffsetIsScaled ? rows[1].scale : rows[1].offset;
      const float* input_sums = input_sums_[own];
      if constexpr (kIsSingle) {
        sums = {fmaf(upper, input_sums[0], sums.values[0]),
                fmaf(lower, input_sums[0], sums.values[1])};
      } else {
        // Each part of an offset meets each part of a sum.
        const float parts[4] = {Tf32Part(upper), Tf32Part(lower), upper - Tf32Part(upper),
                                lower - Tf32Part(lower)};
        Math::MultiplyTf32(sums.values, parts, input_sums[0], input_sums[1]);
        Math::MultiplyTf32(sums.values, parts, input_sums[1], input_sums[0]);
      }
    }
    return sums;
  }

  const int lane_ = LaneIndex();
  std::uint32_t inputs_[kRegisters];
  std::uint32_t masked_[4][kSharesSums ? kRegisters : 1];  // For each owner's groups.
  float input_sums_[Groups::kCount][kOwnSlots];
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_MATRIX_KERNELS_CODE_PRODUCT_CUH_
