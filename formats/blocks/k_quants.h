// Blocks of 256 evenly spaced codes. A group's scale is the block's times a small integer, and some
// formats subtract a minimum that is made the same way.

#ifndef NYBBLE_FORMATS_BLOCKS_K_QUANTS_H_
#define NYBBLE_FORMATS_BLOCKS_K_QUANTS_H_

#include <cstdint>

#include "formats/blocks/pieces.h"

namespace nybble::blocks {

// Four bits of each of the first scale bytes.
template <int kShift>
struct Nibbles {
  static constexpr int Of(const std::uint8_t* scales, int group) {
    return scales[group] >> kShift & 15;
  }
};

template <>
struct Definition<Format::kQ2_K> {
  static constexpr const char* kName = "Q2_K";
  static constexpr int kValues = 256, kBytes = 84, kGroupValues = 16;
  using Low = Runs<16, 32, 2>;
  using High = NoBits;
  using Levels = LinearLevels<0>;
  using Scale = Times<F16At<16>, Nibbles<0>>;
  using Offset = Times<F16At<18>, Nibbles<4>, -1>;
};

template <>
struct Definition<Format::kQ3_K> {
  struct SixBits {
    static constexpr int Of(const std::uint8_t* scales, int group) {
      const int low = scales[group % 8] >> (4 * (group / 8)) & 15;
      const int high = scales[8 + group % 4] >> (2 * (group / 4)) & 3;
      return low + 16 * high - 32;
    }
  };

  static constexpr const char* kName = "Q3_K";
  static constexpr int kValues = 256, kBytes = 110, kGroupValues = 16;
  using Low = Runs<32, 32, 2>;
  using High = Runs<0, 32, 1>;
  using Levels = LinearLevels<4>;
  using Scale = Times<F16At<12>, SixBits>;
  using Offset = NoOffset;
};

// Eight 6-bit scales and eight 6-bit minima share the twelve bytes after two f16s.
struct SixBitScales {
  static constexpr int Of(const std::uint8_t* scales, int group) {
    if (group < 4) return scales[4 + group] & 63;
    return (scales[8 + group] & 15) + 16 * (scales[group] >> 6);
  }
};
struct SixBitMinima {
  static constexpr int Of(const std::uint8_t* scales, int group) {
    if (group < 4) return scales[8 + group] & 63;
    return (scales[8 + group] >> 4) + 16 * (scales[4 + group] >> 6);
  }
};

template <>
struct Definition<Format::kQ4_K> {
  static constexpr const char* kName = "Q4_K";
  static constexpr int kValues = 256, kBytes = 144, kGroupValues = 32;
  using Low = Runs<16, 32, 4>;
  using High = NoBits;
  using Levels = LinearLevels<0>;
  using Scale = Times<F16At<0>, SixBitScales>;
  using Offset = Times<F16At<2>, SixBitMinima, -1>;
};

template <>
struct Definition<Format::kQ5_K> {
  static constexpr const char* kName = "Q5_K";
  static constexpr int kValues = 256, kBytes = 176, kGroupValues = 32;
  using Low = Runs<48, 32, 4>;
  using High = Runs<16, 32, 1>;
  using Levels = LinearLevels<0>;
  using Scale = Times<F16At<0>, SixBitScales>;
  using Offset = Times<F16At<2>, SixBitMinima, -1>;
};

template <>
struct Definition<Format::kQ6_K> {
  struct SignedBytes {
    static constexpr int Of(const std::uint8_t* scales, int group) {
      return static_cast<std::int8_t>(scales[group]);
    }
  };

  static constexpr const char* kName = "Q6_K";
  static constexpr int kValues = 256, kBytes = 210, kGroupValues = 16;
  using Low = Runs<0, 64, 4>;
  using High = Runs<128, 32, 2>;
  using Levels = LinearLevels<32>;
  using Scale = Times<F16At<16>, SignedBytes>;
  using Offset = NoOffset;
};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_K_QUANTS_H_
