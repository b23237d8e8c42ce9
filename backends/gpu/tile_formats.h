// How each family of formats fills a tile. `Tiles<format>` gives
//
//   kKind: how its codes become levels.
//   kDepth, kLowBits, kHighBits, LowPlane: the tile's depth and planes.
//   kMaxScaleBytes: the most bytes of scales that the tensor-core kernels allow for.
//   kHasF16Range: whether all its floats are f16, so that sums in f32 cannot overflow.
//   Describe: completes a PackedMatrix, and returns the tile's bytes of scales.
//   SourceCode, SetSourceCode: a code in a row as the file stores it.
//   ScaleSource: where a nibble of the tile's scales comes from.
//   Value, Magnitude: a weight, exactly, and a bound on its group.

#ifndef NYBBLE_BACKENDS_GPU_TILE_FORMATS_H_
#define NYBBLE_BACKENDS_GPU_TILE_FORMATS_H_

#include <bit>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "backends/gpu/device_books.h"
#include "backends/gpu/packed_layout.h"
#include "base/arithmetic.h"
#include "base/device_code.h"
#include "base/half.h"
#include "formats/blocks.h"
#include "formats/rows.h"
#include "nybble/format.h"

namespace nybble::gpu {

enum class CodeKind : std::uint8_t {
  kLinear,
  kTable,     // Of sixteen levels.
  kFloat,     // E2M1 or E4M3.
  kOctets,    // A codebook, with entries of eight values.
  kQuartets,  // Or of four.
  kDense,
};

constexpr bool HasCodebook(CodeKind kind) {
  return kind == CodeKind::kOctets || kind == CodeKind::kQuartets;
}

// A nibble of one of the strip's source rows.
struct SourceNibble {
  // For a nibble of a tile's scales that no row has.
  static constexpr SourceNibble Constant(int value) { return {0, -1, value}; }

  int row;
  std::int64_t offset;
  int constant = 0;
};

constexpr SourceNibble NibbleOfOne(DType dtype, int nibble) {
  const std::uint32_t bits = dtype == DType::kF16 ? 0x3C00 : std::bit_cast<std::uint32_t>(1.0F);
  return SourceNibble::Constant(static_cast<int>(bits >> 4 * nibble & 15));
}

constexpr float Absolute(float value) { return value < 0 ? -value : value; }

// Leaves out scales that are not finite, so that they spoil only their own outputs.
constexpr float FiniteBound(float scale, float levels, float offset) {
  constexpr float kLargest = 0x1.FFFFFEp127F;
  if (!(Absolute(scale) <= kLargest && Absolute(offset) <= kLargest)) return 0;
  const float bound = Absolute(scale) * levels + Absolute(offset);
  return bound <= kLargest ? bound : kLargest;
}

template <typename Block>
constexpr CodeKind KindOfBlock() {
  if constexpr (Block::kHasCodebook) {
    return Block::Low::Book::kEntryValues == 8 ? CodeKind::kOctets : CodeKind::kQuartets;
  }
  if (Block::kIsLinear) return CodeKind::kLinear;
  return Block::kIsFloat ? CodeKind::kFloat : CodeKind::kTable;
}

template <typename Block>
constexpr auto FindLowPlane() {
  if constexpr (Block::kHasCodebook) {
    return IndexPlane<Block::Low::kIndexBits, Block::Low::Book::kEntryValues>();
  } else if constexpr (Block::kIsFloat) {
    return FloatPlane<Block::kLowBits>();
  } else {
    return Plane<Block::kLowBits, Block::kIsLinear ? Order::kPairsApart : Order::kPlain>();
  }
}

// Each row's blocks' scale bytes, then any row scales. Those are one where the source has none.
template <typename Block>
struct BlockTiles {
  using BlockFormat = Block;
  static constexpr CodeKind kKind = KindOfBlock<Block>();
  // Deep enough that a tile is a kilobyte or so, and that it seldom repeats a row scale.
  static constexpr int kDepth =
      Block::kValues == 256 || Block::kLowBits < 4 || Block::kHasRowScale ? 256 : 128;
  static constexpr int kLowBits = Block::kLowBits;
  static constexpr int kHighBits = Block::kHighBits;
  using LowPlane = decltype(FindLowPlane<Block>());
  static constexpr bool kHasF16Range = Block::HasF16Fields();
  static constexpr int kBlocks = kDepth / Block::kValues;
  static constexpr int kRowScaleBytes = kBlocks * Block::kScaleBytes;
  static constexpr int kRowScalesAt = kStripRows * kRowScaleBytes;
  static constexpr int kMaxScaleBytes = kRowScalesAt + (Block::kHasRowScale ? 4 * kStripRows : 0);

