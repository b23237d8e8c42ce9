// What the definition of a block format is made of. In every such format
//
//   value i = Scale(group) * Level(code i) + Offset(group), where group = i / kGroupValues
//
// A block is its codes, and its other bytes in their order: the "scale bytes". The product is exact
// in f32, so the result is the same with or without a fused multiply-add.

#ifndef NYBBLE_FORMATS_BLOCKS_PIECES_H_
#define NYBBLE_FORMATS_BLOCKS_PIECES_H_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/half.h"
#include "nybble/format.h"

namespace nybble::blocks {

// Each block format specialises this, with
//
//   kName             as GGUF spells it
//   kValues, kBytes   of a block
//   kGroupValues      how many values share a scale
//   Low, High         where the low and the high bits of the codes are: `Runs`, `NoBits`, or the
//                     pieces of codebook.h
//   Levels            what a code means
//   Scale, Offset     a float field, a `Times`, a `Ratio`, or `NoOffset`
template <Format kFormat>
struct Definition {};

// Where the codes are ---------------------------------------------------------------------------

struct BitPosition {
  int byte;
  int shift;
};

// From byte `kFirstByte`, each `kRun` bytes hold a run of values in their lowest `kBitsEach` bits,
// then the next run in the bits above those, until they are full.
template <int kFirstByte, int kRun, int kBitsEach>
struct Runs {
  static constexpr int kStart = kFirstByte, kBits = kBitsEach;
  static constexpr BitPosition Of(int i) {
    constexpr int kRunsInByte = 8 / kBits;
    return {kStart + kRun * (i / (kRun * kRunsInByte)) + i % kRun,
            kBits * (i / kRun % kRunsInByte)};
  }
};

struct NoBits {
  static constexpr int kStart = 0, kBits = 0;
  static constexpr BitPosition Of(int /*i*/) { return {0, 0}; }
};

// What a code means -----------------------------------------------------------------------------

// The stored bits xor `kStoredFlip` make the code.
template <int kZero, int kStoredFlip = 0>
struct LinearLevels {
  static constexpr bool kIsLinear = true, kIsFloat = false;
  static constexpr int kZeroCode = kZero, kCodeFlip = kStoredFlip;
  static constexpr int Level(int code) { return code - kZero; }
};

// Up to sixteen signed bytes.
template <int... kLevels>
struct TableLevels {
  static constexpr bool kIsLinear = false, kIsFloat = false;
  static constexpr int kCodeFlip = 0;
  static constexpr int kLowestLevel = std::min({kLevels...});
  static constexpr int kLargestMagnitude = std::max({kLevels..., -kLowestLevel});

  static constexpr int Level(int code) {
    // Constants, unlike an array, are also visible to kernels.
    constexpr std::uint64_t kFirst = EightFrom(0);
    constexpr std::uint64_t kSecond = EightFrom(8);
    return static_cast<std::int8_t>((code < 8 ? kFirst : kSecond) >> (8 * (code % 8)));
  }

 private:
  static constexpr std::uint64_t EightFrom(int first_code) {
    constexpr int kPadded[16] = {kLevels...};
    std::uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) bytes |= (kPadded[first_code + i] & std::uint64_t{255}) << (8 * i);
    return bytes;
  }
};

// The code's high bit is its sign.
template <int... kMagnitudes>
using SignedLevels = TableLevels<kMagnitudes..., -kMagnitudes...>;

// E2M1 floats, times two so that they are whole.
struct E2M1Levels : SignedLevels<0, 1, 2, 3, 4, 6, 8, 12> {
  static constexpr bool kIsFloat = true;
};

// Scales and offsets ----------------------------------------------------------------------------
//
// `Compute(reader)` is the formula, for any backend. A reader only loads: its `Float(field)` and
// `Integer<Integers>()` give one number, or a vector of them.

// A float field starts at one of the scale bytes.
template <typename Self, int kByte>
struct FloatField {  // NOLINT(bugprone-crtp-constructor-accessibility): it has no state.
  using Field = Self;
  static constexpr int kAt = kByte, kSign = 1;
  template <typename Reader>
  static constexpr auto Compute(const Reader& reader) {
    return reader.Float(Self{});
  }
};

template <int kByte>
struct F16At : FloatField<F16At<kByte>, kByte> {
  static constexpr bool kIsF16 = true;
  static constexpr float Read(const std::uint8_t* scales, int /*group*/) {
    return ReadF16(scales + kByte);
  }
};

// One byte e, which stands for 2^(e - 128).
template <int kByte>
struct PowerOfTwoAt : FloatField<PowerOfTwoAt<kByte>, kByte> {
  static constexpr bool kIsF16 = false;
  static constexpr float Read(const std::uint8_t* scales, int /*group*/) {
    const std::uint32_t exponent = scales[kByte];
    return std::bit_cast<float>(exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23);
  }
};

// An E4M3 byte for each group. As in ggml, the sign is ignored and the byte for NaN means zero.
template <int kFirstByte>
struct E4M3sAt : FloatField<E4M3sAt<kFirstByte>, kFirstByte> {
  static constexpr bool kIsF16 = false;
  static constexpr std::uint8_t kMeansZero = 0x7F;
  static constexpr float Read(const std::uint8_t* scales, int group) {
    const std::uint8_t byte = scales[kFirstByte + group];
    return byte == kMeansZero ? 0 : E4M3Magnitude(byte);
  }
};

// A factor times a small integer for each group, which `Integers::Of(scales, group)` puts together
// from bits of the scale bytes.
template <typename Factor, typename Integers, int kTimesSign = 1>
struct Times {
  using Field = typename Factor::Field;
  static constexpr int kSign = kTimesSign;
  template <typename Reader>
  static constexpr auto Compute(const Reader& reader) {
    const auto factor = Factor::Compute(reader);
    return (kSign < 0 ? -factor : factor) * reader.template Integer<Integers>();
  }
};

// A factor times a power of two.
template <typename Factor, int kNumerator, int kDenominator>
struct Ratio {
  using Field = typename Factor::Field;
  static constexpr int kSign = 1;
  template <typename Reader>
  static constexpr auto Compute(const Reader& reader) {
    return Factor::Compute(reader) * (float{kNumerator} / kDenominator);
  }
};

struct NoOffset {};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_PIECES_H_
