// The primitives of simd.h in plain C++, for any processor.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_ISA_SCALAR_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_ISA_SCALAR_H_

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/vectors.h"
#include "base/half.h"

namespace nybble::cpu::scalar {

// With no instruction for dot products, f32 is the faster way as well as the more accurate.
inline constexpr int kIntegerTileRows = 0;
inline constexpr int kFloatTileRows = 2;

inline F32 MulAdd(F32 a, F32 b, F32 c) { return a * b + c; }
inline F32 LoadF16(const std::uint8_t* from) {
  return F32{ReadF16(from), ReadF16(from + 2), ReadF16(from + 4), ReadF16(from + 6)};
}
inline void StoreF16(F32 values, std::uint8_t* to) {
  for (std::size_t lane = 0; lane < kLanes; ++lane) Store(FloatToF16(values[lane]), to + 2 * lane);
}
inline U32 LoadU16(const std::uint8_t* from) {
  return __builtin_convertvector(Load<U16>(from), U32);
}
inline U32 LoadU8(const std::uint8_t* from) { return U32{from[0], from[1], from[2], from[3]}; }
inline U32 LookUp(const std::uint8_t* table, U32 bytes) {
  std::uint8_t each[sizeof(U32)];
  Store(bytes, each);
  for (std::uint8_t& byte : each) byte = table[byte];
  return Load<U32>(each);
}

inline U16 LoadSignedBytes(const std::uint8_t* from) { return WidenEachByte(from); }
template <int kBits>
Halves LookUpHalves(const std::uint16_t* table, Halves indices) {
  return LookUpEachHalf<kBits>(table, indices);
}

template <unsigned kLargestCode>
struct Dot;
using WordDot = void;

}  // namespace nybble::cpu::scalar

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_ISA_SCALAR_H_
