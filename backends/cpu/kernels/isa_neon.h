// The primitives of simd.h for NEON with the dot-product extension.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_NEON_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_NEON_H_

#include <arm_neon.h>

#include <cstdint>

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::neon {

inline constexpr int kIntegerTileRows = 3;
inline constexpr int kFloatTileRows = 5;

inline F32 MulAdd(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
inline F32 LoadF16(const std::uint8_t* from) { return vcvt_f32_f16(Load<float16x4_t>(from)); }
inline void StoreF16(F32 values, std::uint8_t* to) { Store(vcvt_f16_f32(values), to); }
inline U32 LoadU16(const std::uint8_t* from) { return vmovl_u16(Load<uint16x4_t>(from)); }
inline U32 LoadU8(const std::uint8_t* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(Load<std::uint32_t>(from)))));
}
inline U32 LookUp(const std::uint8_t* table, U32 bytes) {
  return As<U32>(vqtbl1q_u8(vld1q_u8(table), As<uint8x16_t>(bytes)));
}

inline U16 LoadSignedBytes(const std::uint8_t* from) { return WidenEachByte(from); }
template <int kBits>
Halves LookUpHalves(const std::uint16_t* table, Halves indices) {
  return LookUpEachHalf<kBits>(table, indices);
}

// sdot takes signed bytes, which codes below 128 already are.
template <bool kCentred>
struct ByteDot {
  static constexpr bool kSigned = kCentred;
  static constexpr int kSteps = 8;

  static U32 First(U32 codes, U32 x) { return Next(U32{}, codes, x); }
  static U32 Next(U32 partial, U32 codes, U32 x) {
    return As<U32>(vdotq_s32(As<int32x4_t>(partial), As<int8x16_t>(codes), As<int8x16_t>(x)));
  }
  static U32 Finish(U32 partial) { return partial; }
};

template <unsigned kLargestCode>
using Dot = ByteDot<(kLargestCode > 127)>;

// It multiplies no more words at a time than floats.
using WordDot = void;

}  // namespace nybble::cpu::neon

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_NEON_H_
