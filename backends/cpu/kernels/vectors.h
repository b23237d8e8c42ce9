// The compiler's vector types, as wide as a register. The build defines NYBBLE_ISA, a namespace
// that keeps each compilation's inline functions apart, and NYBBLE_ISA_LANES.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_VECTORS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_VECTORS_H_

#include <cstdint>
#include <cstring>

// Unrolls a short loop completely, so that its arrays are registers and its indices constants.
// Under a sanitizer that would only multiply the checks to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define NYBBLE_UNROLL
#else
#define NYBBLE_UNROLL _Pragma("GCC unroll 16")
#endif
// An entry of the kernel table. With everything inlined into it, it leaves behind no copy of a
// shared inline function, which the linker might pick for code that any processor must run.
#define NYBBLE_KERNEL __attribute__((flatten))

namespace nybble::cpu::NYBBLE_ISA {

inline constexpr int kLanes = NYBBLE_ISA_LANES;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = std::int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(4 * kLanes)));  // Two in each lane.
using U8 = std::uint8_t __attribute__((vector_size(kLanes)));

template <typename To, typename From>
To As(From value) {
  return __builtin_bit_cast(To, value);
}

// At any alignment.
template <typename T>
T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}
template <typename T>
void Store(T value, void* to) {
  std::memcpy(to, &value, sizeof(value));
}

// For instruction sets that have no quicker way than these.
inline U16 WidenEachByte(const std::uint8_t* from) {
  using I8 = std::int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(Load<I8>(from), U16);
}
template <int kBits>
Halves LookUpEachHalf(const std::uint16_t* table, Halves indices) {
  for (int i = 0; i < 2 * kLanes; ++i) indices[i] = table[indices[i] & ((1 << kBits) - 1)];
  return indices;
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_VECTORS_H_