  static constexpr int Describe(PackedMatrix& /*matrix*/) { return kMaxScaleBytes; }

  template <typename Byte>
  static constexpr Byte* SourceBlock(Byte* row, std::int64_t column) {
    return row + column / Block::kValues * Block::kBytes;
  }
  // With a codebook, these two are for the sign alone.
  static constexpr std::uint32_t SourceCode(const PackedMatrix& /*matrix*/, const std::uint8_t* row,
                                            std::int64_t column) {
    const auto i = static_cast<int>(column % Block::kValues);
    if constexpr (Block::kHasCodebook) {
      return (Block::High::Read(SourceBlock(row, column), i / 8) >> i % 8 & 1) << kLowBits;
    } else {
      return blocks::ReadCode<Block>(SourceBlock(row, column), i);
    }
  }
  static constexpr void SetSourceCode(const PackedMatrix& /*matrix*/, std::uint8_t* row,
                                      std::int64_t column, std::uint32_t code) {
    const auto i = static_cast<int>(column % Block::kValues);
    if constexpr (Block::kHasCodebook) {
      Block::High::Write(SourceBlock(row, column), i / 8, code >> kLowBits << i % 8);
    } else {
      blocks::WriteCode<Block>(SourceBlock(row, column), i, static_cast<int>(code));
    }
  }
  static constexpr SourceNibble ScaleSource(const PackedMatrix& matrix, int tile, int nibble) {
    const std::int64_t blocks_in_row = matrix.info.inputs / Block::kValues;
    if (const int in_row_scales = nibble - 2 * kRowScalesAt; in_row_scales >= 0) {
      if (matrix.info.grouping.size == 0) return NibbleOfOne(kRowScaleType, in_row_scales % 8);
      return {in_row_scales / 8, 2 * blocks_in_row * Block::kBytes + in_row_scales % 8};
    }
    const int byte = nibble / 2;
    const std::int64_t block = std::int64_t{tile} * kBlocks + byte / Block::kScaleBytes % kBlocks;
    if (block >= blocks_in_row) return SourceNibble::Constant(0);
    return {byte / kRowScaleBytes,
            2 * block * Block::kBytes + Block::ScaleNibble(nibble % (2 * Block::kScaleBytes))};
  }

  // The scales of the block that holds a column, and the column's group in it.
  static constexpr const std::uint8_t* BlockScales(const std::uint8_t* scales, int row,
                                                   int column) {
    return scales + row * kRowScaleBytes + column / Block::kValues * Block::kScaleBytes;
  }
  static constexpr int GroupOf(int column) { return column % Block::kValues / Block::kGroupValues; }

  static constexpr float RowScale(const std::uint8_t* scales, int row) {
    const void* address = scales + kRowScalesAt + 4 * row;
    return Block::kHasRowScale ? *static_cast<const float*>(address) : 1;
  }
  static constexpr float ScaleOf(const std::uint8_t* scales, int row, int column) {
    return Block::ScaleOf(BlockScales(scales, row, column), GroupOf(column)) *
           RowScale(scales, row);
  }
  static constexpr float OffsetOf(const std::uint8_t* scales, int row, int column) {
    return Block::OffsetOf(BlockScales(scales, row, column), GroupOf(column));
  }

