// Products of f16 or bf16 weights and many rows, in 16-bit integers, of which x86 multiplies twice
// as many at a time as floats.
//
// A slab of each row, of the weights as of x, is scaled so that its largest magnitude is
// kLargestWord, and rounded. A lane then holds two neighbouring columns of one row of the weights,
// and a pair of x is broadcast to all lanes.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_WORD_PRODUCTS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_WORD_PRODUCTS_H_

#include <cstddef>
#include <cstdint>
#include <limits>

#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/simd.h"
#include "base/arithmetic.h"

namespace nybble::cpu::NYBBLE_ISA {

// The most for which a whole slab's sum fits a lane.
inline constexpr int kLargestWord = 2896;
static_assert(std::int64_t{kSlabValues} * kLargestWord * kLargestWord <=
              std::numeric_limits<std::int32_t>::max());

// The pairs of columns in a step of the lookahead.
inline constexpr int kStepPairs = 8;

// Rounds each lane's values to words. A NaN or an infinity makes the scale not finite.
class WordRounder {
 public:
  // The reciprocal of a tiny number would overflow, so those are boosted first.
  explicit WordRounder(F32 largest)
      : scale_(largest / kLargestWord),
        boost_(largest < 0x1p-64F ? Splat(0x1p64F) : Splat(1)),
        to_words_(largest == 0 ? F32{} : kLargestWord / (largest * boost_)) {}

  F32 scale() const { return scale_; }
  // The word is in each lane's low half.
  U32 operator()(F32 values) const {
    return As<U32>(MulAdd(values * boost_, to_words_, Splat(kRounder)));
  }

 private:
  F32 scale_;
  F32 boost_;
  F32 to_words_;
};

NYBBLE_KERNEL inline void RoundToWords(const FloatSlab& from, WordSlab& to) {
  // As integers, magnitudes keep their order, and a NaN is the largest.
  I32 largest_bits = {};
  for (int i = 0; i < kSlabValues; i += kLanes) {
    largest_bits = Max(largest_bits, As<I32>(Abs(Load<F32>(&from.values[i]))));
  }
  const WordRounder round(Splat(As<float>(Reduce(largest_bits, Max<I32>, kEveryLane))));
  to.scale = round.scale()[0];
  for (int i = 0; i < kSlabValues; i += kLanes) {
    Store(__builtin_convertvector(round(Load<F32>(&from.values[i])), U16), &to.words[i]);
  }
}

struct WordPanel {
  U32 pairs[kSlabValues / 2][kParts];
  F32 scales[kParts];
  int steps;  // Of kStepPairs, the last padded with zeros.
};

template <DType kType>
void RoundPanel(const PackedSlab& slab, WordPanel& to) {
  using Column = std::int16_t __attribute__((vector_size(2 * kPanelRows)));
  Column largest = {};
  for (std::ptrdiff_t column = 0; column < slab.columns; ++column) {
    const Column magnitudes = Load<Column>(slab.codes + column * sizeof(Column)) & 0x7FFF;
    largest = Max(largest, magnitudes);
  }
  to.steps = CeilDiv(slab.columns, 2 * kStepPairs);
  for (std::ptrdiff_t part = 0; part < kParts; ++part) {
    const std::ptrdiff_t lanes = part * sizeof(U16);
    const WordRounder round(
        LoadFloats<kType>(reinterpret_cast<const std::uint8_t*>(&largest) + lanes));
    const auto words = [&](std::ptrdiff_t column) {
      return round(LoadFloats<kType>(slab.codes + column * sizeof(Column) + lanes));
    };
    to.scales[part] = round.scale();
    std::ptrdiff_t pair = 0;
    for (; pair < slab.columns / 2; ++pair) {
      to.pairs[pair][part] = (words(2 * pair) & 0xFFFF) | words(2 * pair + 1) << 16;
    }
    for (; pair < std::ptrdiff_t{to.steps} * kStepPairs; ++pair) {
      to.pairs[pair][part] = 2 * pair < slab.columns ? words(2 * pair) & 0xFFFF : U32{};
    }
  }
}

template <typename DotType, int kRows>
void MultiplyWordTile(const WordPanel& weights, const WordSlab* x, PanelFloats* sums,
                      Lookahead lookahead) {
  U32 dots[kRows][kParts] = {};
  for (std::ptrdiff_t step = 0; step < weights.steps; ++step) {
    Prefetch(lookahead, step);
    NYBBLE_UNROLL
    for (int i = 0; i < kStepPairs; ++i) {
      const std::ptrdiff_t pair = step * kStepPairs + i;
      NYBBLE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const U32 values = As<U32>(Splat(Load<float>(&x[row].words[2 * pair])));
        NYBBLE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          dots[row][part] = DotType::Next(dots[row][part], weights.pairs[pair][part], values);
        }
      }
    }
  }
  NYBBLE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const F32 term = ToFloat(dots[row][part]) * weights.scales[part];
      StorePart(MulAdd(term, Splat(x[row].scale), LoadPart(sums[row], part)), sums[row], part);
    }
  }
}

// Not inlined, because both types share it.
template <typename DotType>
[[gnu::noinline]] NYBBLE_KERNEL void MultiplyWords(const WordPanel& weights, const WordSlab* x,
                                                   int rows, PanelFloats* sums,
                                                   Lookahead lookahead) {
  ForEachTile<DotType::kTileRows>(
      rows, lookahead, weights.steps, [&](int row, auto size, Lookahead share) {
        MultiplyWordTile<DotType, size>(weights, x + row, sums + row, share);
      });
}

template <typename DotType, DType kType>
NYBBLE_KERNEL void MultiplyWordRows(const PackedSlab& slab, const WordSlab* x, int rows,
                                    PanelFloats* sums, Lookahead lookahead) {
  WordPanel weights;
  RoundPanel<kType>(slab, weights);
  MultiplyWords<DotType>(weights, x, rows, sums, lookahead);
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_WORD_PRODUCTS_H_
