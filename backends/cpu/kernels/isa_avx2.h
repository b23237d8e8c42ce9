// The primitives of simd.h for AVX2 with FMA and F16C.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX2_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX2_H_

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::avx2 {

inline constexpr int kIntegerTileRows = 4;
inline constexpr int kFloatTileRows = 6;

inline F32 MulAdd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline F32 LoadF16(const std::uint8_t* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }
inline void StoreF16(F32 values, std::uint8_t* to) {
  Store(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
}
inline U32 LoadU16(const std::uint8_t* from) {
  return As<U32>(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
}
inline U32 LoadU8(const std::uint8_t* from) {
  return As<U32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}
inline U32 LookUp(const std::uint8_t* table, U32 bytes) {
  return As<U32>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Load<__m128i>(table)), As<__m256i>(bytes)));
}

inline U16 LoadSignedBytes(const std::uint8_t* from) {
  return As<U16>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}

template <int kBits>
Halves LookUpHalves(const std::uint16_t* table, Halves indices) {
  const auto gather = [&](U32 places) {
    return _mm256_i32gather_epi32(reinterpret_cast<const int*>(table),
                                  As<__m256i>(places & ((1 << kBits) - 1)), sizeof(*table));
  };
  const U32 both = As<U32>(indices);
  return As<Halves>(
      _mm256_blend_epi16(gather(both), _mm256_slli_epi32(gather(both >> 16), 16), 0xAA));
}

// Without this the compiler regroups a chain of integer additions, and runs out of registers.
inline U32 InOrder(__m256i sum) {
  asm("" : "+x"(sum));
  return As<U32>(sum);
}

inline __m256i AddPairs(__m256i halves) { return _mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }

// vpmaddubsw sums pairs of products into 16 bits, which have room for several steps of small codes.
template <int kStepCount>
struct NarrowDot {
  static constexpr bool kSigned = false;
  static constexpr int kSteps = kStepCount;

  static U32 First(U32 codes, U32 x) {
    return As<U32>(_mm256_maddubs_epi16(As<__m256i>(codes), As<__m256i>(x)));
  }
  static U32 Next(U32 partial, U32 codes, U32 x) {
    return InOrder(_mm256_add_epi16(As<__m256i>(partial), As<__m256i>(First(codes, x))));
  }
  static U32 Finish(U32 partial) { return As<U32>(AddPairs(As<__m256i>(partial))); }
};

// Whole unsigned bytes would saturate it. Signed ones give their signs to x, and leave at most 128.
struct WideDot {
  static constexpr bool kSigned = true;
  static constexpr int kSteps = 8;

  static U32 First(U32 codes, U32 x) {
    const auto weights = As<__m256i>(codes);
    return As<U32>(AddPairs(
        _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(As<__m256i>(x), weights))));
  }
  static U32 Next(U32 partial, U32 codes, U32 x) {
    return InOrder(As<__m256i>(partial + First(codes, x)));
  }
  static U32 Finish(U32 partial) { return partial; }
};

template <unsigned kLargestCode>
using Dot =
    std::conditional_t<(kLargestCode > 127), WideDot,
                       NarrowDot<std::min(8U, std::bit_floor(32767 / (2 * 127 * kLargestCode)))>>;

struct WordDot {
  static constexpr int kTileRows = 6;

  static U32 Next(U32 sums, U32 weights, U32 x) {
    return InOrder(
        As<__m256i>(sums + As<U32>(_mm256_madd_epi16(As<__m256i>(weights), As<__m256i>(x)))));
  }
};

}  // namespace nybble::cpu::avx2

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX2_H_
