// Blocks of 256 values under 4 bits each, whose codes come from a codebook. A group's scale is the
// block's times a small odd integer.

#ifndef NYBBLE_FORMATS_BLOCKS_I_QUANTS_H_
#define NYBBLE_FORMATS_BLOCKS_I_QUANTS_H_

#include <cstdint>

#include "formats/blocks/books.h"
#include "formats/blocks/codebook.h"
#include "formats/blocks/pieces.h"

namespace nybble::blocks {

// One more than twice a field of the scale bytes that follow the f16.
template <int kBits, int kPitch = kBits>
struct OddIntegers {
  static constexpr int Of(const std::uint8_t* scales, int group) {
    return 2 * Fields<Byte(2), kBits, kPitch>::Read(scales, group) + 1;
  }
};

using LeadingHalf = Fields<0, 4>;

// What the three formats of two bits have in common.
struct TwoBitBlocks {
  static constexpr int kValues = 256;
  using Levels = SignedLevels<8, 25, 43, 0>;
  using Scale = Times<Ratio<F16At<0>, 1, 8>, OddIntegers<4>>;
  using Offset = NoOffset;
};

template <>
struct Definition<Format::kIQ2_XXS> : TwoBitBlocks {
  static constexpr const char* kName = "IQ2_XXS";
  static constexpr int kBytes = 66, kGroupValues = 32;
  using Low = Indices<Iq2XxsBook, Fields<Byte(2), 8, 64, 4>>;
  using High = Signs<Fields<Byte(6), 7, 64, 4>>;
  using ScaleNibbles = Gathered<LeadingHalf, Fields<Byte(9, 4), 4, 64>, 8>;
};

template <>
struct Definition<Format::kIQ2_XS> : TwoBitBlocks {
  static constexpr const char* kName = "IQ2_XS";
  static constexpr int kBytes = 74, kGroupValues = 16;
  using Low = Indices<Iq2XsBook, Fields<Byte(2), 9, 16>>;
  using High = Signs<Fields<Byte(3, 1), 7, 16>>;
  using ScaleNibbles = Gathered<LeadingHalf, Fields<Byte(66), 4>, 16>;
};

template <>
struct Definition<Format::kIQ2_S> : TwoBitBlocks {
  static constexpr const char* kName = "IQ2_S";
  static constexpr int kBytes = 82, kGroupValues = 16;
  using Low = Indices<Iq2SBook, Joined<Fields<Byte(2), 8>, Fields<Byte(66), 2>>>;
  using High = Signs<Fields<Byte(34), 8>>;
  using ScaleNibbles = Gathered<LeadingHalf, Fields<Byte(74), 4>, 16>;
};

template <>
struct Definition<Format::kIQ3_XXS> {
  static constexpr const char* kName = "IQ3_XXS";
  static constexpr int kValues = 256, kBytes = 98, kGroupValues = 32;
  using Low = Indices<Iq3XxsBook, Fields<Byte(2), 8>>;
  using High = Signs<Fields<Byte(66), 7, 32, 4>>;
  using ScaleNibbles = Gathered<LeadingHalf, Fields<Byte(69, 4), 4, 32>, 8>;
  using Levels = SignedLevels<4, 12, 20, 28, 36, 44, 52, 62>;
  using Scale = Times<Ratio<F16At<0>, 1, 4>, OddIntegers<4>>;
  using Offset = NoOffset;
};

template <>
struct Definition<Format::kIQ3_S> {
  static constexpr const char* kName = "IQ3_S";
  static constexpr int kValues = 256, kBytes = 110, kGroupValues = 32;
  using Low = Indices<Iq3SBook, Joined<Fields<Byte(2), 8>, Fields<Byte(66), 1>>>;
  using High = Signs<Fields<Byte(74), 8>>;
  using ScaleNibbles = Gathered<LeadingHalf, Fields<Byte(106), 4>, 8>;
  using Levels = SignedLevels<1, 3, 5, 7, 9, 11, 13, 15>;
  using Scale = Times<F16At<0>, OddIntegers<4>>;
  using Offset = NoOffset;
};

// In both IQ1 formats a value is -1, 0 or 1, moved up or down by an eighth. Levels count eighths.
template <>
struct Definition<Format::kIQ1_S> {
  struct Directions {
    static constexpr int Of(const std::uint8_t* scales, int group) {
      return 1 - 2 * Fields<Byte(2, 3), 1, 4>::Read(scales, group);
    }
  };

  static constexpr const char* kName = "IQ1_S";
  static constexpr int kValues = 256, kBytes = 50, kGroupValues = 32;
  using Low = Indices<Iq1Book, Joined<Fields<Byte(2), 8>, Fields<Byte(34), 3, 16, 4>>>;
  using High = NoBits;
  using ScaleNibbles = Gathered<LeadingHalf, Fields<Byte(35, 4), 4, 16>, 8>;
  using Levels = TableLevels<-8, 0, 8, 0>;
  using Scale = Times<Ratio<F16At<0>, 1, 8>, OddIntegers<3, 4>>;
  using Offset = Times<Scale, Directions>;
};

// Each index has its own direction, and the f16 is the top nibbles of the scales' four words.
template <>
struct Definition<Format::kIQ1_M> {
  static constexpr const char* kName = "IQ1_M";
  static constexpr int kValues = 256, kBytes = 56, kGroupValues = 16;
  using Low = Indices<Iq1Book, Joined<Fields<Byte(0), 8>, Fields<Byte(32), 4>>>;
  using High = NoBits;
  using ScaleNibbles = Gathered<Fields<Byte(49, 4), 4, 16>, Fields<Byte(48), 4, 16, 3>, 12>;
  using Levels = TableLevels<-7, 1, 9, 0, -9, -1, 7, 0>;
  using Scale = Times<Ratio<F16At<0>, 1, 8>, OddIntegers<3>>;
  using Offset = NoOffset;
};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_I_QUANTS_H_
