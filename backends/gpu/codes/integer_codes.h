// The `SliceCodes` of formats whose codes are levels, or choose from a table of them.

#ifndef NYBBLE_BACKENDS_GPU_CODES_INTEGER_CODES_H_
#define NYBBLE_BACKENDS_GPU_CODES_INTEGER_CODES_H_

#include <cstdint>

#include "backends/gpu/codes/pairs.h"
#include "base/device_code.h"

namespace nybble::gpu {

template <typename Tiles, typename Math>
class LinearCodes {
  using LowPlane = typename Tiles::LowPlane;
  using HighPlane = typename Tiles::HighPlane;

 public:
  static constexpr int kCentre = 1 << (Tiles::kLowBits + Tiles::kHighBits - 1);
  static constexpr int kLargest = kCentre;
  // A narrow plane's steps lie at different bits, which saves shifts. Steps that share a scale
  // must not.
  static constexpr bool kStepsDiffer =
      requires { requires Tiles::kLowBits < 4 && Tiles::BlockFormat::kGroupValues == 16; };

  // The bit of each half at which a pair's codes start.
  static constexpr int BitOf(int pair) {
    return LowPlane::Shift(2 * pair % kSliceValues) & (kStepsDiffer ? 7 : 4);
  }
  static constexpr int PlainExponent(int pair) { return kSubnormalExponent - BitOf(pair); }

  NYBBLE_DEVICE void Load(const std::uint8_t* tile, int lane, int slice) {
    low_.Load(tile, lane, slice);
    if constexpr (Tiles::kHighBits != 0) high_.Load(tile + Tiles::kHighPlaneAt, lane, slice);
  }

  NYBBLE_DEVICE StepPairs Plain(int step) const {
    return EachPair(step, [&](int pair) { return Pair(pair, 0); });
  }
  NYBBLE_DEVICE StepPairs Centred(int step, int shrink = 0) const {
    return CentreIntegers<Math>(
        step, kCentre, shrink, [](int pair) { return BitOf(pair); },
        [&](int pair, std::uint32_t background) { return Pair(pair, background); });
  }

 private:
  // Two codes, in the mantissas of two halves that are otherwise `background`.
  NYBBLE_DEVICE std::uint32_t Pair(int pair, std::uint32_t background) const {
    const int index = 2 * pair;
    if constexpr (Tiles::kLowBits == 8) {
      return Math::PermuteBytes(low_.Of(index), background,
                                LowPlane::Shift(index) == 0 ? 0x5250 : 0x5351);
    } else {
      const int bit = BitOf(pair);
      const std::uint32_t halves =
          Math::MaskAndSet(low_.Moved(index, bit), Twice(LowPlane::kMask << bit), background);
      if constexpr (Tiles::kHighBits == 0) return halves;
      const int to = bit + Tiles::kLowBits;
      return Math::MaskAndSet(high_.Moved(index, to), Twice(HighPlane::kMask << to), halves);
    }
  }

  SliceWords<LowPlane> low_;
  SliceWords<HighPlane> high_;
};

// A step is one word of codes, in order.
template <typename Tiles, typename Math>
class TableCodes {
 public:
  static constexpr int kCentre = 128;
  static constexpr int kLargest = kCentre;
  static constexpr int PlainExponent(int /*pair*/) { return kSubnormalExponent; }

  NYBBLE_DEVICE void Load(const std::uint8_t* tile, int lane, int slice) {
    codes_.Load(tile, lane, slice);
  }

  NYBBLE_DEVICE StepPairs Plain(int step) const { return Bytes(step).Plain(); }
  NYBBLE_DEVICE StepPairs Centred(int step, int shrink = 0) const {
    return Bytes(step).Centred(kCentre, shrink);
  }

 private:
  // Eight levels have one sign, so their magnitudes fit in 7 bits.
  static constexpr int SignOf(int first_code) {
    return Tiles::BlockFormat::Level(first_code + 7) < 0 ? -1 : 1;
  }
  static constexpr std::uint64_t Magnitudes(int first_code) {
    std::uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) {
      const auto magnitude =
          static_cast<std::uint8_t>(SignOf(first_code) * Tiles::BlockFormat::Level(first_code + i));
      bytes |= std::uint64_t{magnitude} << (8 * i);
    }
    return bytes;
  }

  // The plain codes of one half of a word. Each is in one of two tables.
  static NYBBLE_DEVICE std::uint32_t LookUp(std::uint32_t codes, int half) {
    constexpr std::uint64_t kFirst = Magnitudes(0);
    constexpr std::uint64_t kSecond = Magnitudes(8);
    static_assert(((kFirst | kSecond) & 0x8080808080808080) == 0);
    // Half of a table can be part of the instruction.
    const auto held = [](std::uint64_t table) {
      return table >> 32 << 32 | Math::InRegister(static_cast<std::uint32_t>(table));
    };
    const std::uint32_t first = Math::LookUpOrZero(held(kFirst), codes >> (16 * half));
    const std::uint32_t second =
        Math::LookUpOrZero(held(kSecond), (codes ^ 0x88888888) >> (16 * half));
    return 0x80808080 + (SignOf(0) < 0 ? -first : first) + (SignOf(8) < 0 ? -second : second);
  }

  NYBBLE_DEVICE StepBytes<Math> Bytes(int step) const {
    return {LookUp(codes_.words[step], 0), LookUp(codes_.words[step], 1)};
  }

  SliceWords<typename Tiles::LowPlane> codes_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_CODES_INTEGER_CODES_H_
