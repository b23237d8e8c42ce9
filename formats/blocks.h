// GGUF's quantized blocks, each defined once. Every decoder and packer, on every backend, is built
// from these definitions. In all of them
//
//   value i = Scale(scales, i / kGroupValues) * Level(code i) + Offset(scales, i / kGroupValues)
//
// where a code is kLowBits bits at LowBits(i) under kHighBits bits at HighBits(i), and `scales` is
// the block's other kScaleBytes bytes, found at ScaleByte(0), ScaleByte(1) and so on. The product
// is exact in f32, so the result is the same with or without a fused multiply-add.

#ifndef NYBBLE_FORMATS_BLOCKS_H_
#define NYBBLE_FORMATS_BLOCKS_H_

#include <bit>
#include <cstdint>

#include "base/half.h"
#include "nybble/format.h"

namespace nybble::blocks {

struct BitPosition {
  int byte;
  int shift;
};

// From byte `start`, each `run` bytes hold a run of values in their lowest `bits` bits, then the
// next run in the bits above those, until they are full.
constexpr BitPosition InRuns(int start, int run, int bits, int i) {
  const int runs_per_byte = 8 / bits;
  return {start + run * (i / (run * runs_per_byte)) + i % run, bits * (i / run % runs_per_byte)};
}

// What most formats have in common.
struct Defaults {
  static constexpr int kGroupValues = 32;
  static constexpr int kLowBits = 4;
  static constexpr int kHighBits = 0;
  static constexpr int kCodeFlip = 0;  // Stored bits xor this make the code.
  static constexpr bool kHasOffset = false;
  static constexpr int ScaleByte(int index) { return index; }
  static constexpr BitPosition HighBits(int /*i*/) { return {0, 0}; }
  static constexpr float Scale(const std::uint8_t* scales, int /*group*/) {
    return ReadF16(scales);
  }
  static constexpr float Offset(const std::uint8_t* /*scales*/, int /*group*/) { return 0; }
};

template <int kCode>
struct LinearLevels {
  static constexpr bool kIsLinear = true;
  static constexpr int kZeroCode = kCode;
  static constexpr int Level(int code) { return code - kCode; }
};

// Sixteen signed bytes, lowest first. Constants, unlike an array, are also visible to kernels.
template <std::uint64_t kFirst, std::uint64_t kSecond>
struct TableLevels {
  static constexpr bool kIsLinear = false;
  static constexpr std::uint64_t kFirstLevels = kFirst;
  static constexpr std::uint64_t kSecondLevels = kSecond;
  static constexpr int Level(int code) {
    return static_cast<std::int8_t>((code < 8 ? kFirst : kSecond) >> (8 * (code % 8)));
  }
};

// -127 -104 -83 -65 -49 -35 -22 -10, 1 13 25 38 53 69 89 113
using NonLinearLevels = TableLevels<0xF6EADDCFBFAD9881, 0x7159453526190D01>;
// E2M1 times two, which makes it whole: 0 1 2 3 4 6 8 12, and their negatives.
using Fp4Levels = TableLevels<0x0C08060403020100, 0xF4F8FAFCFDFEFF00>;

struct ScaleAndOffset : Defaults {
  static constexpr int kScaleBytes = 4;
  static constexpr bool kHasOffset = true;
  static constexpr float Offset(const std::uint8_t* scales, int /*group*/) {
    return ReadF16(scales + 2);
  }
};

// NOLINTBEGIN(readability-identifier-naming,bugprone-crtp-*): GGUF's names, on types with no state.

struct Q4_0 : Defaults, LinearLevels<8> {
  static constexpr Format kFormat = Format::kQ4_0;
  static constexpr int kValues = 32, kBytes = 18, kScaleBytes = 2;
  static constexpr BitPosition LowBits(int i) { return InRuns(2, 16, 4, i); }
};

struct Q4_1 : ScaleAndOffset, LinearLevels<0> {
  static constexpr Format kFormat = Format::kQ4_1;
  static constexpr int kValues = 32, kBytes = 20;
  static constexpr BitPosition LowBits(int i) { return InRuns(4, 16, 4, i); }
};

struct Q5_0 : Defaults, LinearLevels<16> {
  static constexpr Format kFormat = Format::kQ5_0;
  static constexpr int kValues = 32, kBytes = 22, kScaleBytes = 2, kHighBits = 1;
  static constexpr BitPosition LowBits(int i) { return InRuns(6, 16, 4, i); }
  static constexpr BitPosition HighBits(int i) { return InRuns(2, 1, 1, i); }
};

struct Q5_1 : ScaleAndOffset, LinearLevels<0> {
  static constexpr Format kFormat = Format::kQ5_1;
  static constexpr int kValues = 32, kBytes = 24, kHighBits = 1;
  static constexpr BitPosition LowBits(int i) { return InRuns(8, 16, 4, i); }
  static constexpr BitPosition HighBits(int i) { return InRuns(4, 1, 1, i); }
};

struct Q8_0 : Defaults, LinearLevels<128> {
  static constexpr Format kFormat = Format::kQ8_0;
  static constexpr int kValues = 32, kBytes = 34, kScaleBytes = 2, kLowBits = 8;
  static constexpr int kCodeFlip = 0x80;  // The bytes are signed.
  static constexpr BitPosition LowBits(int i) { return {2 + i, 0}; }
};

struct IQ4_NL : Defaults, NonLinearLevels {
  static constexpr Format kFormat = Format::kIQ4_NL;
  static constexpr int kValues = 32, kBytes = 18, kScaleBytes = 2;
  static constexpr BitPosition LowBits(int i) { return InRuns(2, 16, 4, i); }
};

struct MXFP4 : Defaults, Fp4Levels {
  static constexpr Format kFormat = Format::kMXFP4;
  static constexpr int kValues = 32, kBytes = 17, kScaleBytes = 1;
  static constexpr BitPosition LowBits(int i) { return InRuns(1, 16, 4, i); }
  // 2^(exponent - 128): half the stored scale, because the levels are doubled.
  static constexpr float Scale(const std::uint8_t* scales, int /*group*/) {
    const std::uint32_t exponent = scales[0];
    return std::bit_cast<float>(exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23);
  }
};

// Blocks of 256 values have an f16 scale times a small integer for each group, and some subtract
// a minimum made the same way. `Self` says where those are.
template <typename Self>
struct TwoLevelScales : Defaults {
  static constexpr int kValues = 256;
  static constexpr float Scale(const std::uint8_t* scales, int group) {
    return ReadF16(scales + Self::kSuperScaleAt) *
           static_cast<float>(Self::SubScale(scales, group));
  }
  static constexpr float Offset(const std::uint8_t* scales, int group) {
    if constexpr (Self::kHasOffset) {
      return -ReadF16(scales + Self::kSuperScaleAt + 2) *
             static_cast<float>(Self::SubMinimum(scales, group));
    } else {
      return 0;
    }
  }
};

struct Q2_K : TwoLevelScales<Q2_K>, LinearLevels<0> {
  static constexpr Format kFormat = Format::kQ2_K;
  static constexpr int kBytes = 84, kScaleBytes = 20, kSuperScaleAt = 16;
  static constexpr int kGroupValues = 16, kLowBits = 2;
  static constexpr bool kHasOffset = true;
  static constexpr int ScaleByte(int index) { return index < 16 ? index : 64 + index; }
  static constexpr BitPosition LowBits(int i) { return InRuns(16, 32, 2, i); }
  static constexpr int SubScale(const std::uint8_t* scales, int group) {
    return scales[group] & 15;
  }
  static constexpr int SubMinimum(const std::uint8_t* scales, int group) {
    return scales[group] >> 4;
  }
};

struct Q3_K : TwoLevelScales<Q3_K>, LinearLevels<4> {
  static constexpr Format kFormat = Format::kQ3_K;
  static constexpr int kBytes = 110, kScaleBytes = 14, kSuperScaleAt = 12;
  static constexpr int kGroupValues = 16, kLowBits = 2, kHighBits = 1;
  static constexpr int ScaleByte(int index) { return 96 + index; }
  static constexpr BitPosition LowBits(int i) { return InRuns(32, 32, 2, i); }
  static constexpr BitPosition HighBits(int i) { return InRuns(0, 32, 1, i); }
  static constexpr int SubScale(const std::uint8_t* scales, int group) {
    const int low = scales[group % 8] >> (4 * (group / 8)) & 15;
    const int high = scales[8 + group % 4] >> (2 * (group / 4)) & 3;
    return low + 16 * high - 32;
  }
};

// Eight 6-bit scales and eight 6-bit minima in twelve bytes.
template <typename Self>
struct SixBitScales : TwoLevelScales<Self> {
  static constexpr int kScaleBytes = 16, kSuperScaleAt = 0;
  static constexpr bool kHasOffset = true;
  static constexpr int SubScale(const std::uint8_t* scales, int group) {
    if (group < 4) return scales[4 + group] & 63;
    return (scales[8 + group] & 15) + 16 * (scales[group] >> 6);
  }
  static constexpr int SubMinimum(const std::uint8_t* scales, int group) {
    if (group < 4) return scales[8 + group] & 63;
    return (scales[8 + group] >> 4) + 16 * (scales[4 + group] >> 6);
  }
};

struct Q4_K : SixBitScales<Q4_K>, LinearLevels<0> {
  static constexpr Format kFormat = Format::kQ4_K;
  static constexpr int kBytes = 144;
  static constexpr BitPosition LowBits(int i) { return InRuns(16, 32, 4, i); }
};

struct Q5_K : SixBitScales<Q5_K>, LinearLevels<0> {
  static constexpr Format kFormat = Format::kQ5_K;
  static constexpr int kBytes = 176, kHighBits = 1;
  static constexpr BitPosition LowBits(int i) { return InRuns(48, 32, 4, i); }
  static constexpr BitPosition HighBits(int i) { return InRuns(16, 32, 1, i); }
};

struct Q6_K : TwoLevelScales<Q6_K>, LinearLevels<32> {
  static constexpr Format kFormat = Format::kQ6_K;
  static constexpr int kBytes = 210, kScaleBytes = 18, kSuperScaleAt = 16;
  static constexpr int kGroupValues = 16, kHighBits = 2;
  static constexpr int ScaleByte(int index) { return 192 + index; }
  static constexpr BitPosition LowBits(int i) { return InRuns(0, 64, 4, i); }
  static constexpr BitPosition HighBits(int i) { return InRuns(128, 32, 2, i); }
  static constexpr int SubScale(const std::uint8_t* scales, int group) {
    return static_cast<std::int8_t>(scales[group]);
  }
};

struct IQ4_XS : TwoLevelScales<IQ4_XS>, NonLinearLevels {
  static constexpr Format kFormat = Format::kIQ4_XS;
  static constexpr int kBytes = 136, kScaleBytes = 8, kSuperScaleAt = 0;
  static constexpr BitPosition LowBits(int i) { return InRuns(8, 16, 4, i); }
  static constexpr int SubScale(const std::uint8_t* scales, int group) {
    const int low = scales[4 + group / 2] >> (4 * (group % 2)) & 15;
    const int high = ReadU16(scales + 2) >> (2 * group) & 3;
    return low + 16 * high - 32;
  }
};

// NOLINTEND(readability-identifier-naming,bugprone-crtp-*)

template <typename Block>
constexpr int ReadCode(const std::uint8_t* block, int i) {
  const BitPosition low = Block::LowBits(i);
  int code = block[low.byte] >> low.shift & ((1 << Block::kLowBits) - 1);
  if constexpr (Block::kHighBits != 0) {
    const BitPosition high = Block::HighBits(i);
    code |= (block[high.byte] >> high.shift & ((1 << Block::kHighBits) - 1)) << Block::kLowBits;
  }
  return code ^ Block::kCodeFlip;
}

// The code's bits in `block` must be zero beforehand.
template <typename Block>
constexpr void WriteCode(std::uint8_t* block, int i, int code) {
  const int stored = code ^ Block::kCodeFlip;
  const BitPosition low = Block::LowBits(i);
  block[low.byte] |= (stored & ((1 << Block::kLowBits) - 1)) << low.shift;
  if constexpr (Block::kHighBits != 0) {
    const BitPosition high = Block::HighBits(i);
    block[high.byte] |= stored >> Block::kLowBits << high.shift;
  }
}

template <typename Block>
constexpr void ReadScales(const std::uint8_t* block, std::uint8_t* scales) {
  for (int i = 0; i < Block::kScaleBytes; ++i) scales[i] = block[Block::ScaleByte(i)];
}

// The reference decoder.
template <typename Block>
constexpr void Decode(const std::uint8_t* block, float* values) {
  static_assert(Block::kBytes ==
                Block::kScaleBytes + Block::kValues * (Block::kLowBits + Block::kHighBits) / 8);
  std::uint8_t scales[Block::kScaleBytes] = {};
  ReadScales<Block>(block, scales);
  for (int group = 0; group < Block::kValues / Block::kGroupValues; ++group) {
    const float scale = Block::Scale(scales, group);
    const float offset = Block::Offset(scales, group);
    for (int i = group * Block::kGroupValues; i < (group + 1) * Block::kGroupValues; ++i) {
      values[i] = scale * static_cast<float>(Block::Level(ReadCode<Block>(block, i))) + offset;
    }
  }
}

// Calls `visit(Block{})` for the block of `format`, and returns whether there is one.
template <typename Visitor>
constexpr bool Visit(Format format, Visitor&& visit) {
  const auto try_each = [&](auto... block) {
    return ((decltype(block)::kFormat == format && (visit(block), true)) || ...);
  };
  return try_each(Q4_0{}, Q4_1{}, Q5_0{}, Q5_1{}, Q8_0{}, IQ4_NL{}, MXFP4{}, Q2_K{}, Q3_K{}, Q4_K{},
                  Q5_K{}, Q6_K{}, IQ4_XS{});
}

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_H_
