// Decodes a packed tile, of any format, into the f16 operands of a tensor core.
//
// A weight is fma(code - centre, scale, offset), in f16 and two at a time. A group's owner computes
// its scale and offset in f32, and rounds them once. That, and centring, keep the offset's rounding
// error small. It is the same for a whole group, so it adds up when the activations have a mean.
//
// `Math` supplies the few instructions that this needs; host tests emulate them.

#ifndef NYBBLE_BACKENDS_GPU_TILE_DECODER_H_
#define NYBBLE_BACKENDS_GPU_TILE_DECODER_H_

#include <cmath>
#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "backends/gpu/tile_codes.h"
#include "backends/gpu/tile_groups.h"
#include "base/device_code.h"

namespace nybble::gpu {

// The A operands of a slice's four steps of 16 columns.
struct SliceOperands {
  static constexpr int kSteps = 4;
  std::uint32_t steps[kSteps][4];
};

// One lane's view of a tile. All 32 lanes make the same calls, with constant slice numbers.
template <typename Tiles, typename Math>
class TileDecoder {
  using Codes = SliceCodes<Tiles, Math>;
  using Groups = OwnGroups<Tiles, Math>;
  static constexpr int kSliceGroups = kSliceDepth / Groups::kValues;

 public:
  // All that a slice needs from memory and from other lanes.
  struct Slice {
    Codes codes;
    // Pairs of halves, for rows r and r + 8.
    std::uint32_t scales[kSliceGroups];
    std::uint32_t offsets[kSliceGroups];
  };

  TileDecoder() = default;

  // The weights come out multiplied by `range`, a power of two.
  NYBBLE_DEVICE TileDecoder(const PackedMatrix& matrix, const std::uint8_t* tile, int lane,
                            float range)
      : tile_(tile), lane_(lane), range_(range) {
    const Groups groups(matrix, tile + Tiles::kScalesAt, lane, range);
    NYBBLE_UNROLL
    for (int own = 0; own < Groups::kCount; ++own) {
      const Affine* rows = groups.affines[own];
      scales_[own] = Math::RoundToHalves(rows[0].scale, rows[1].scale);
      offsets_[own] =
          Math::RoundToHalves(Groups::CentredOffset(rows[0]), Groups::CentredOffset(rows[1]));
    }
  }

  NYBBLE_DEVICE void FetchCodes(int slice, Slice& fetched) const {
    fetched.codes.Load(tile_, lane_, slice);
  }

  NYBBLE_DEVICE Slice Fetch(int slice) const {
    Slice fetched;
    FetchCodes(slice, fetched);
    NYBBLE_UNROLL
    for (int i = 0; i < kSliceGroups && !Tiles::kIsDense; ++i) {
      const int owner = Groups::OwnerOf(slice * kSliceGroups + i);
      const int own = Groups::OwnOf(slice * kSliceGroups + i);
      fetched.scales[i] = Math::FromQuadLane(scales_[own], owner);
      if (Groups::kHasOffset) fetched.offsets[i] = Math::FromQuadLane(offsets_[own], owner);
    }
    return fetched;
  }

  // The four registers of one step's operand.
  NYBBLE_DEVICE void DecodeStep(const Slice& slice, int step, std::uint32_t* operand) const {
    if constexpr (Tiles::kIsDense) {
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) operand[i] = slice.codes.Pair(4 * step + i, range_);
    } else {
      const StepPairs centred = slice.codes.Centred(step);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto own_row = [&](const std::uint32_t* groups) {
          const std::uint32_t both = groups[step * 16 / Groups::kValues];
          return i % 2 == 0 ? Math::SpreadLow(both) : Math::SpreadHigh(both);
        };
        if constexpr (Groups::kHasOffset) {
          operand[i] = Math::MultiplyAddHalves(centred.pairs[i], own_row(slice.scales),
                                               own_row(slice.offsets));
        } else {
          operand[i] = Math::MultiplyHalves(centred.pairs[i], own_row(slice.scales));
        }
      }
    }
  }

  NYBBLE_DEVICE SliceOperands Decode(const Slice& slice) const {
    SliceOperands operands;
    NYBBLE_UNROLL
    for (int step = 0; step < SliceOperands::kSteps; ++step) {
      DecodeStep(slice, step, operands.steps[step]);
    }
    return operands;
  }

 private:
  const std::uint8_t* tile_;
  int lane_;
  float range_;
  std::uint32_t scales_[Groups::kCount];
  std::uint32_t offsets_[Groups::kCount];
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TILE_DECODER_H_
