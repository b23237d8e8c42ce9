// The one packed copy of the weights that every GPU kernel reads.
//
// An expert is a header, then strips of 16 rows. A strip is tiles along K, each 128 or 256 values
// deep. A tile is a plane of low bits or of a codebook's indices, perhaps a plane of high bits,
// then its scales as the file stores them. Codes and scales past the matrix's edge are zero.
//
// In a plane, 32 lanes hold the codes in the order of the A operand of mma.m16n8k16, which is also
// wgmma's: lane 4r + c holds rows r and r + 8, and of every 8 columns the pair 2c and 2c + 1.

#ifndef NYBBLE_BACKENDS_GPU_PACKED_LAYOUT_H_
#define NYBBLE_BACKENDS_GPU_PACKED_LAYOUT_H_

#include <bit>
#include <cstdint>

#include "nybble/format.h"

namespace nybble::gpu {

inline constexpr int kLanes = 32;
inline constexpr int kStripRows = 16;
// Kernels decode a tile in slices this deep, of which a lane holds 32 values.
inline constexpr int kSliceDepth = 64;
inline constexpr int kSliceValues = kStripRows * kSliceDepth / kLanes;
// The header's first word is the bits of a float that bounds the expert's finite weights.
inline constexpr int kExpertHeaderBytes = 256;

struct PackedMatrix {
  const std::uint8_t* experts = nullptr;
  std::int64_t expert_bytes = 0;
  std::int64_t tiles_at = kExpertHeaderBytes;  // Later, for a matrix that is part of the experts.
  WeightsInfo info = {};
  int strips = 0;
  int tiles_per_strip = 0;
  int tile_depth = 0;
  int tile_bytes = 0;
  // Grouped formats keep a scale for every 2^span_shift columns, repeating those of longer groups.
  int span_shift = 0;

  constexpr std::int64_t TileOffset(int strip, int tile) const {
    return tiles_at + (std::int64_t{strip} * tiles_per_strip + tile) * tile_bytes;
  }
  constexpr const std::uint8_t* Expert(int expert) const { return experts + expert * expert_bytes; }
  constexpr const std::uint8_t* Tile(int expert, int strip, int tile) const {
    return Expert(expert) + TileOffset(strip, tile);
  }
};

// A power of two that brings values up to some magnitude just below 1024, well inside f16's range.
struct RangeScale {
  float forward;
  float inverse;

  static constexpr float InverseOf(float power_of_two) {
    return std::bit_cast<float>((254U << 23) - std::bit_cast<std::uint32_t>(power_of_two));
  }

  static constexpr RangeScale For(std::uint32_t magnitude_bits) {
    const std::uint32_t stored = magnitude_bits >> 23;
    const std::uint32_t exponent = stored < 10 ? 10 : stored;  // Keeps both factors normal.
    const auto forward = std::bit_cast<float>((263 - exponent) << 23);
    return {forward, InverseOf(forward)};
  }
};
// A magnitude whose scale is one.
inline constexpr float kUnscaledMagnitude = 512;

// A value of a tile, as its lane and its number there. A step of 16 columns has 8, in the order of
// the operand's registers.
struct LaneValue {
  int lane;
  int index;

  static constexpr LaneValue At(int row, int column) {
    return {.lane = row % 8 * 4 + column % 8 / 2,
            .index = column / 8 * 4 + row / 8 * 2 + column % 2};
  }
  constexpr int row() const { return lane / 4 + index % 4 / 2 * 8; }
  constexpr int column() const { return index / 4 * 8 + lane % 4 * 2 + index % 2; }
};

// How a word of a plane holds its values.
enum class Order : std::uint8_t {
  // A pair's codes lie 16 bits apart, so that one mask turns them into two halves. Row r + 8 lies 4
  // bits above row r in every plane, so that the two share their shifts, and in a step all of a
  // row's codes are at the same place in their bytes.
  kPairsApart,
  kPlain,
  kBitOfNibbles,  // A step's 8 values are the same bit of each nibble.
};

// `kBits` bits of each code of a tile. A lane has `kBits` words in each slice.
template <int kBits, Order kOrder = Order::kPairsApart>
struct Plane {
  static constexpr int kColumnBits = kStripRows * kBits;
  static constexpr int kSliceWords = kBits;
  static constexpr int kValuesPerWord = 32 / kBits;
  // A lane's words lie in runs that one instruction loads, and the lanes' runs lie side by side.
  static constexpr int kRunWords = kBits < 4 ? kBits : 4;

  static constexpr int WordAt(int lane, int word) {
    return (word / kRunWords * kLanes + lane) * kRunWords + word % kRunWords;
  }

