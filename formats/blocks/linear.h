// Blocks of evenly spaced codes with one scale.

#ifndef NYBBLE_FORMATS_BLOCKS_LINEAR_H_
#define NYBBLE_FORMATS_BLOCKS_LINEAR_H_

#include "formats/blocks/pieces.h"

namespace nybble::blocks {

template <>
struct Definition<Format::kQ4_0> {
  static constexpr const char* kName = "Q4_0";
  static constexpr int kValues = 32, kBytes = 18, kGroupValues = 32;
  using Low = Runs<2, 16, 4>;
  using High = NoBits;
  using Levels = LinearLevels<8>;
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

template <>
struct Definition<Format::kQ4_1> {
  static constexpr const char* kName = "Q4_1";
  static constexpr int kValues = 32, kBytes = 20, kGroupValues = 32;
  using Low = Runs<4, 16, 4>;
  using High = NoBits;
  using Levels = LinearLevels<0>;
  using Scale = F16At<0>;
  using Offset = F16At<2>;
};

template <>
struct Definition<Format::kQ5_0> {
  static constexpr const char* kName = "Q5_0";
  static constexpr int kValues = 32, kBytes = 22, kGroupValues = 32;
  using Low = Runs<6, 16, 4>;
  using High = Runs<2, 1, 1>;
  using Levels = LinearLevels<16>;
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

template <>
struct Definition<Format::kQ5_1> {
  static constexpr const char* kName = "Q5_1";
  static constexpr int kValues = 32, kBytes = 24, kGroupValues = 32;
  using Low = Runs<8, 16, 4>;
  using High = Runs<4, 1, 1>;
  using Levels = LinearLevels<0>;
  using Scale = F16At<0>;
  using Offset = F16At<2>;
};

template <>
struct Definition<Format::kQ8_0> {
  static constexpr const char* kName = "Q8_0";
  static constexpr int kValues = 32, kBytes = 34, kGroupValues = 32;
  using Low = Runs<2, 32, 8>;
  using High = NoBits;
  using Levels = LinearLevels<128, 0x80>;  // The bytes are signed.
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

// A bit chooses between minus and plus the stored scale.
template <>
struct Definition<Format::kQ1_0> {
  static constexpr const char* kName = "Q1_0";
  static constexpr int kValues = 128, kBytes = 18, kGroupValues = 128;
  using Low = Runs<2, 1, 1>;
  using High = NoBits;
  using Levels = LinearLevels<0>;
  using Scale = Ratio<F16At<0>, 2, 1>;
  using Offset = Ratio<F16At<0>, -1, 1>;
};

template <>
struct Definition<Format::kQ2_0> {
  static constexpr const char* kName = "Q2_0";
  static constexpr int kValues = 64, kBytes = 18, kGroupValues = 64;
  using Low = Runs<2, 1, 2>;
  using High = NoBits;
  using Levels = LinearLevels<1>;
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_LINEAR_H_
