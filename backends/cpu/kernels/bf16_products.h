// Products of quantized weights and many rows, in bf16 on AMX.
//
// In 8 bits every group has its own scales, and applying them takes the vector unit several times
// as long as the matrix unit takes for the group. Here the scales go into the weights as they are
// decoded, once for hundreds of rows, and the matrix unit sums a whole slab by itself.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_BF16_PRODUCTS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_BF16_PRODUCTS_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "backends/cpu/kernels/amx_shapes.h"
#include "backends/cpu/kernels/integer_products.h"
#include "backends/cpu/kernels/simd.h"
#include "base/arithmetic.h"

namespace nybble::cpu::NYBBLE_ISA {

// Weights are enlarged by this and then cut to 16 bits, which costs less than rounding them. It
// adds half of bf16's last place on average, and never a whole one, so what fits bf16 stays exact.
inline constexpr float kRoundingFactor = 1 + 0x1.7p-9F;

// Byte `kIndex` of each lane, as a float.
template <typename DotType, int kIndex>
F32 ByteAsFloat(U32 quad) {
  if constexpr (kIndex == 0 || kIndex == kQuadValues - 1) {
    return ToFloat(quad >> 8 * kIndex & 0xFF);
  } else {
    return ToFloat(DotType::template MoveBytes<kIndex, -1, -1, -1>(quad, U32{}));
  }
}

// Not inlined, because many formats share it. Each chunk is a step of the lookahead.
template <typename DotType, typename Reader, int kGroupValues>
[[gnu::noinline]] NYBBLE_KERNEL void DecodeCodesToBf16(const PackedSlab& slab,
                                                       const ByteScales* scales, Bf16Panel& to,
                                                       Lookahead lookahead) {
  constexpr int kGroupQuads = kGroupValues / kQuadValues;
  const std::uint8_t* codes = slab.codes;
  const int chunks = CeilDiv(slab.columns, kChunkValues);
  lookahead.bytes = Reader::kChunkBytes / Lookahead::kStreams;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Prefetch(lookahead, chunk);
    for (int part = 0; part < kParts; ++part) {
      // With no store between them, a chunk's quads share their loads.
      U32 quads[kChunkQuads];
      NYBBLE_UNROLL
      for (int quad = 0; quad < kChunkQuads; ++quad) {
        quads[quad] = Reader::template Quad</*kSigned=*/false>(codes, chunk, quad, part);
      }
      NYBBLE_UNROLL
      for (int first = 0; first < kChunkQuads; first += kGroupQuads) {
        const ByteScales& group = scales[(chunk * kChunkQuads + first) / kGroupQuads];
        const F32 scale = group.scale[part] * kRoundingFactor;
        const F32 offset = group.offset[part] * kRoundingFactor;
        const auto pair = [&](F32 low, F32 high) {
          return As<F32>(DotType::template MoveBytes<2, 3, -1, -1>(
              As<U32>(MulAdd(low, scale, offset)), As<U32>(MulAdd(high, scale, offset))));
        };
        NYBBLE_UNROLL
        for (std::ptrdiff_t quad = first; quad < first + kGroupQuads; ++quad) {
          const U32 bytes = quads[quad];
          PanelFloats* pairs = &to.pairs[chunk][2 * quad];
          StorePart(pair(ByteAsFloat<DotType, 0>(bytes), ByteAsFloat<DotType, 1>(bytes)), pairs[0],
                    part);
          StorePart(pair(ByteAsFloat<DotType, 2>(bytes), ByteAsFloat<DotType, 3>(bytes)), pairs[1],
                    part);
        }
      }
    }
  }
}

template <typename Decoder>
NYBBLE_KERNEL void DecodeToBf16(const PackedSlab& slab, Bf16Panel& to, Lookahead lookahead) {
  static_assert(!DotFor<Decoder>::kSigned);
  ByteScales scales[kSlabValues / Decoder::kGroupValues];
  ReadByteScales<Decoder>(slab, scales);
  DecodeCodesToBf16<DotFor<Decoder>, typename Decoder::CodeReader, Decoder::kGroupValues>(
      slab, scales, to, lookahead);
}

// One or two bands of 16 rows, from `row` on, times both panels. Tiles 0 to 3 are the sums, 4 and 5
// the bands, and 6 and 7 the panels.
template <typename Unit, int kBands>
void MultiplyBands(const Bf16Step& step, std::ptrdiff_t row, const std::uint8_t*& ahead) {
  const std::ptrdiff_t stride = step.sums_stride * sizeof(PanelFloats);
  PanelFloats* const sums = step.sums + row * step.sums_stride;
  const auto for_each_sum = [&](const auto& visit) {
    [&]<int... kTile>(std::integer_sequence<int, kTile...>) {
      (visit(std::integral_constant<int, kTile>(),
             sums + kTile / 2 * kAmxRows * step.sums_stride + kTile % 2),
       ...);
    }(std::make_integer_sequence<int, 2 * kBands>());
  };
  for_each_sum([&](auto tile, const PanelFloats* from) {
    step.is_first ? Unit::template Zero<tile>() : Unit::template StreamTile<tile>(from, stride);
  });
  const Bf16Slab* const x = step.x + row;
  const Bf16Panel* const weights = step.weights;
  for (std::ptrdiff_t chunk = 0; chunk < step.chunks; ++chunk) {
    Unit::template LoadTile<6>(weights[0].pairs[chunk], kLineBytes);
    Unit::template StreamTile<4>(&x[0].values[chunk * kChunkValues], sizeof(Bf16Slab));
    Unit::template AddBf16Dots<0, 4, 6>();
    Unit::template LoadTile<7>(weights[1].pairs[chunk], kLineBytes);
    Unit::template AddBf16Dots<1, 4, 7>();
    if constexpr (kBands == 2) {
      Unit::template StreamTile<5>(&x[kAmxRows].values[chunk * kChunkValues], sizeof(Bf16Slab));
      Unit::template AddBf16Dots<2, 5, 6>();
      Unit::template AddBf16Dots<3, 5, 7>();
    }
    for (int line = 0; line < step.ahead_lines; ++line, ahead += kLineBytes) {
      __builtin_prefetch(ahead, 0, 2);  // Into the second cache.
    }
  }
  for_each_sum([&](auto tile, PanelFloats* to) { Unit::template StoreTile<tile>(to, stride); });
}

template <typename Unit>
NYBBLE_KERNEL void MultiplyBf16(const Bf16Step& step) {
  static_assert(Bf16Step::kBandRows == kAmxRows);
  const ScopedTileShapes<Unit> shapes(kWholeShapes);
  const std::uint8_t* ahead = step.ahead;
  int row = 0;
  for (; row + kAmxRows < step.rows; row += 2 * kAmxRows) {
    MultiplyBands<Unit, 2>(step, row, ahead);
  }
  if (row < step.rows) MultiplyBands<Unit, 1>(step, row, ahead);
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_BF16_PRODUCTS_H_
