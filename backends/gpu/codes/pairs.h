// What the readers of every kind of code share.

#ifndef NYBBLE_BACKENDS_GPU_CODES_PAIRS_H_
#define NYBBLE_BACKENDS_GPU_CODES_PAIRS_H_

#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "base/device_code.h"

namespace nybble::gpu {

constexpr std::uint32_t Twice(std::uint32_t half) { return half * 0x10001; }
// Two halves that are 2^exponent.
constexpr std::uint32_t PowersOfTwo(int exponent) { return Twice((15 + exponent) << 10); }
inline constexpr std::uint32_t kSigns = Twice(0x8000);
// An integer in a half's low bits, with no exponent, counts 2^-24.
inline constexpr int kSubnormalExponent = 24;

constexpr std::uint32_t MoveBits(std::uint32_t word, int from, int to) {
  return from >= to ? word >> (from - to) : word << (to - from);
}

// The four registers of a step's operand. Those of a slice are its pairs 4 * step + i.
struct StepPairs {
  std::uint32_t pairs[4];
};

template <typename PairAt>
NYBBLE_DEVICE StepPairs EachPair(int step, const PairAt& pair_at) {
  StepPairs result;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) result.pairs[i] = pair_at(4 * step + i);
  return result;
}

// Centres integers that `pair_in(pair, background)` puts in the mantissas of two halves, from bit
// `bit_of(pair)`. The background is the power of two in which they count 2^-shrink, and that is
// then subtracted along with the centre.
template <typename Math, typename BitOf, typename PairIn>
NYBBLE_DEVICE StepPairs CentreIntegers(int step, int centre, int shrink, const BitOf& bit_of,
                                       const PairIn& pair_in) {
  return EachPair(step, [&](int pair) {
    const std::uint32_t power = PowersOfTwo(10 - bit_of(pair) - shrink);
    return Math::SubtractHalves(pair_in(pair, power), power + Twice(centre << bit_of(pair)));
  });
}

// The same for the bytes of two words, in order.
template <typename Math>
class StepBytes {
 public:
  NYBBLE_DEVICE StepBytes(std::uint32_t first, std::uint32_t second) : words_{first, second} {}

  NYBBLE_DEVICE StepPairs Plain() const {
    return EachPair(0, [&](int pair) { return Pair(pair, 0); });
  }
  NYBBLE_DEVICE StepPairs Centred(int centre, int shrink) const {
    return CentreIntegers<Math>(
        0, centre, shrink, [](int /*pair*/) { return 0; },
        [&](int pair, std::uint32_t background) { return Pair(pair, background); });
  }

 private:
  NYBBLE_DEVICE std::uint32_t Pair(int pair, std::uint32_t background) const {
    return Math::PermuteBytes(words_[pair / 2], background, pair % 2 == 0 ? 0x5150 : 0x5352);
  }

  std::uint32_t words_[2];
};

// A lane's words of one slice of a plane.
template <typename Plane>
struct SliceWords {
  NYBBLE_DEVICE void Load(const std::uint8_t* plane, int lane, int slice) {
    struct alignas(4 * Plane::kRunWords) Run {
      std::uint32_t words[Plane::kRunWords];
    };
    NYBBLE_UNROLL
    for (int first = 0; first < Plane::kSliceWords; first += Plane::kRunWords) {
      const Run run = *reinterpret_cast<const Run*>(
          plane + 4 * Plane::WordAt(lane, slice * Plane::kSliceWords + first));
      NYBBLE_UNROLL
      for (int i = 0; i < Plane::kRunWords; ++i) words[first + i] = run.words[i];
    }
  }

  // The one that holds a value.
  NYBBLE_DEVICE std::uint32_t Of(int index) const { return words[index / Plane::kValuesPerWord]; }
  // That word, shifted so that the value starts at a bit.
  NYBBLE_DEVICE std::uint32_t Moved(int index, int to) const {
    return MoveBits(Of(index), Plane::Shift(index), to);
  }

  std::uint32_t words[Plane::kSliceWords];
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_CODES_PAIRS_H_
