// How each family of formats fills a tile. `Tiles<format>` gives
//
//   kDepth, kLowBits, kHighBits: the tile's depth and planes.
//   kMaxScaleBytes: the most bytes of scales that the tensor-core kernels allow for.
//   kHasF16Range: whether all its floats are f16, so that sums in f32 cannot overflow.
//   Describe: completes a PackedMatrix, and returns the tile's bytes of scales.
//   SourceCode, SetSourceCode: a code in a row as the file stores it.
//   ScaleSource: where a byte of the tile's scales comes from.
//   Value, Magnitude: a weight, exactly, and a bound on its group.

#ifndef NYBBLE_BACKENDS_GPU_TILE_FORMATS_H_
#define NYBBLE_BACKENDS_GPU_TILE_FORMATS_H_

#include <bit>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "backends/gpu/packed_layout.h"
#include "base/arithmetic.h"
#include "base/half.h"
#include "formats/blocks.h"
#include "formats/rows.h"
#include "nybble/format.h"

namespace nybble::gpu {

// A byte of one of the strip's source rows. The offset is negative for padding.
struct SourceByte {
  int row;
  std::int64_t offset;
};

constexpr float Absolute(float value) { return value < 0 ? -value : value; }

// Leaves out scales that are not finite, so that they spoil only their own outputs.
constexpr float FiniteBound(float scale, float levels, float offset) {
  constexpr float kLargest = 0x1.FFFFFEp127F;
  if (!(Absolute(scale) <= kLargest && Absolute(offset) <= kLargest)) return 0;
  const float bound = Absolute(scale) * levels + Absolute(offset);
  return bound <= kLargest ? bound : kLargest;
}

template <typename Block>
struct BlockTiles {
  using BlockFormat = Block;
  static constexpr int kDepth = std::lcm(Block::kValues, 128);
  static_assert(kDepth <= 256);
  static constexpr int kLowBits = Block::kLowBits;
  static constexpr int kHighBits = Block::kHighBits;
  using LowPlane = Plane<kLowBits, /*kInOrder=*/!Block::kIsLinear>;
  static constexpr bool kHasF16Range = Block::HasF16Fields();
  static constexpr int kBlocks = kDepth / Block::kValues;
  static constexpr int kRowScaleBytes = kBlocks * Block::kScaleBytes;
  static constexpr int kMaxScaleBytes = kStripRows * kRowScaleBytes;

  static constexpr int Describe(PackedMatrix& /*matrix*/) { return kMaxScaleBytes; }

  static constexpr std::uint32_t SourceCode(const PackedMatrix& /*matrix*/, const std::uint8_t* row,
                                            std::int64_t column) {
    return blocks::ReadCode<Block>(row + column / Block::kValues * Block::kBytes,
                                   static_cast<int>(column % Block::kValues));
  }
  static constexpr void SetSourceCode(const PackedMatrix& /*matrix*/, std::uint8_t* row,
                                      std::int64_t column, std::uint32_t code) {
    blocks::WriteCode<Block>(row + column / Block::kValues * Block::kBytes,
                             static_cast<int>(column % Block::kValues), static_cast<int>(code));
  }
  static constexpr SourceByte ScaleSource(const PackedMatrix& matrix, int tile, int byte) {
    const std::int64_t block = std::int64_t{tile} * kBlocks + byte / Block::kScaleBytes % kBlocks;
    const std::int64_t offset = block * Block::kBytes + Block::ScaleByte(byte % Block::kScaleBytes);
    return {byte / kRowScaleBytes, block * Block::kValues < matrix.info.inputs ? offset : -1};
  }

  // The scales of the block that holds a column, and the column's group in it.
  static constexpr const std::uint8_t* BlockScales(const std::uint8_t* scales, int row,
                                                   int column) {
    return scales + row * kRowScaleBytes + column / Block::kValues * Block::kScaleBytes;
  }
  static constexpr int GroupOf(int column) { return column % Block::kValues / Block::kGroupValues; }