  // A function from a code to its weight, for the group of that column.
  static constexpr auto DecoderOf(const PackedMatrix& /*matrix*/, const std::uint8_t* scales,
                                  int row, int column) {
    return [scale = ScaleOf(scales, row, column),
            offset = OffsetOf(scales, row, column)](std::uint32_t code) {
      return scale * static_cast<float>(Block::Level(static_cast<int>(code))) + offset;
    };
  }
  static constexpr float Magnitude(const PackedMatrix& /*matrix*/, const std::uint8_t* scales,
                                   int row, int column, std::uint32_t /*code*/) {
    float levels = 1 << (kLowBits + kHighBits);
    if constexpr (!Block::kIsLinear) levels = Block::kLargestMagnitude;
    return FiniteBound(ScaleOf(scales, row, column), levels, OffsetOf(scales, row, column));
  }
};

// The scales of every row and span, then their zeros. Floats without a grouping get scales of one.
template <int kBits, CodeKind kCodeKind = CodeKind::kLinear>
struct GroupedTiles {
  static constexpr CodeKind kKind = kCodeKind;
  static constexpr int kDepth = 1024 / kBits;
  static constexpr int kLowBits = kBits;
  static constexpr int kHighBits = 0;
  using LowPlane = std::conditional_t<kKind == CodeKind::kFloat, FloatPlane<kBits>, Plane<kBits>>;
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
    const bool is_one_group = grouping.size == 0 || grouping.size >= matrix.info.columns();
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
  static constexpr SourceNibble ScaleSource(const PackedMatrix& matrix, int tile, int nibble) {
    const Grouping& grouping = matrix.info.grouping;
    if (grouping.size == 0) return NibbleOfOne(DType::kF16, nibble % 4);
    int byte = nibble / 2;
    const bool is_zero = byte >= ZerosAt(matrix);
    if (is_zero) byte -= ZerosAt(matrix);
    const int entry_bytes = is_zero ? ZeroBytes(grouping) : SizeOf(grouping.scale_type);
    const int entry = byte / entry_bytes;
    const std::int64_t column =
        std::int64_t{tile} * kDepth + (entry % Spans(matrix) << matrix.span_shift);
    if (column >= matrix.info.columns()) return SourceNibble::Constant(0);
    const GroupedRow source(matrix.info);
    const std::int64_t group = column / grouping.size;
    const std::int64_t start = is_zero ? source.ZeroAt(group) : source.ScaleAt(group);
    return {entry / Spans(matrix), 2 * (start + byte % entry_bytes) + nibble % 2};
  }

  static constexpr GroupScale ScaleOf(const PackedMatrix& matrix, const std::uint8_t* scales,
                                      int row, int column) {
    const Grouping& grouping = matrix.info.grouping;
    const int entry = EntryOf(matrix, row, column);
    return ReadGroupScale(grouping, kBits, scales + entry * SizeOf(grouping.scale_type),
                          scales + ZerosAt(matrix) + entry * ZeroBytes(grouping));
  }
  static constexpr auto DecoderOf(const PackedMatrix& matrix, const std::uint8_t* scales, int row,
                                  int column) {
    return [group = ScaleOf(matrix, scales, row, column)](std::uint32_t code) {
      if (kKind == CodeKind::kFloat) return E4M3ToFloat(code) * group.scale;
      return group.Value(static_cast<int>(code));
    };
  }
  static constexpr float Magnitude(const PackedMatrix& matrix, const std::uint8_t* scales, int row,
                                   int column, std::uint32_t /*code*/) {
    const GroupScale group = ScaleOf(matrix, scales, row, column);
    if (kKind == CodeKind::kFloat) return FiniteBound(group.scale, kLargestE4M3, 0);
    return FiniteBound(group.scale, static_cast<float>((1 << kBits) + group.zero_code),
                       group.offset);
  }
};

// A code is the value's own bits.
template <DType kDType>
struct DenseTiles {
  static constexpr CodeKind kKind = CodeKind::kDense;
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
  static constexpr SourceNibble ScaleSource(const PackedMatrix& /*matrix*/, int /*tile*/,
                                            int /*nibble*/) {
    return SourceNibble::Constant(0);
  }

