// The primitives of simd.h for AMX: those of AVX-512, and the matrix unit of amx_shapes.h.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_AMX_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_AMX_H_

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::avx512 {
using namespace amx;  // NOLINT(google-build-using-namespace): for the vector types.
}

#include "backends/cpu/kernels/isa_avx512.h"

namespace nybble::cpu::avx512::amx {

// Xeons gather more quickly than AMD's chips, and permute halves more slowly.
template <int kBits>
Halves LookUpHalves(const std::uint16_t* table, Halves indices) {
  return avx512::LookUpHalves<kBits, /*kMostPermutedBits=*/8>(table, indices);
}

// Assembly, because GCC 12's intrinsics do not tell the compiler what memory they use.
struct Amx {
  template <typename Shapes>
  static void Configure(const Shapes& shapes) {
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  template <typename Shapes>
  static void ReadConfiguration(Shapes& shapes) {
    asm volatile("sttilecfg %0" : "=m"(shapes));
  }
  template <int kTile>
  static void Zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static void LoadTile(const void* from, std::ptrdiff_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void StreamTile(const void* from, std::ptrdiff_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(kTile)
                 : "memory");
  }
  template <int kTile>
  static void StoreTile(void* to, std::ptrdiff_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kSums, int kSigned, int kUnsigned>
  static void AddDots() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kSigned), "i"(kUnsigned));
  }
  template <int kSums, int kRows, int kPairs>
  static void AddBf16Dots() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kRows), "i"(kPairs));
  }
};

struct MatrixDot : ByteDot {
  using MatrixUnit = Amx;

  // Byte i of each lane is byte `kFrom[i]` of that lane of `from`, or if that is negative, of
  // `rest`.
  template <int... kFrom>
  static U32 MoveBytes(U32 from, U32 rest) {
    constexpr int kPlaces[] = {kFrom...};
    unsigned places = 0;
    __mmask64 moved = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (kPlaces[i] < 0) continue;
      places |= kPlaces[i] << 8 * i;
      moved |= 0x1111111111111111U << i;
    }
    constexpr U32 kLaneStarts =
        U32{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101U;
    return As<U32>(_mm512_mask_shuffle_epi8(As<__m512i>(rest), moved, As<__m512i>(from),
                                            As<__m512i>(kLaneStarts + places)));
  }
};

template <unsigned kLargestCode>
using Dot = MatrixDot;

}  // namespace nybble::cpu::avx512::amx

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_AMX_H_
