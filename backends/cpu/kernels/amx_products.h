// The main loop of integer_products.h, with its dot products on AMX.
//
// A step multiplies one group of 16 rows of x by the same group of a panel, which the byte slab
// already holds in the order that AMX wants. Every group has its own scales, so the vector unit
// then takes the sums from memory and scales them, exactly as the other loop does. The bits are
// therefore the same. The matrix unit runs a few steps ahead, so that neither waits for the other.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_AMX_PRODUCTS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_AMX_PRODUCTS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/amx_shapes.h"
#include "backends/cpu/kernels/simd.h"
#include "base/arithmetic.h"

namespace nybble::cpu::NYBBLE_ISA {

// The integer sums of each step in turn: all the groups of one band of 16 rows, then the next.
template <typename Unit, int kGroupValues>
class DotStream {
 public:
  struct alignas(kLineBytes) Dots {
    U32 rows[kAmxRows][kParts];
  };

  // The last band ends at `rows`, and overlaps the one before if it has to.
  DotStream(const std::uint8_t* codes, int groups, const QuantizedSlab* x, int rows)
      : codes_(codes),
        groups_(groups),
        band_(x),
        last_band_(x + rows - kAmxRows),
        steps_(CeilDiv(rows, kAmxRows) * groups) {}

  // Call it once, before `Next`.
  void Fill(Dots* ring) {
    for (int step = 0; step < kAhead; ++step) Advance(ring);
  }
  const Dots& Next(Dots* ring) {
    Advance(ring);
    return ring[(started_ - 1 - kAhead) % kRingSize];
  }

  static constexpr unsigned kRingSize = 4;

 private:
  // A step's sums are stored two steps after it starts, and read two steps after that.
  static constexpr int kAhead = 4;
  static constexpr unsigned kChunkGroups = kChunkValues / kGroupValues;

  void Advance(Dots* ring) {
    started_ % 2 == 0 ? AdvanceIn<0>(ring) : AdvanceIn<1>(ring);
    ++started_;
  }

  template <int kSet>
  void AdvanceIn(Dots* ring) {
    if (started_ >= 2 && started_ - 2 < steps_) {
      Unit::template StoreTile<kSet>(&ring[(started_ - 2) % kRingSize], kLineBytes);
    }
    if (started_ >= steps_) return;
    Unit::template Zero<kSet>();
    Unit::template LoadTile<2 + kSet>(
        &band_->chunks[group_ / kChunkGroups].codes[group_ % kChunkGroups * kGroupValues],
        sizeof(QuantizedSlab));
    Unit::template LoadTile<4 + kSet>(codes_ + group_ * kGroupValues * kPanelRows, kLineBytes);
    Unit::template AddDots<kSet, 2 + kSet, 4 + kSet>();
    if (++group_ != groups_) return;
    group_ = 0;
    band_ += std::min<std::ptrdiff_t>(kAmxRows, last_band_ - band_);
  }

  const std::uint8_t* const codes_;
  const unsigned groups_;
  const QuantizedSlab* band_;
  const QuantizedSlab* const last_band_;
  const unsigned steps_;
  unsigned group_ = 0;
  unsigned started_ = 0;
};

// Does the first rows, and returns how many. It leaves those that would fill under half a band.
template <typename Unit, int kGroupValues, typename Scales>
int MultiplyOnAmx(const std::uint8_t* codes, const Scales* scales, int chunks,
                  const QuantizedSlab* x, int rows, PanelFloats* sums, Lookahead lookahead) {
  static_assert(kGroupValues == kChunkValues || kGroupValues == kChunkValues / 2);
  constexpr int kGroups = kChunkValues / kGroupValues;
  using Stream = DotStream<Unit, kGroupValues>;
  if (rows < kAmxRows) return 0;
  if (rows % kAmxRows < kAmxRows / 2) rows -= rows % kAmxRows;

  const ScopedTileShapes<Unit> shapes(kByteShapes<kGroupValues>);
  typename Stream::Dots ring[Stream::kRingSize];
  Stream stream(codes, chunks * kGroups, x, rows);
  stream.Fill(ring);
  int fetched = 0;
  const int step_bytes =
      RoundUp(CeilDiv(lookahead.bytes, CeilDiv(rows, kAmxRows) * chunks), kLineBytes);
  for (int done = 0; done < rows; done += kAmxRows) {
    const int first = std::min(done, rows - kAmxRows);
    const QuantizedSlab* band = x + first;
    PanelFloats* band_sums = sums + first;
    F32 totals[kAmxRows][kParts];
    NYBBLE_UNROLL
    for (int row = 0; row < kAmxRows; ++row) {
      for (int part = 0; part < kParts; ++part) {
        totals[row][part] = LoadPart(band_sums[row], part);
      }
    }
    for (int chunk = 0; chunk < chunks; ++chunk) {
      // Without this GCC keeps a pointer for each row, and runs out of registers.
      asm volatile("" : "+r"(band));
      if (fetched < lookahead.bytes) {
        Prefetch({lookahead.next + fetched, lookahead.stream_stride, step_bytes}, 0);
        fetched += step_bytes;
      }
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const typename Stream::Dots& dots = stream.Next(ring);
        const Scales& weights = scales[chunk * kGroups + group];
        NYBBLE_UNROLL
        for (int row = 0; row < kAmxRows; ++row) {
          const QuantizedSlab::Chunk& values = band[row].chunks[chunk];
          const float sum = kGroups == 1 ? values.sum : values.half_sums[group];
          for (int part = 0; part < kParts; ++part) {
            const F32 term = MulAdd(ToFloat(dots.rows[row][part]), weights.scale[part],
                                    weights.offset[part] * sum);
            totals[row][part] = MulAdd(term, Splat(values.scale), totals[row][part]);
          }
        }
      }
    }
    NYBBLE_UNROLL
    for (int row = 0; row < kAmxRows; ++row) {
      if (first + row < done) continue;
      for (int part = 0; part < kParts; ++part) {
        StorePart(totals[row][part], band_sums[row], part);
      }
    }
  }
  return rows;
}

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_AMX_PRODUCTS_H_
