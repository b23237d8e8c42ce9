// Vector operations for the kernels. An instruction set's header supplies what the compiler's
// vector types cannot express:
//
//   kIntegerTileRows, kFloatTileRows   The rows of activations whose sums fit in registers.
//   MulAdd(a, b, c)                    a * b + c.
//   LoadF16, StoreF16                  Conversions, rounding to nearest even.
//   LoadU16, LoadU8                    Loads that widen to 32 bits.
//   LoadSignedBytes                    One that widens to 16.
//   LookUp(table, bytes)               Replaces each byte, below 16, by its entry in the table.
//   LookUpHalves<kBits>(table, halves) The same for each half's low bits. The table is aligned to a
//                                      line, and has an entry to spare.
//   Dot<kLargestCode>                  In each lane, four codes times four signed bytes of x. First
//                                      and Next sum up to kSteps of them, and Finish makes that an
//                                      i32. If kSigned, the codes are signed bytes too. It may also
//                                      name a MatrixUnit, as isa_amx.h does, or Squares, as
//                                      isa_i8mm.h does.
//   WordDot                            Next adds two products of signed 16-bit words to each lane,
//                                      for tiles of kTileRows. It is void if f32 is as fast.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_SIMD_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_SIMD_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include NYBBLE_ISA_HEADER
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/vectors.h"

namespace nybble::cpu::NYBBLE_ISA {

// The vectors that cover a panel's rows.
inline constexpr int kParts = kPanelRows / kLanes;
inline constexpr std::make_integer_sequence<int, kLanes> kEveryLane;

// It keeps every bit.
inline F32 Splat(float value) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return F32{(void(kLane), value)...};
  }(kEveryLane);
}
inline F32 ToFloat(U32 signed_values) {
  return __builtin_convertvector(As<I32>(signed_values), F32);
}
template <typename Vector>
Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

inline F32 LoadPart(const PanelFloats& from, std::ptrdiff_t part) {
  return Load<F32>(&from.rows[part * kLanes]);
}
inline void StorePart(F32 values, PanelFloats& to, std::ptrdiff_t part) {
  Store(values, &to.rows[part * kLanes]);
}

template <DType kType>
F32 LoadFloats(const std::uint8_t* from) {
  if constexpr (kType == DType::kF16) return LoadF16(from);
  if constexpr (kType == DType::kBF16) return As<F32>(LoadU16(from) << 16);
  if constexpr (kType == DType::kF32) return Load<F32>(from);
}

// Calls `visit` with a float type as a constant.
template <typename Visitor>
auto VisitFloatType(DType dtype, const Visitor& visit) {
  if (dtype == DType::kF16) return visit(std::integral_constant<DType, DType::kF16>());
  if (dtype == DType::kBF16) return visit(std::integral_constant<DType, DType::kBF16>());
  return visit(std::integral_constant<DType, DType::kF32>());
}

// Combines all the lanes of a vector.
template <int kDistance = kLanes / 2, typename Vector, typename Combine, int... kLane>
auto Reduce(Vector values, const Combine& combine, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == 0) {
    return values[0];
  } else {
    const Vector swapped = __builtin_shufflevector(values, values, (kLane ^ kDistance)...);
    return Reduce<kDistance / 2>(combine(values, swapped), combine, lanes);
  }
}

// Transposes a square of vectors, by exchanging ever smaller squares across the diagonal.
template <int kSide = kLanes / 2, int... kLane>
void Transpose(F32 (&rows)[kLanes], std::integer_sequence<int, kLane...> lanes) {
  NYBBLE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kSide) != 0) continue;
    const F32 upper = rows[row];
    const F32 lower = rows[row | kSide];
    rows[row] = __builtin_shufflevector(upper, lower,
                                        ((kLane & kSide) != 0 ? kLanes + kLane - kSide : kLane)...);
    rows[row | kSide] = __builtin_shufflevector(
        upper, lower, ((kLane & kSide) != 0 ? kLanes + kLane : kLane + kSide)...);
  }
  if constexpr (kSide > 1) Transpose<kSide / 2>(rows, lanes);
}

inline void Prefetch(const std::uint8_t* line) {
  __builtin_prefetch(line);
  asm volatile("");  // GCC deletes calls to a function that only prefetches.
}

// Asks for a lookahead's bytes, which follow `step` earlier pieces of the same size.
inline void Prefetch(const Lookahead& lookahead, std::ptrdiff_t step) {
  for (int at = 0; at < lookahead.bytes; at += kLineBytes) {
    NYBBLE_UNROLL
    for (int stream = 0; stream < Lookahead::kStreams; ++stream) {
      Prefetch(lookahead.next + stream * lookahead.stream_stride + step * lookahead.bytes + at);
    }
  }
}

// Splits `rows` evenly into tiles of at most kMostRows, and calls `tile(first_row, size, share)`
// for each. `size` is a constant, and `share` is the part of the lookahead for the first of its
// `steps`.
template <int kMostRows, typename Tile>
void ForEachTile(int rows, Lookahead lookahead, int steps, const Tile& tile) {
  const int tiles = (rows + kMostRows - 1) / kMostRows;
  const int step_bytes = std::max(kLineBytes, lookahead.bytes / (tiles * steps));
  const int smaller = rows / tiles;
  const int larger_tiles = rows % tiles;
  for (int index = 0, first = 0; index < tiles; ++index) {
    const int size = smaller + (index < larger_tiles ? 1 : 0);
    const int done = index * steps * step_bytes;
    Lookahead share = {};
    if (done < lookahead.bytes)
      share = {lookahead.next + done, lookahead.stream_stride, step_bytes};
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      ((size == kIndex + 1 ? tile(first, std::integral_constant<int, kIndex + 1>(), share)
                           : void()),
       ...);
    }(std::make_integer_sequence<int, kMostRows>());
    first += size;
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_SIMD_H_
