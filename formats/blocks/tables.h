// Blocks whose 4-bit codes choose from a table of levels.

#ifndef NYBBLE_FORMATS_BLOCKS_TABLES_H_
#define NYBBLE_FORMATS_BLOCKS_TABLES_H_

#include <cstdint>

#include "formats/blocks/pieces.h"

namespace nybble::blocks {

using NonLinearLevels =
    TableLevels<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

template <>
struct Definition<Format::kIQ4_NL> {
  static constexpr const char* kName = "IQ4_NL";
  static constexpr int kValues = 32, kBytes = 18, kGroupValues = 32;
  using Low = Runs<2, 16, 4>;
  using High = NoBits;
  using Levels = NonLinearLevels;
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

template <>
struct Definition<Format::kIQ4_XS> {
  struct SixBits {
    static constexpr int Of(const std::uint8_t* scales, int group) {
      const int low = scales[4 + group / 2] >> (4 * (group % 2)) & 15;
      const int high = ReadU16(scales + 2) >> (2 * group) & 3;
      return low + 16 * high - 32;
    }
  };

  static constexpr const char* kName = "IQ4_XS";
  static constexpr int kValues = 256, kBytes = 136, kGroupValues = 32;
  using Low = Runs<8, 16, 4>;
  using High = NoBits;
  using Levels = NonLinearLevels;
  using Scale = Times<F16At<0>, SixBits>;
  using Offset = NoOffset;
};

// In both of these the scale is half the stored one, since the levels are doubled.
template <>
struct Definition<Format::kMXFP4> {
  static constexpr const char* kName = "MXFP4";
  static constexpr int kValues = 32, kBytes = 17, kGroupValues = 32;
  using Low = Runs<1, 16, 4>;
  using High = NoBits;
  using Levels = E2M1Levels;
  using Scale = PowerOfTwoAt<0>;
  using Offset = NoOffset;
};

template <>
struct Definition<Format::kNVFP4> {
  static constexpr const char* kName = "NVFP4";
  static constexpr int kValues = 64, kBytes = 36, kGroupValues = 16;
  using Low = Runs<4, 8, 4>;
  using High = NoBits;
  using Levels = E2M1Levels;
  using Scale = Ratio<E4M3sAt<0>, 1, 2>;
  using Offset = NoOffset;
  // An f32 after the row's blocks may multiply all their scales.
  static constexpr bool kTakesRowScale = true;
};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_TABLES_H_
