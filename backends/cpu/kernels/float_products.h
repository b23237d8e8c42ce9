// Products in f32. A slab of weights is laid out column by column, and each step adds a column,
// times one broadcast value of x, to the sums of a whole panel. Each slab is summed from zero,
// which keeps the rounding error of a long row small.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_FLOAT_PRODUCTS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_FLOAT_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/decoders.h"
#include "backends/cpu/kernels/simd.h"
#include "base/arithmetic.h"
#include "base/half.h"

namespace nybble::cpu::NYBBLE_ISA {

// The columns in a step of the lookahead: two lines for each stream, so that two tiles can share
// the fetching evenly.
constexpr int StepColumns(DType dtype) {
  return 2 * Lookahead::kStreams * kLineBytes / (kPanelRows * SizeOf(dtype));
}

template <DType kType, int kRows>
void MultiplyFloatTile(const std::uint8_t* weights, int columns, const FloatSlab* x,
                       PanelFloats* sums, Lookahead lookahead) {
  F32 totals[kRows][kParts] = {};
  const auto add_column = [&](std::ptrdiff_t column) {
    F32 values[kParts];
    NYBBLE_UNROLL
    for (std::ptrdiff_t part = 0; part < kParts; ++part) {
      values[part] = LoadFloats<kType>(weights + (column * kParts + part) * kLanes * SizeOf(kType));
    }
    NYBBLE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        totals[row][part] = MulAdd(values[part], Splat(x[row].values[column]), totals[row][part]);
      }
    }
  };
  constexpr int kStep = StepColumns(kType);
  std::ptrdiff_t first = 0;
  for (; first + kStep <= columns; first += kStep) {
    Prefetch(lookahead, first / kStep);
    NYBBLE_UNROLL
    for (int i = 0; i < kStep; ++i) add_column(first + i);
  }
  for (; first < columns; ++first) add_column(first);
  NYBBLE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    NYBBLE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      StorePart(LoadPart(sums[row], part) + totals[row][part], sums[row], part);
    }
  }
}

template <DType kType>
[[gnu::noinline]] NYBBLE_KERNEL void MultiplyDenseRows(const PackedSlab& slab, const FloatSlab* x,
                                                       int rows, PanelFloats* sums,
                                                       Lookahead lookahead) {
  const int steps = CeilDiv(slab.columns, StepColumns(kType));
  ForEachTile<kFloatTileRows>(rows, lookahead, steps, [&](int row, auto size, Lookahead share) {
    MultiplyFloatTile<kType, size>(slab.codes, slab.columns, x + row, sums + row, share);
  });
}

// A decoded slab is laid out like a packed one of f32.
inline void MultiplyFloatRows(const PanelFloats* weights, int columns, const FloatSlab* x, int rows,
                              PanelFloats* sums, Lookahead lookahead) {
  const PackedSlab slab = {.codes = reinterpret_cast<const std::uint8_t*>(weights),
                           .columns = columns};
  MultiplyDenseRows<DType::kF32>(slab, x, rows, sums, lookahead);
}

NYBBLE_KERNEL inline void CopyPanel(const std::uint8_t* from, DType dtype, std::int64_t stride,
                                    int columns, PanelFloats* to) {
  VisitFloatType(dtype, [&](auto type) {
    for (int column = 0; column < columns; ++column) {
      NYBBLE_UNROLL
      for (std::ptrdiff_t part = 0; part < kParts; ++part) {
        StorePart(LoadFloats<type>(from + column * stride + part * kLanes * SizeOf(type)),
                  to[column], part);
      }
    }
  });
}

NYBBLE_KERNEL inline void TransposePanel(const std::uint8_t* from, DType dtype, std::int64_t stride,
                                         int columns, PanelFloats* to) {
  VisitFloatType(dtype, [&](auto type) {
    const auto at = [&](int row, std::ptrdiff_t column) {
      return from + row * stride + column * SizeOf(type);
    };
    const int whole_columns = columns / kLanes * kLanes;
    for (int part = 0; part < kParts; ++part) {
      for (int column = 0; column < whole_columns; column += kLanes) {
        F32 square[kLanes];
        NYBBLE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          Prefetch(at(part * kLanes + i, column + kSlabValues));
          square[i] = LoadFloats<type>(at(part * kLanes + i, column));
        }
        Transpose(square, kEveryLane);
        NYBBLE_UNROLL
        for (int i = 0; i < kLanes; ++i) StorePart(square[i], to[column + i], part);
      }
    }
    for (int column = whole_columns; column < columns; ++column) {
      for (int row = 0; row < kPanelRows; ++row) {
        to[column].rows[row] = ReadFloat(at(row, column), type);
      }
    }
  });
}

template <DType kType>
NYBBLE_KERNEL const PanelFloats* DecodeDense(const PackedSlab& slab, PanelFloats* buffer) {
  if constexpr (kType == DType::kF32) return reinterpret_cast<const PanelFloats*>(slab.codes);
  CopyPanel(slab.codes, kType, std::int64_t{kPanelRows} * SizeOf(kType), slab.columns, buffer);
  return buffer;
}

// The codes of the quad that holds a column, a byte each.
template <typename Reader>
U32 QuadAt(const PackedSlab& slab, int column, int part) {
  return Reader::template Quad<false>(slab.codes, column / kChunkValues,
                                      column % kChunkValues / kQuadValues, part);
}

// The same operations as the reference decoder's, so the same values.
template <typename Reader>
F32 Weight(U32 quad, int index, const GroupVectors& group) {
  constexpr float kBias = Reader::template kBias</*kSigned=*/false>;
  return group.scale * (ToFloat(quad >> (8 * index) & 255) - (group.zero + kBias)) + group.offset;
}

template <typename Decoder>
struct SlabScales {
  static constexpr int kSmallestGroup = 8;

  explicit SlabScales(const PackedSlab& slab) {
    Decoder::ReadScales(slab, [&](int group, int part, const GroupVectors& vectors) {
      groups[group][part] = vectors;
    });
  }

  GroupVectors groups[kSlabValues / kSmallestGroup][kParts];
};

// Many formats share it.
template <typename Reader>
[[gnu::noinline]] NYBBLE_KERNEL void ExpandCodes(const PackedSlab& slab,
                                                 const GroupVectors (*groups)[kParts],
                                                 int group_values, PanelFloats* to) {
  for (int column = 0, group = 0; column < slab.columns; ++group) {
    const int end = std::min(column + group_values, slab.columns);
    for (; column < end; column += kQuadValues) {
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const GroupVectors vectors = groups[group][part];
        const U32 quad = QuadAt<Reader>(slab, column, part);
        NYBBLE_UNROLL
        for (int i = 0; i < kQuadValues; ++i) {
          StorePart(Weight<Reader>(quad, i, vectors), to[column + i], part);
        }
      }
    }
  }
}

template <typename Decoder>
NYBBLE_KERNEL const PanelFloats* DecodeQuantized(const PackedSlab& slab, PanelFloats* buffer) {
  const SlabScales<Decoder> scales(slab);
  ExpandCodes<typename Decoder::CodeReader>(slab, scales.groups, Decoder::GroupValues(slab),
                                            buffer);
  return buffer;
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_FLOAT_PRODUCTS_H_
