// The `SliceCodes` of formats whose codes are floats.

#ifndef NYBBLE_BACKENDS_GPU_CODES_FLOAT_CODES_H_
#define NYBBLE_BACKENDS_GPU_CODES_FLOAT_CODES_H_

#include <bit>
#include <cstdint>

#include "backends/gpu/codes/pairs.h"
#include "base/device_code.h"
#include "base/half.h"
#include "nybble/dtype.h"

namespace nybble::gpu {

// E2M1 and E4M3. In the low bits of a half's exponent and the high bits of its mantissa, such a
// float is itself times a power of two, whether it is normal or not.
template <typename Tiles, typename Math>
class FloatCodes {
  using Plane = typename Tiles::LowPlane;
  static constexpr bool kIsE4M3 = Tiles::kLowBits == 8;

 public:
  static constexpr int kCentre = 0;
  static constexpr int kLargest = kIsE4M3 ? static_cast<int>(kLargestE4M3) : 12;
  static constexpr int PlainExponent(int /*pair*/) { return kIsE4M3 ? 8 : 15; }

  NYBBLE_DEVICE void Load(const std::uint8_t* tile, int lane, int slice) {
    codes_.Load(tile, lane, slice);
  }

  NYBBLE_DEVICE StepPairs Plain(int step) const {
    return EachPair(step, [&](int pair) { return Pair(pair); });
  }
  NYBBLE_DEVICE StepPairs Centred(int step, int shrink = 0) const {
    return EachPair(step, [&](int pair) {
      return Math::MultiplyHalves(Pair(pair), PowersOfTwo(PlainExponent(pair) - shrink));
    });
  }

 private:
  NYBBLE_DEVICE std::uint32_t Pair(int pair) const {
    constexpr int kTo = Plane::MagnitudeShift(0);
    constexpr std::uint32_t kMagnitudes = Twice(Plane::kMagnitudeMask << kTo);
    const std::uint32_t word = codes_.Of(2 * pair);
    const int for_magnitudes = kTo - Plane::MagnitudeShift(pair);
    const int for_signs = 15 - Plane::SignShift(pair);
    const std::uint32_t halves =
        for_magnitudes == for_signs
            ? word << for_signs & (kSigns | kMagnitudes)
            : Math::MaskAndSet(word << for_signs, kSigns, word << for_magnitudes & kMagnitudes);
    if constexpr (!kIsE4M3) return halves;
    // Only NaN's seven ones carry into the exponent's top bit, which then makes the half a NaN.
    return Math::MaskAndSet(halves + Twice(1 << kTo), Twice(0x4000), halves);
  }

  SliceWords<Plane> codes_;
};

template <typename Tiles, typename Math>
class DenseCodes {
 public:
  static constexpr int kLargest = 1;

  NYBBLE_DEVICE void Load(const std::uint8_t* tile, int lane, int slice) {
    values_.Load(tile, lane, slice);
  }

  // Exactly.
  NYBBLE_DEVICE float Value(int index) const {
    const std::uint32_t word = values_.Of(index);
    if constexpr (Tiles::kType == DType::kF32) {
      return std::bit_cast<float>(word);
    } else if constexpr (Tiles::kType == DType::kF16) {
      return index % 2 == 0 ? Math::LowHalf(word) : Math::HighHalf(word);
    } else {
      return std::bit_cast<float>(index % 2 == 0 ? word << 16 : word & 0xFFFF0000);
    }
  }

  // Two values times `range`, which is one for f16.
  NYBBLE_DEVICE std::uint32_t Pair(int pair, float range) const {
    if constexpr (Tiles::kType == DType::kF16) {
      return values_.words[pair];
    } else {
      return Math::RoundToHalves(Value(2 * pair) * range, Value(2 * pair + 1) * range);
    }
  }

 private:
  SliceWords<typename Tiles::LowPlane> values_;
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_CODES_FLOAT_CODES_H_
