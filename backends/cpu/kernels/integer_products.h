// Products of quantized weights and 8-bit activations.
//
// A lane holds one row of the weights. A quad of x is broadcast to all lanes, so each step adds
// four columns to the integer sums of a whole vector of rows. At the end of a group
//
//   sum += (dot * scale + sum of x's codes * offset) * x's scale
//
// where the offset also undoes whatever was added to make the weights' levels bytes. One row of x
// decodes the weights in registers. More rows decode a slab once and go over it in tiles. Both run
// the same loop, so a row's bits never depend on its batch.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_INTEGER_PRODUCTS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_INTEGER_PRODUCTS_H_

#include <algorithm>
#include <cstddef>

#include "backends/cpu/kernels/amx_products.h"
#include "backends/cpu/kernels/decoders.h"
#include "backends/cpu/kernels/simd.h"
#include "base/arithmetic.h"

namespace nybble::cpu::NYBBLE_ISA {

// A group's weights are scale * byte + offset.
struct ByteScales {
  F32 scale[kParts];
  F32 offset[kParts];
};

// A slab's codes as bytes.
struct ByteSlab {
  U32 quads[kSlabChunks][kChunkQuads][kParts];
};

// Some sets have one `Dot` for every code. Through a plain alias, clang then takes any requirement
// on it as met.
template <typename Decoder>
struct DotChoice {
  using Type = Dot<Decoder::CodeReader::kLargest>;
};
template <typename Decoder>
using DotFor = typename DotChoice<Decoder>::Type;

template <typename Decoder>
void ReadByteScales(const PackedSlab& slab, ByteScales* __restrict groups) {
  constexpr float kBias = Decoder::CodeReader::template kBias<DotFor<Decoder>::kSigned>;
  Decoder::ReadScales(slab, [&](int group, int part, const GroupVectors& vectors) {
    groups[group].scale[part] = vectors.scale;
    groups[group].offset[part] = Decoder::kMayHaveZero || kBias != 0
                                     ? vectors.scale * (-kBias - vectors.zero) + vectors.offset
                                     : vectors.offset;
  });
}

// Sums `kQuads` quads of a chunk from `first` on, for each row and part.
template <typename DotType, int kQuads, int kRows, typename LoadQuad>
void SumQuads(const LoadQuad& load_quad, const QuantizedSlab* x, int chunk, int first,
              U32 (&dots)[kRows][kParts]) {
  constexpr int kSteps = std::min(DotType::kSteps, kQuads);
  U32 partial[kRows][kParts];
  NYBBLE_UNROLL
  for (int step = 0; step < kQuads; ++step) {
    const std::ptrdiff_t quad = first + step;
    U32 codes[kParts];
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      codes[part] = load_quad(chunk, quad, part);
    }
    NYBBLE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const U32 values =
          As<U32>(Splat(Load<float>(&x[row].chunks[chunk].codes[quad * kQuadValues])));
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        U32& sum = partial[row][part];
        sum = step % kSteps == 0 ? DotType::First(codes[part], values)
                                 : DotType::Next(sum, codes[part], values);
        if (step % kSteps != kSteps - 1) continue;
        dots[row][part] = DotType::Finish(sum) + (step < kSteps ? U32{} : dots[row][part]);
      }
    }
  }
}

template <typename DotType>
concept HasSquares = requires { typename DotType::Squares; };

// The same for an instruction that takes two rows of each, and quads that `PairRows` has arranged.
// An odd row is paired with itself.
template <typename Squares, int kQuads, int kRows, typename LoadQuad>
  requires requires { Squares::PairRows; }
void SumQuads(const LoadQuad& load_quad, const QuantizedSlab* x, int chunk, int first,
              U32 (&dots)[kRows][kParts]) {
  U32 squares[(kRows + 1) / 2][kParts][2] = {};
  NYBBLE_UNROLL
  for (int step = 0; step < kQuads; step += 2) {
    const std::ptrdiff_t quad = first + step;
    const auto codes_of = [&](int row) { return &x[row].chunks[chunk].codes[quad * kQuadValues]; };
    NYBBLE_UNROLL
    for (int row = 0; row < kRows; row += 2) {
      const U32 values = Squares::LoadRows(codes_of(row), codes_of(std::min(row + 1, kRows - 1)));
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kParts; ++i) {
        U32& square = squares[row / 2][i / 2][i % 2];
        square = Squares::Next(square, load_quad(chunk, quad + i % 2, i / 2), values);
      }
    }
  }
  NYBBLE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      dots[row][part] = Squares::SumsOf(row % 2, squares[row / 2][part]);
    }
  }
}