  static constexpr float Value(const PackedMatrix& /*matrix*/, const std::uint8_t* scales, int row,
                               int column, std::uint32_t code) {
    const std::uint8_t* own = BlockScales(scales, row, column);
    return Block::ScaleOf(own, GroupOf(column)) *
               static_cast<float>(Block::Level(static_cast<int>(code))) +
           Block::OffsetOf(own, GroupOf(column));
  }
  static constexpr float Magnitude(const PackedMatrix& /*matrix*/, const std::uint8_t* scales,
                                   int row, int column, std::uint32_t /*code*/) {
    const std::uint8_t* own = BlockScales(scales, row, column);
    constexpr float kLevels = Block::kIsLinear ? 1 << (kLowBits + kHighBits) : 128;
    return FiniteBound(Block::ScaleOf(own, GroupOf(column)), kLevels,
                       Block::OffsetOf(own, GroupOf(column)));
  }
};

// The scales of every row and span, then their zeros.
template <int kBits>
struct GroupedTiles {
  static constexpr int kDepth = 1024 / kBits;
  static constexpr int kLowBits = kBits;
  static constexpr int kHighBits = 0;
  using LowPlane = Plane<kBits>;
  static constexpr bool kHasF16Range = false;
  // Spans of 32 columns, with an f32 scale and zero each.
  static constexpr int kMinFastSpanShift = 5;
  static constexpr int kMaxScaleBytes = kStripRows * (kDepth >> kMinFastSpanShift) * 8;

  static constexpr int Spans(const PackedMatrix& matrix) { return kDepth >> matrix.span_shift; }
  static constexpr int ZerosAt(const PackedMatrix& matrix) {
    return kStripRows * Spans(matrix) * SizeOf(matrix.info.grouping.scale_type);
  }
  static constexpr int EntryOf(const PackedMatrix& matrix, int row, int column) {
    return (row * kDepth + column) >> matrix.span_shift;
  }

  static constexpr int Describe(PackedMatrix& matrix) {
    const Grouping& grouping = matrix.info.grouping;
    const bool is_one_group = grouping.size >= matrix.info.columns();
    const std::uint64_t span = is_one_group ? kDepth : std::gcd(grouping.size, kDepth);
    matrix.span_shift = std::countr_zero(span);
    return ZerosAt(matrix) + kStripRows * Spans(matrix) * ZeroBytes(grouping);
  }

  static constexpr std::uint32_t SourceCode(const PackedMatrix& matrix, const std::uint8_t* row,
                                            std::int64_t column) {
    return GroupedRow(matrix.info).ReadCode(row, column);
  }
  static constexpr void SetSourceCode(const PackedMatrix& matrix, std::uint8_t* row,
                                      std::int64_t column, std::uint32_t code) {
    GroupedRow(matrix.info).WriteCode(row, column, static_cast<int>(code));
  }
  static constexpr SourceByte ScaleSource(const PackedMatrix& matrix, int tile, int byte) {
    const Grouping& grouping = matrix.info.grouping;
    const bool is_zero = byte >= ZerosAt(matrix);
    if (is_zero) byte -= ZerosAt(matrix);
    const int entry_bytes = is_zero ? ZeroBytes(grouping) : SizeOf(grouping.scale_type);
    const int entry = byte / entry_bytes;
    const std::int64_t column =
        std::int64_t{tile} * kDepth + (entry % Spans(matrix) << matrix.span_shift);
    const GroupedRow source(matrix.info);
    const std::int64_t group = column / grouping.size;
    const std::int64_t start = is_zero ? source.ZeroAt(group) : source.ScaleAt(group);
    return {entry / Spans(matrix),
            column < matrix.info.columns() ? start + byte % entry_bytes : -1};
  }

  static constexpr GroupScale ScaleOf(const PackedMatrix& matrix, const std::uint8_t* scales,
                                      int row, int column) {
    const Grouping& grouping = matrix.info.grouping;
    const int entry = EntryOf(matrix, row, column);
    return ReadGroupScale(grouping, kBits, scales + entry * SizeOf(grouping.scale_type),
                          scales + ZerosAt(matrix) + entry * ZeroBytes(grouping));
  }
  static constexpr float Value(const PackedMatrix& matrix, const std::uint8_t* scales, int row,
                               int column, std::uint32_t code) {
    return ScaleOf(matrix, scales, row, column).Value(static_cast<int>(code));
  }
  static constexpr float Magnitude(const PackedMatrix& matrix, const std::uint8_t* scales, int row,
                                   int column, std::uint32_t /*code*/) {
    const GroupScale group = ScaleOf(matrix, scales, row, column);
    return FiniteBound(group.scale, static_cast<float>((1 << kBits) + group.zero_code),
                       group.offset);
  }
};

// A code is the value's own bits.
template <DType kDType>
struct DenseTiles {
  static constexpr DType kType = kDType;
  static constexpr int kDepth = 128;
  static constexpr int kLowBits = 8 * SizeOf(kType);
  static constexpr int kHighBits = 0;
  using LowPlane = Plane<kLowBits>;
  static constexpr int kMaxScaleBytes = 0;
  static constexpr bool kHasF16Range = kType == DType::kF16;

