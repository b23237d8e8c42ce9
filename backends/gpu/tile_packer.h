// Packs and unpacks one tile. The pack kernel and the host run the same code.

#ifndef NYBBLE_BACKENDS_GPU_TILE_PACKER_H_
#define NYBBLE_BACKENDS_GPU_TILE_PACKER_H_

#include <cstdint>

#include "backends/gpu/packed_layout.h"
#include "backends/gpu/tile_formats.h"
#include "base/device_code.h"
#include "formats/blocks.h"

namespace nybble::gpu {

// The stored rows of one strip: fewer than 16 at the matrix's edge.
template <typename Byte>
struct StripRows {
  Byte* first;
  std::int64_t row_bytes;
  int count;

  constexpr Byte* Row(int row) const { return first + row * row_bytes; }
};

// Several threads share a tile: this one does every `count`th piece of work from `index`.
struct Share {
  int index = 0;
  int count = 1;
};

template <typename Tiles, typename Plane>
NYBBLE_DEVICE void PackPlane(const PackedMatrix& matrix, StripRows<const std::uint8_t> rows,
                             int tile, int first_bit, Share share, std::uint8_t* plane) {
  NYBBLE_ROLLED
  for (int i = share.index; i < Tiles::kSlices * Plane::kSliceWords * kLanes; i += share.count) {
    const int lane = i % kLanes;
    const int word = i / kLanes;
    std::uint32_t bits = 0;
    for (int j = 0; j < Plane::kValuesPerWord; ++j) {
      const LaneValue value = {lane, word * Plane::kValuesPerWord + j};
      const std::int64_t column = std::int64_t{tile} * Tiles::kDepth + value.column();
      if (value.row() >= rows.count || column >= matrix.info.columns()) continue;
      const std::uint32_t code = Tiles::SourceCode(matrix, rows.Row(value.row()), column);
      bits |= Plane::Place(code >> first_bit, j);
    }
    reinterpret_cast<std::uint32_t*>(plane)[Plane::WordAt(lane, word)] = bits;
  }
}

// A tile of indices is one block deep.
template <typename Tiles>
NYBBLE_DEVICE void PackIndices(StripRows<const std::uint8_t> rows, int tile, Share share,
                               std::uint8_t* plane) {
  using Plane = typename Tiles::LowPlane;
  using Indices = typename Tiles::BlockFormat::Low;
  NYBBLE_ROLLED
  for (int i = share.index; i < Plane::kLaneHalves * kLanes; i += share.count) {
    const int lane = i % kLanes;
    const int first_bit = i / kLanes * 16;
    std::uint32_t bits = 0;
    NYBBLE_ROLLED
    for (int n = first_bit / Indices::kIndexBits; n * Indices::kIndexBits < first_bit + 16; ++n) {
      const LaneValue value = Plane::FirstValue(lane, n);
      if (value.row() >= rows.count) continue;
      const std::uint64_t index =
          Indices::Read(Tiles::SourceBlock(rows.Row(value.row()), tile * Tiles::kDepth),
                        value.column() / Indices::Book::kEntryValues);
      bits |= index << (n * Indices::kIndexBits - first_bit + 16) >> 16;
    }
    *reinterpret_cast<std::uint16_t*>(plane + Plane::HalfAt(lane, i / kLanes)) = bits;
  }
}

template <typename Tiles>
NYBBLE_DEVICE void PackTile(const PackedMatrix& matrix, StripRows<const std::uint8_t> rows,
                            int tile, Share share, std::uint8_t* packed) {
  if constexpr (Tiles::kHasCodebook) {
    PackIndices<Tiles>(rows, tile, share, packed);
  } else {
    PackPlane<Tiles, typename Tiles::LowPlane>(matrix, rows, tile, 0, share, packed);
  }
  if constexpr (Tiles::kHighBits != 0) {
    PackPlane<Tiles, typename Tiles::HighPlane>(matrix, rows, tile, Tiles::kLowBits, share,
                                                packed + Tiles::kHighPlaneAt);
  }
  NYBBLE_ROLLED
  for (int i = share.index; i < matrix.tile_bytes - Tiles::kScalesAt; i += share.count) {
    int byte = 0;
    NYBBLE_ROLLED
    for (int nibble = 0; nibble < 2; ++nibble) {
      const auto [row, offset, constant] = Tiles::ScaleSource(matrix, tile, 2 * i + nibble);
      const bool is_stored = row < rows.count && offset >= 0;
      byte |= (is_stored ? blocks::ReadNibble(rows.Row(row), offset) : constant) << 4 * nibble;
    }
    packed[Tiles::kScalesAt + i] = byte;
  }
}

// A bound on the finite weights in this share of a packed tile.
template <typename Tiles>
NYBBLE_DEVICE float TileMagnitude(const PackedMatrix& matrix, const std::uint8_t* packed,
                                  Share share) {
  constexpr int kStep = Tiles::kMaxScaleBytes == 0 ? 1 : 8;  // No group is shorter than 8.
  float largest = 0;
  NYBBLE_ROLLED
  for (int i = share.index * kStep; i < kStripRows * Tiles::kDepth; i += share.count * kStep) {
    const int row = i / Tiles::kDepth;
    const int column = i % Tiles::kDepth;
    const float magnitude = Tiles::Magnitude(matrix, packed + Tiles::kScalesAt, row, column,
                                             Tiles::Code(packed, LaneValue::At(row, column)));
    if (magnitude > largest) largest = magnitude;
  }
  return largest;
}

// `rows` must be zero beforehand.
template <typename Tiles>
void UnpackTile(const PackedMatrix& matrix, const std::uint8_t* packed, int tile,
                StripRows<std::uint8_t> rows) {
  const std::int64_t first = std::int64_t{tile} * Tiles::kDepth;
  for (int row = 0; row < rows.count; ++row) {
    for (int i = 0; i < Tiles::kDepth && first + i < matrix.info.columns(); ++i) {
      const LaneValue value = LaneValue::At(row, i);
      if constexpr (Tiles::kHasCodebook) {
        using Indices = typename Tiles::BlockFormat::Low;
        if (i % Indices::Book::kEntryValues == 0) {
          Indices::Write(Tiles::SourceBlock(rows.Row(row), first), i / Indices::Book::kEntryValues,
                         static_cast<int>(Tiles::LowPlane::IndexOf(packed, value)));
        }
      }
      if constexpr (!Tiles::kHasCodebook || Tiles::kHighBits != 0) {
        Tiles::SetSourceCode(matrix, rows.Row(row), first + i, Tiles::Code(packed, value));
      }
    }
  }
  for (int i = 0; i < 2 * (matrix.tile_bytes - Tiles::kScalesAt); ++i) {
    const SourceNibble source = Tiles::ScaleSource(matrix, tile, i);
    if (source.row >= rows.count || source.offset < 0) continue;
    blocks::WriteNibble(rows.Row(source.row), source.offset,
                        blocks::ReadNibble(packed + Tiles::kScalesAt, i));
  }
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TILE_PACKER_H_