// The main loop. Each chunk is a step of the lookahead.
template <typename DotType, int kGroupValues, int kRows, typename LoadQuad>
void MultiplyTile(const LoadQuad& load_quad, const ByteScales* scales, int chunks,
                  const QuantizedSlab* x, PanelFloats* sums, Lookahead lookahead) {
  constexpr int kGroups = kChunkValues / kGroupValues;
  constexpr int kQuads = kGroupValues / kQuadValues;
  F32 totals[kRows][kParts];
  NYBBLE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      totals[row][part] = LoadPart(sums[row], part);
    }
  }
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Prefetch(lookahead, chunk);
    NYBBLE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      U32 dots[kRows][kParts];
      SumQuads<DotType, kQuads>(load_quad, x, chunk, group * kQuads, dots);
      const ByteScales& weights = scales[chunk * kGroups + group];
      NYBBLE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const QuantizedSlab::Chunk& values = x[row].chunks[chunk];
        const float sum = kGroups == 1 ? values.sum : values.half_sums[group];
        NYBBLE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const F32 term =
              MulAdd(ToFloat(dots[row][part]), weights.scale[part], weights.offset[part] * sum);
          totals[row][part] = MulAdd(term, Splat(values.scale), totals[row][part]);
        }
      }
    }
  }
  NYBBLE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      StorePart(totals[row][part], sums[row], part);
    }
  }
}

template <typename Decoder>
NYBBLE_KERNEL void MultiplyQuantizedRow(const PackedSlab& slab, const QuantizedSlab& x,
                                        PanelFloats& sums, Lookahead lookahead) {
  using Reader = typename Decoder::CodeReader;
  ByteScales scales[kSlabValues / Decoder::kGroupValues];
  ReadByteScales<Decoder>(slab, scales);
  const auto load_quad = [&](int chunk, int quad, int part) {
    return Reader::template Quad<DotFor<Decoder>::kSigned>(slab.codes, chunk, quad, part);
  };
  lookahead.bytes = Reader::kChunkBytes / Lookahead::kStreams;  // For each chunk.
  MultiplyTile<DotFor<Decoder>, Decoder::kGroupValues, 1>(
      load_quad, scales, CeilDiv(slab.columns, kChunkValues), &x, &sums, lookahead);
}

// Not inlined, because many formats share it.
template <typename DotType, int kGroupValues>
[[gnu::noinline]] NYBBLE_KERNEL void MultiplyBytes(const ByteSlab& bytes, const ByteScales* scales,
                                                   int chunks, const QuantizedSlab* x, int rows,
                                                   PanelFloats* sums, Lookahead lookahead) {
  if constexpr (requires { typename DotType::MatrixUnit; }) {
    const int done = MultiplyOnAmx<typename DotType::MatrixUnit, kGroupValues>(
        reinterpret_cast<const std::uint8_t*>(&bytes), scales, chunks, x, rows, sums, lookahead);
    if (done == rows) return;
    if (done != 0) lookahead = {};
    x += done;
    sums += done;
    rows -= done;
  }
  const auto load_quad = [&](int chunk, int quad, int part) {
    return bytes.quads[chunk][quad][part];
  };
  const auto multiply = [&]<typename Step, int kTileRows>() {
    ForEachTile<kTileRows>(rows, lookahead, chunks, [&](int row, auto size, Lookahead share) {
      MultiplyTile<Step, kGroupValues, size>(load_quad, scales, chunks, x + row, sums + row, share);
    });
  };
  if constexpr (HasSquares<DotType>) {
    multiply.template operator()<typename DotType::Squares, DotType::Squares::kTileRows>();
  } else {
    multiply.template operator()<DotType, kIntegerTileRows>();
  }
}

template <typename Decoder>
NYBBLE_KERNEL void MultiplyQuantizedRows(const PackedSlab& slab, const QuantizedSlab* x, int rows,
                                         PanelFloats* sums, Lookahead lookahead) {
  using Reader = typename Decoder::CodeReader;
  const int chunks = CeilDiv(slab.columns, kChunkValues);
  ByteScales scales[kSlabValues / Decoder::kGroupValues];
  ReadByteScales<Decoder>(slab, scales);
  ByteSlab bytes;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      // With no store between them, a chunk's quads share their loads.
      U32 quads[kChunkQuads];
      NYBBLE_UNROLL
      for (int quad = 0; quad < kChunkQuads; ++quad) {
        quads[quad] =
            Reader::template Quad<DotFor<Decoder>::kSigned>(slab.codes, chunk, quad, part);
      }
      if constexpr (HasSquares<DotFor<Decoder>>) {
        NYBBLE_UNROLL
        for (int quad = 0; quad < kChunkQuads; quad += 2) {
          DotFor<Decoder>::Squares::PairRows(quads[quad], quads[quad + 1]);
        }
      }
      NYBBLE_UNROLL
      for (int quad = 0; quad < kChunkQuads; ++quad) bytes.quads[chunk][quad][part] = quads[quad];
    }
  }
  MultiplyBytes<DotFor<Decoder>, Decoder::kGroupValues>(bytes, scales, chunks, x, rows, sums,
                                                        lookahead);
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_INTEGER_PRODUCTS_H_
