// The primitives of simd.h for AVX-512 with VNNI.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX512_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX512_H_

#include <immintrin.h>

#include <cstdint>

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::avx512 {

inline constexpr int kIntegerTileRows = 12;
inline constexpr int kFloatTileRows = 12;

// The masked forms compile to the same code as the plain ones, about which GCC 12 warns wrongly.
inline constexpr __mmask16 kAll = 0xFFFF;

inline F32 MulAdd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
inline F32 LoadF16(const std::uint8_t* from) {
  return _mm512_maskz_cvtph_ps(kAll, Load<__m256i>(from));
}
inline void StoreF16(F32 values, std::uint8_t* to) {
  Store(_mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT), to);
}
inline U32 LoadU16(const std::uint8_t* from) {
  return As<U32>(_mm512_maskz_cvtepu16_epi32(kAll, Load<__m256i>(from)));
}
inline U32 LoadU8(const std::uint8_t* from) {
  return As<U32>(_mm512_maskz_cvtepu8_epi32(kAll, Load<__m128i>(from)));
}
inline U32 LookUp(const std::uint8_t* table, U32 bytes) {
  return As<U32>(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, Load<__m128i>(table)),
                                     As<__m512i>(bytes)));
}

inline U16 LoadSignedBytes(const std::uint8_t* from) {
  return As<U16>(_mm256_cvtepi8_epi16(Load<__m128i>(from)));
}

// One permutation chooses among 64 entries. On Zen 5, a tree of them beats two gathers up to 1024.
template <int kBits, int kMostPermutedBits = 10>
Halves LookUpHalves(const std::uint16_t* table, Halves indices) {
  const auto places = As<__m512i>(indices);
  if constexpr (kBits <= 6) {
    return As<Halves>(
        _mm512_permutex2var_epi16(Load<__m512i>(table), places, Load<__m512i>(table + 32)));
  } else if constexpr (kBits <= kMostPermutedBits) {
    constexpr int kHalfway = 1 << (kBits - 1);
    return As<Halves>(
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(places, _mm512_set1_epi16(kHalfway)),
                                As<__m512i>(LookUpHalves<kBits - 1>(table, indices)),
                                As<__m512i>(LookUpHalves<kBits - 1>(table + kHalfway, indices))));
  } else {
    const auto gather = [&](U32 lanes) {
      return As<U32>(_mm512_mask_i32gather_epi32(
          __m512i{}, kAll, As<__m512i>(lanes & ((1 << kBits) - 1)), table, sizeof(*table)));
    };
    const U32 both = As<U32>(indices);
    return As<Halves>((gather(both) & 0xFFFF) | gather(both >> 16) << 16);
  }
}

struct ByteDot {
  static constexpr bool kSigned = false;
  static constexpr int kSteps = 8;

  static U32 First(U32 codes, U32 x) { return Next(U32{}, codes, x); }
  static U32 Next(U32 partial, U32 codes, U32 x) {
    return As<U32>(_mm512_dpbusd_epi32(As<__m512i>(partial), As<__m512i>(codes), As<__m512i>(x)));
  }
  static U32 Finish(U32 partial) { return partial; }
};

template <unsigned kLargestCode>
using Dot = ByteDot;

struct WordDot {
  static constexpr int kTileRows = 12;

  static U32 Next(U32 sums, U32 weights, U32 x) {
    return As<U32>(_mm512_dpwssd_epi32(As<__m512i>(sums), As<__m512i>(weights), As<__m512i>(x)));
  }
};

}  // namespace nybble::cpu::avx512

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX512_H_
