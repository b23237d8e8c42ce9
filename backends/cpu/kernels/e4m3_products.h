// Products of E4M3 weights, in f32. Their levels span too much for bytes.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_E4M3_PRODUCTS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_E4M3_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/simd.h"

namespace nybble::cpu::NYBBLE_ISA {

// In a half, E4M3's bits stand for 1/256 of their value. Only NaN's carry into the exponent's top.
inline F32 LoadE4M3(const std::uint8_t* from) {
  const U16 bits = LoadSignedBytes(from) << 7 & 0xBF80;
  const U16 halves = bits | ((bits + 0x80) & 0x4000);
  return LoadF16(reinterpret_cast<const std::uint8_t*>(&halves)) * 256;
}

// Calls `visit(column, part, exact weights)` in the order of the columns.
template <typename Visitor>
void ForEachE4M3Column(const PackedSlab& slab, const Visitor& visit) {
  const Grouping grouping = *slab.grouping;
  const std::uint8_t* const codes = slab.codes;
  const std::uint8_t* stored_scales = slab.scales;
  std::int64_t group_end = grouping.size != 0 ? grouping.size - slab.columns_before : kSlabValues;
  for (std::ptrdiff_t column = 0; column < slab.columns; group_end += grouping.size) {
    F32 scales[kParts];
    NYBBLE_UNROLL
    for (std::ptrdiff_t part = 0; part < kParts; ++part) {
      const auto load = [&](auto type) {
        return LoadFloats<type>(stored_scales + part * kLanes * SizeOf(type));
      };
      scales[part] = grouping.size == 0 ? Splat(1) : VisitFloatType(grouping.scale_type, load);
    }
    stored_scales += std::ptrdiff_t{kPanelRows} * SizeOf(grouping.scale_type);
    for (const auto end = std::min<std::int64_t>(group_end, slab.columns); column < end; ++column) {
      NYBBLE_UNROLL
      for (std::ptrdiff_t part = 0; part < kParts; ++part) {
        visit(column, part, LoadE4M3(codes + column * kPanelRows + part * kLanes) * scales[part]);
      }
    }
  }
}

NYBBLE_KERNEL inline const PanelFloats* DecodeE4M3(const PackedSlab& slab, PanelFloats* buffer) {
  ForEachE4M3Column(slab, [&](std::ptrdiff_t column, std::ptrdiff_t part, F32 weights) {
    StorePart(weights, buffer[column], part);
  });
  return buffer;
}

// A single row's additions wait for each other, which leaves time to decode between them.
NYBBLE_KERNEL inline void MultiplyE4M3Row(const PackedSlab& slab, const FloatSlab& x,
                                          PanelFloats& sums, Lookahead lookahead) {
  constexpr int kStep = Lookahead::kStreams * kLineBytes / kPanelRows;
  lookahead.bytes = kLineBytes;
  F32 totals[kParts] = {};
  ForEachE4M3Column(slab, [&](std::ptrdiff_t column, std::ptrdiff_t part, F32 weights) {
    if (part == 0 && column % kStep == 0) Prefetch(lookahead, column / kStep);
    totals[part] = MulAdd(weights, Splat(x.values[column]), totals[part]);
  });
  NYBBLE_UNROLL
  for (int part = 0; part < kParts; ++part) {
    StorePart(LoadPart(sums, part) + totals[part], sums, part);
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_E4M3_PRODUCTS_H_
