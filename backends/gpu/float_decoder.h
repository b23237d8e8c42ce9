// Decodes a packed tile, of any format, into f32. The only f16 arithmetic is exact.

#ifndef NYBBLE_BACKENDS_GPU_FLOAT_DECODER_H_
#define NYBBLE_BACKENDS_GPU_FLOAT_DECODER_H_

#include <bit>
#include <cmath>
#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "backends/gpu/tile_codes.h"
#include "backends/gpu/tile_groups.h"
#include "base/device_code.h"

namespace nybble::gpu {

inline constexpr int kStepDepth = 16;
inline constexpr int kSliceSteps = kSliceDepth / kStepDepth;

// What lane 4r + c has of a step: rows r and r + 8, at columns 2c, 2c + 1, 2c + 8 and 2c + 9.
struct StepWeights {
  float rows[2][4];
};

// One lane's view of a tile. All 32 lanes make the same calls, for each step in order.
template <typename Tiles, typename Math>
class FloatDecoder {
  using Groups = OwnGroups<Tiles, Math>;

 public:
  using Codes = SliceCodes<Tiles, Math>;
  static constexpr int kSteps = Tiles::kDepth / kStepDepth;

  NYBBLE_DEVICE FloatDecoder(const PackedMatrix& matrix, const std::uint8_t* scales, int lane)
      : groups_(matrix, scales, lane, /*range=*/1) {}

  // `step` is a constant, and `codes` are of its slice.
  NYBBLE_DEVICE StepWeights Decode(const Codes& codes, int step) {
    StepWeights weights;
    if constexpr (Tiles::kIsDense) {
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        weights.rows[i / 2 % 2][i / 4 * 2 + i % 2] = codes.Value(step % kSliceSteps * 8 + i);
      }
    } else {
      if (step * kStepDepth % Groups::kValues == 0) FetchGroup(step * kStepDepth / Groups::kValues);
      weights = Widen(codes.Centred(step % kSliceSteps));
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        float& weight = weights.rows[i % 2][i / 2];
        weight = std::fma(weight, group_[i % 2].scale, group_[i % 2].offset);
      }
    }
    return weights;
  }

  // Instead of `Decode`, a lane may multiply `Fractions` by x, and each group's sum by `ScaleOf`.
  // They lie within 1/16 of zero, so its sum of 8 cannot overflow. The scales grow by as much, for
  // which only those within f16's range have room.
  static constexpr bool kHasFractions = !Tiles::kIsDense && Tiles::kHasF16Range;
  static constexpr int kGroupSteps = Groups::kValues / kStepDepth;
  static NYBBLE_DEVICE StepWeights Fractions(const Codes& codes, int step) {
    return Widen(codes.Centred(step % kSliceSteps, kFractionBits));
  }
  NYBBLE_DEVICE float ScaleOf(int group, int row) const {
    return FromOwner(groups_.affines[Groups::OwnOf(group)][row].scale * (1 << kFractionBits),
                     group);
  }
  // It then adds the offsets of the groups that it owns. `mean_of(group)` is x's over that group.
  template <typename MeanOf>
  NYBBLE_DEVICE void AddOffsets(int lane, const MeanOf& mean_of, float (&sums)[2]) const {
    NYBBLE_UNROLL
    for (int own = 0; own < Groups::kCount && Groups::kHasOffset; ++own) {
      const float mean = mean_of(Groups::Group(lane % 4, own));
      NYBBLE_UNROLL
      for (int row = 0; row < 2; ++row) {
        sums[row] = std::fma(Groups::CentredOffset(groups_.affines[own][row]) * Groups::kValues,
                             mean, sums[row]);
      }
    }
  }

 private:
  static constexpr int kFractionBits = std::bit_width(Codes::kLargest - 1U) + 4;

  static NYBBLE_DEVICE StepWeights Widen(const StepPairs& step) {
    StepWeights values;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      values.rows[i % 2][i / 2 * 2] = Math::LowHalf(step.pairs[i]);
      values.rows[i % 2][i / 2 * 2 + 1] = Math::HighHalf(step.pairs[i]);
    }
    return values;
  }

  static NYBBLE_DEVICE float FromOwner(float value, int group) {
    return Math::FromQuadLane(value, Groups::OwnerOf(group));
  }

  NYBBLE_DEVICE void FetchGroup(int group) {
    NYBBLE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Affine affine = groups_.affines[Groups::OwnOf(group)][row];
      group_[row].scale = FromOwner(affine.scale, group);
      if (Groups::kHasOffset) group_[row].offset = FromOwner(Groups::CentredOffset(affine), group);
    }
  }

  const Groups groups_;
  Affine group_[2] = {};  // Of the centred codes.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_FLOAT_DECODER_H_