  static constexpr float Value(std::uint32_t code) {
    if (kType == DType::kF16) return F16ToFloat(static_cast<std::uint16_t>(code));
    return std::bit_cast<float>(code << (32 - kLowBits));
  }
  static constexpr auto DecoderOf(const PackedMatrix& /*matrix*/, const std::uint8_t* /*scales*/,
                                  int /*row*/, int /*column*/) {
    return [](std::uint32_t code) { return Value(code); };
  }
  static constexpr float Magnitude(const PackedMatrix& /*matrix*/, const std::uint8_t* /*scales*/,
                                   int /*row*/, int /*column*/, std::uint32_t code) {
    if (kType == DType::kF16) return kUnscaledMagnitude;
    return FiniteBound(Value(code), 1, 0);
  }
};

// Adds what follows from a family's planes.
template <typename Family>
struct TileFormat : Family {
  using HighPlane =
      Plane<Family::kHighBits == 0 ? 1 : Family::kHighBits,
            Family::kKind == CodeKind::kOctets ? Order::kBitOfNibbles : Order::kPairsApart>;
  static constexpr bool kIsDense = Family::kKind == CodeKind::kDense;
  static constexpr bool kHasCodebook = HasCodebook(Family::kKind);
  static constexpr int kSlices = Family::kDepth / kSliceDepth;
  static constexpr int kHighPlaneAt = Family::kDepth * Family::LowPlane::kColumnBits / 8;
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

  // With a codebook, only the sign's bit.
  static constexpr std::uint32_t Code(const std::uint8_t* tile, LaneValue value) {
    std::uint32_t code = 0;
    if constexpr (!kHasCodebook) code = ReadCode<typename Family::LowPlane>(tile, value);
    if constexpr (Family::kHighBits != 0) {
      code |= ReadCode<HighPlane>(tile + kHighPlaneAt, value) << Family::kLowBits;
    }
    return code;
  }

  // With a codebook, the entry's level too.
  static NYBBLE_DEVICE std::uint32_t WholeCode(const std::uint8_t* tile, LaneValue value) {
    std::uint32_t code = Code(tile, value);
    if constexpr (kHasCodebook) {
      using Indices = typename Family::BlockFormat::Low;
      const auto index = static_cast<int>(Family::LowPlane::IndexOf(tile, value));
      code |= Indices::Code(kStoredBook<typename Indices::Book>.entries, index,
                            value.column() % Indices::Book::kEntryValues);
    }
    return code;
  }

  // The exact weight.
  static NYBBLE_DEVICE float Weight(const PackedMatrix& matrix, const std::uint8_t* tile,
                                    LaneValue value) {
    const auto decode = Family::DecoderOf(matrix, tile + kScalesAt, value.row(), value.column());
    return decode(WholeCode(tile, value));
  }
};

template <Format kFormat>
constexpr auto FindFamily() {
  if constexpr (kFormat == Format::kF8_E4M3) {
    return GroupedTiles<8, CodeKind::kFloat>{};
  } else if constexpr (IsGrouped(kFormat)) {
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
  using enum Format;
  if (try_each.template operator()<kF32, kF16, kBF16, kF8_E4M3, kInt4, kInt8>()) return;
  blocks::Visit(format,
                [&]<typename Block>(Block) { visit.template operator()<Block::kFormat>(); });
}

constexpr CodeKind KindOf(Format format) {
  CodeKind kind = CodeKind::kDense;
  VisitFormat(format, [&]<Format kFormat>() { kind = Tiles<kFormat>::kKind; });
  return kind;
}

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_TILE_FORMATS_H_
