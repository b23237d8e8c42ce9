// The primitives of simd.h for NEON with the extension for 8-bit matrices.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_I8MM_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_I8MM_H_

#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::neon {
using namespace i8mm;  // NOLINT(google-build-using-namespace): for the vector types.
}

#include "backends/cpu/kernels/isa_neon.h"

namespace nybble::cpu::neon::i8mm {

// smmla multiplies two rows of x by two rows of the weights, over eight columns.
struct SquareDot {
  static constexpr int kTileRows = 4;

  // Two quads of four rows become eight columns of the first two rows, and of the other two.
  static void PairRows(U32& first, U32& second) {
    const U32 upper = vzip1q_u32(first, second);
    second = vzip2q_u32(first, second);
    first = upper;
  }
  static U32 LoadRows(const std::int8_t* first, const std::int8_t* second) {
    return As<U32>(vcombine_s8(vld1_s8(first), vld1_s8(second)));
  }
  // The lanes are two sums for the first row of x, and then two for the second.
  static U32 Next(U32 sums, U32 codes, U32 x) {
    return As<U32>(vmmlaq_s32(As<int32x4_t>(sums), As<int8x16_t>(x), As<int8x16_t>(codes)));
  }
  // The four sums for one of the two rows of x.
  static U32 SumsOf(int row, const U32 (&squares)[2]) {
    const auto upper = As<uint64x2_t>(squares[0]);
    const auto lower = As<uint64x2_t>(squares[1]);
    return As<U32>(row == 0 ? vzip1q_u64(upper, lower) : vzip2q_u64(upper, lower));
  }
};

template <bool kCentred>
struct PairedDot : ByteDot<kCentred> {
  using Squares = SquareDot;
};

template <unsigned kLargestCode>
using Dot = PairedDot<(kLargestCode > 127)>;

}  // namespace nybble::cpu::neon::i8mm

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_I8MM_H_