  static constexpr int Describe(PackedMatrix& /*matrix*/) { return 0; }

  static constexpr std::uint32_t SourceCode(const PackedMatrix& /*matrix*/, const std::uint8_t* row,
                                            std::int64_t column) {
    std::uint32_t code = 0;
    for (int i = 0; i < SizeOf(kType); ++i)
      code |= std::uint32_t{row[column * SizeOf(kType) + i]} << 8 * i;
    return code;
  }
  static constexpr void SetSourceCode(const PackedMatrix& /*matrix*/, std::uint8_t* row,
                                      std::int64_t column, std::uint32_t code) {
    for (int i = 0; i < SizeOf(kType); ++i) row[column * SizeOf(kType) + i] = code >> 8 * i & 0xFF;
  }
  static constexpr SourceByte ScaleSource(const PackedMatrix& /*matrix*/, int /*tile*/,
                                          int /*byte*/) {
    return {0, -1};
  }

  static constexpr float Value(const PackedMatrix& /*matrix*/, const std::uint8_t* /*scales*/,
                               int /*row*/, int /*column*/, std::uint32_t code) {
    if (kType == DType::kF16) return F16ToFloat(static_cast<std::uint16_t>(code));
    return std::bit_cast<float>(code << (32 - kLowBits));
  }
  static constexpr float Magnitude(const PackedMatrix& matrix, const std::uint8_t* scales, int row,
                                   int column, std::uint32_t code) {
    if (kType == DType::kF16) return kUnscaledMagnitude;
    return FiniteBound(Value(matrix, scales, row, column, code), 1, 0);
  }
};

// Adds what follows from a family's planes.
template <typename Family>
struct TileFormat : Family {
  using HighPlane = Plane<Family::kHighBits == 0 ? 1 : Family::kHighBits>;
  static constexpr int kSlices = Family::kDepth / kSliceDepth;
  static constexpr int kHighPlaneAt = kStripRows * Family::kDepth * Family::kLowBits / 8;
  static constexpr int kScalesAt =
      kHighPlaneAt + kStripRows * Family::kDepth * Family::kHighBits / 8;
  static constexpr int kMaxBytes = kScalesAt + Family::kMaxScaleBytes;

  // A constant where it can be.
  static constexpr int Bytes(const PackedMatrix& matrix) {
    if constexpr (requires { Family::kMinFastSpanShift; }) {
      return matrix.tile_bytes;
    } else {
      return kMaxBytes;
    }
  }

  static constexpr std::uint32_t Code(const std::uint8_t* tile, LaneValue value) {
    std::uint32_t code = Family::LowPlane::Read(Words(tile), value);
    if constexpr (Family::kHighBits != 0) {
      code |= HighPlane::Read(Words(tile + kHighPlaneAt), value) << Family::kLowBits;
    }
    return code;
  }

  // The exact weight.
  static constexpr float Weight(const PackedMatrix& matrix, const std::uint8_t* tile,
                                LaneValue value) {
    return Family::Value(matrix, tile + kScalesAt, value.row(), value.column(), Code(tile, value));
  }

  static constexpr const std::uint32_t* Words(const void* bytes) {
    return static_cast<const std::uint32_t*>(bytes);
  }
};

template <Format kFormat>
constexpr auto FindFamily() {
  if constexpr (IsGrouped(kFormat)) {
    return GroupedTiles<kFormat == Format::kInt4 ? 4 : 8>{};
  } else if constexpr (DenseType(kFormat).has_value()) {
    return DenseTiles<*DenseType(kFormat)>{};
  } else {
    return BlockTiles<blocks::Block<kFormat>>{};
  }
}

template <Format kFormat>
using Tiles = TileFormat<decltype(FindFamily<kFormat>())>;

// Calls `visit.template operator()<format>()`, for a valid format.
template <typename Visitor>
constexpr void VisitFormat(Format format, Visitor&& visit) {
  const auto try_each = [&]<Format... kFormats>() {
    return ((format == kFormats && (visit.template operator()<kFormats>(), true)) || ...);
  };
  if (try_each.template
      operator()<Format::kF32, Format::kF16, Format::kBF16, Format::kInt4, Format::kInt8>()) {
    return;
  }
  blocks::Visit(format,
                [&]<typename Block>(Block) { visit.template operator()<Block::kFormat>(); });
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TILE_FORMATS_H_