  static constexpr int Shift(int index) {
    const int value = index % kValuesPerWord;
    if constexpr (kOrder == Order::kPlain || kBits > 8) {
      return value * kBits;
    } else if constexpr (kOrder == Order::kBitOfNibbles) {
      return value % 8 * 4 + value / 8;
    } else if constexpr (kBits == 8) {
      return value % 2 * 16 + value / 2 * 8;
    } else {
      const int pair = value / 2;
      return value % 2 * 16 + pair % 2 * 4 + pair / 2 % 2 * 8 + pair / 4 * kBits;
    }
  }

  static constexpr std::uint32_t kMask = ~std::uint32_t{0} >> (32 - kBits);

  // A code's bits in its word, and the inverse.
  static constexpr std::uint32_t Place(std::uint32_t code, int index) {
    return (code & kMask) << Shift(index);
  }
  static constexpr std::uint32_t Take(std::uint32_t word, int index) {
    return word >> Shift(index) & kMask;
  }
};

// Small floats of 4 or 8 bits. Shifted left and masked, a pair is two halves with its signs,
// exponents and mantissas. In the first pairs of a word one shift does for all of those.
template <int kBits>
struct FloatPlane : Plane<kBits> {
  static constexpr int kPairs = 16 / kBits;
  static constexpr std::uint32_t kMagnitudeMask = (1 << (kBits - 1)) - 1;

  // Within a half.
  static constexpr int MagnitudeShift(int pair) {
    return (kBits - 1) * (kPairs - 1 - pair % kPairs);
  }
  static constexpr int SignShift(int pair) {
    if (pair % kPairs == 0) return 15;
    return kBits == 4 && pair % kPairs == 1 ? 12 : 14 - pair % kPairs / 3;
  }

  static constexpr std::uint32_t Place(std::uint32_t code, int index) {
    return ((code & kMagnitudeMask) << MagnitudeShift(index / 2) |
            code >> (kBits - 1) << SignShift(index / 2))
           << (index % 2 * 16);
  }
  static constexpr std::uint32_t Take(std::uint32_t word, int index) {
    const std::uint32_t half = word >> (index % 2 * 16);
    return (half >> MagnitudeShift(index / 2) & kMagnitudeMask) | (half >> SignShift(index / 2) & 1)
                                                                      << (kBits - 1);
  }
};

template <typename AnyPlane>
constexpr std::uint32_t ReadCode(const std::uint8_t* plane, LaneValue value) {
  const void* bytes = plane;
  const auto* words = static_cast<const std::uint32_t*>(bytes);
  return AnyPlane::Take(words[AnyPlane::WordAt(value.lane, value.index / AnyPlane::kValuesPerWord)],
                        value.index);
}

// A codebook's indices, for a tile of 256 columns. An entry covers what 2 or 4 neighbouring lanes
// hold of one row, so those lanes take turns: of their pairs, which count through the tile, a lane
// has the index of every second or fourth. A lane's indices are one string of bits. The lanes'
// words lie side by side, and the last may be half a word.
template <int kIndexBits, int kEntryValues>
struct IndexPlane {
  static constexpr int kColumnBits = kStripRows * kIndexBits / kEntryValues;
  static constexpr int kSharers = kEntryValues / 2;
  static constexpr int kSliceIndices = kSliceValues / kEntryValues;
  static constexpr int kLaneIndices = 4 * kSliceIndices;
  static constexpr int kLaneHalves = kLaneIndices * kIndexBits / 16;
  static constexpr std::uint32_t kMask = (1 << kIndexBits) - 1;

  // The first value of the entry that is a lane's `n`th.
  static constexpr LaneValue FirstValue(int lane, int n) {
    return {lane - lane % kSharers, 2 * (n * kSharers + lane % kSharers)};
  }

  // In bytes.
  static constexpr int HalfAt(int lane, int half) {
    const bool is_odd_one = kLaneHalves % 2 != 0 && half + 1 == kLaneHalves;
    return half / 2 * 4 * kLanes + (is_odd_one ? 2 * lane : 4 * lane + half % 2 * 2);
  }

  // A lane's `count` indices from its `first`, with other bits above them.
  static constexpr std::uint32_t Read(const std::uint8_t* plane, int lane, int first, int count) {
    const int bit = first * kIndexBits;
    const std::uint32_t low = Word(plane, lane, bit / 32);
    if (bit % 32 + count * kIndexBits <= 32) return low >> bit % 32;
    return (low | std::uint64_t{Word(plane, lane, bit / 32 + 1)} << 32) >> bit % 32;
  }

  static constexpr std::uint32_t IndexOf(const std::uint8_t* plane, LaneValue value) {
    const int pair = value.index / 2;
    return Read(plane, value.lane - value.lane % kSharers + pair % kSharers, pair / kSharers, 1) &
           kMask;
  }

 private:
  static constexpr std::uint32_t Word(const std::uint8_t* plane, int lane, int word) {
    const void* address = plane + HalfAt(lane, 2 * word);
    return 2 * word + 1 == kLaneHalves ? *static_cast<const std::uint16_t*>(address)
                                       : *static_cast<const std::uint32_t*>(address);
  }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_PACKED_LAYOUT_H_
