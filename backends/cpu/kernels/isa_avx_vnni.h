// The primitives of simd.h for AVX-VNNI: those of AVX2, with dot products of one instruction.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX_VNNI_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX_VNNI_H_

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::avx2 {
using namespace vnni;  // NOLINT(google-build-using-namespace): for the vector types.
}

#include "backends/cpu/kernels/isa_avx2.h"

namespace nybble::cpu::avx2::vnni {

struct ByteDot {
  static constexpr bool kSigned = false;
  static constexpr int kSteps = 8;

  static U32 First(U32 codes, U32 x) { return Next(U32{}, codes, x); }
  static U32 Next(U32 partial, U32 codes, U32 x) {
    return As<U32>(
        _mm256_dpbusd_avx_epi32(As<__m256i>(partial), As<__m256i>(codes), As<__m256i>(x)));
  }
  static U32 Finish(U32 partial) { return partial; }
};

template <unsigned kLargestCode>
using Dot = ByteDot;

struct WordDot {
  static constexpr int kTileRows = 6;

  static U32 Next(U32 sums, U32 weights, U32 x) {
    return As<U32>(
        _mm256_dpwssd_avx_epi32(As<__m256i>(sums), As<__m256i>(weights), As<__m256i>(x)));
  }
};

}  // namespace nybble::cpu::avx2::vnni

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_AVX_VNNI_H_
