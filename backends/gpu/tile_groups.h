// The scales of a packed tile, of any format. The four lanes that hold a row share its groups.

#ifndef NYBBLE_BACKENDS_GPU_TILE_GROUPS_H_
#define NYBBLE_BACKENDS_GPU_TILE_GROUPS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "backends/gpu/tile_codes.h"
#include "backends/gpu/tile_formats.h"
#include "base/device_code.h"

namespace nybble::gpu {

// A group's weights are scale * plain code + offset.
struct Affine {
  float scale;
  float offset;
};

// What differs between families. The first is for dense formats, whose codes are their values.
template <typename Tiles, typename Math>
struct GroupTraits {
  static constexpr int kValues = 32;
  static constexpr int kCentre = 0;
  static constexpr bool kHasPlainOffset = false;
  static constexpr bool kHasOffset = false;  // Other than what centring takes away.
  static constexpr bool kInterleaved = true;

  static NYBBLE_DEVICE Affine Read(const std::uint8_t* /*scales*/, int /*row*/, int /*column*/,
                                   float /*range*/) {
    return {1, 0};
  }
};

template <typename Tiles, typename Math>
  requires requires { typename Tiles::BlockFormat; }
struct GroupTraits<Tiles, Math> {
  using Block = typename Tiles::BlockFormat;
  static constexpr int kValues = std::min(Block::kGroupValues, 32);
  static constexpr int kCentre = SliceCodes<Tiles, Math>::kCentre;
  // The plain code whose level is zero.
  static constexpr int kZero = Block::kIsLinear ? -Block::Level(0) : kCentre;
  static constexpr bool kHasPlainOffset = Block::kHasOffset || kZero != 0;
  static constexpr bool kHasOffset = Block::kHasOffset || kZero != kCentre;
  // A lane takes every fourth group, so that the half of the block is known when compiling.
  static constexpr bool kInterleaved = true;

  // Multiplies the float fields by a power of two.
  struct Reader : blocks::ScalarReader {
    template <typename Field>
    NYBBLE_DEVICE float Float(Field /*field*/) const {
      return (Field::kIsF16 ? Math::Load(scales + Field::kAt, DType::kF16)
                            : Field::Read(scales, group)) *
             range;
    }
    float range;
  };

  static NYBBLE_DEVICE Affine Read(const std::uint8_t* scales, int row, int column, float range) {
    if constexpr (Block::kHasRowScale) return {Tiles::ScaleOf(scales, row, column) * range, 0};
    const Reader reader = {{Tiles::BlockScales(scales, row, column), Tiles::GroupOf(column)},
                           range};
    const float scale = Block::Scale::Compute(reader);
    if constexpr (Block::kHasOffset) {
      const float offset = Block::Offset::Compute(reader);
      return {scale, kZero == 0 ? offset : std::fma(scale, float{-kZero}, offset)};
    } else {
      return {scale, scale * -kZero};
    }
  }
};

template <typename Tiles, typename Math>
  requires requires { Tiles::kMinFastSpanShift; }
struct GroupTraits<Tiles, Math> {
  static constexpr int kValues = 1 << Tiles::kMinFastSpanShift;
  static constexpr int kCentre = SliceCodes<Tiles, Math>::kCentre;
  static constexpr bool kHasOffset = Tiles::kKind == CodeKind::kLinear;
  static constexpr bool kHasPlainOffset = kHasOffset;
  // A lane takes neighbouring groups, which usually have one scale.
  static constexpr bool kInterleaved = false;

  static NYBBLE_DEVICE Affine Read(const PackedMatrix& matrix, DType type, Zeros kind,
                                   const std::uint8_t* scales, int row, int column, float range) {
    const int entry = Tiles::EntryOf(matrix, row, column);
    const int size = type == DType::kF32 ? 4 : 2;
    const std::uint8_t* zeros = scales + kStripRows * Tiles::Spans(matrix) * size;
    const float scale = Math::Load(scales + entry * size, type) * range;
    if (kind == Zeros::kInteger) return {scale, -scale * static_cast<float>(zeros[entry])};
    const float zero = kind == Zeros::kReal ? Math::Load(zeros + entry * size, type) : 0;
    return {scale, std::fma(zero, range, scale * -kCentre)};
  }
};

// The groups that one lane owns, for rows r and r + 8, multiplied by a power of two.
template <typename Tiles, typename Math>
struct OwnGroups : GroupTraits<Tiles, Math> {
  using Traits = GroupTraits<Tiles, Math>;
  static constexpr int kCount = Tiles::kDepth / Traits::kValues / 4;

  // Lane `owner` of the four has a tile's group as its `own`th.
  static constexpr int Group(int owner, int own) {
    return Traits::kInterleaved ? 4 * own + owner : owner * kCount + own;
  }
  static constexpr int OwnerOf(int group) {
    return Traits::kInterleaved ? group % 4 : group / kCount;
  }
  static constexpr int OwnOf(int group) {
    return Traits::kInterleaved ? group / 4 : group % kCount;
  }

  // What is left of an offset once the codes are centred.
  static NYBBLE_DEVICE float CentredOffset(Affine affine) {
    return std::fma(affine.scale, float{Traits::kCentre}, affine.offset);
  }

  NYBBLE_DEVICE OwnGroups(const PackedMatrix& matrix, const std::uint8_t* scales, int lane,
                          float range) {
    if constexpr (requires { Tiles::kMinFastSpanShift; }) {
      const auto read_as = [&](DType type, Zeros kind, bool repeats) {
        ReadAll(lane, repeats, [&](int row, int column) {
          return Traits::Read(matrix, type, kind, scales, row, column, range);
        });
      };
      const Grouping& grouping = matrix.info.grouping;
      const bool repeats = matrix.span_shift > Tiles::kMinFastSpanShift;
      // GPTQ's and AWQ's usual grouping gets code with no branches.
      if (!Traits::kHasOffset) {
        read_as(grouping.scale_type, Zeros::kNone, repeats);
      } else if (grouping.scale_type == DType::kF16 && grouping.zeros == Zeros::kInteger &&
                 repeats) {
        read_as(DType::kF16, Zeros::kInteger, true);
      } else {
        read_as(grouping.scale_type, grouping.zeros, repeats);
      }
    } else {
      ReadAll(lane, false,
              [&](int row, int column) { return Traits::Read(scales, row, column, range); });
    }
  }

  template <typename Read>
  NYBBLE_DEVICE void ReadAll(int lane, bool repeats, const Read& read) {
    NYBBLE_UNROLL
    for (int own = 0; own < kCount; ++own) {
      NYBBLE_UNROLL
      for (int row = 0; row < 2; ++row) {
        affines[own][row] = own > 0 && repeats ? affines[0][row]
                                               : read((lane >> 2) + 8 * row,
                                                      Group(lane & 3, own) * Traits::kValues);
      }
    }
  }

  Affine affines[kCount][2];
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TILE_GROUPS_H_
