// All that follows from a block format's definition. Every decoder and packer, on every backend, is
// a template over `Block`.

#ifndef NYBBLE_FORMATS_BLOCKS_H_
#define NYBBLE_FORMATS_BLOCKS_H_

#include <cstdint>
#include <type_traits>
#include <utility>

#include "formats/blocks/codebook.h"
#include "formats/blocks/i_quants.h"
#include "formats/blocks/k_quants.h"
#include "formats/blocks/linear.h"
#include "formats/blocks/pieces.h"
#include "formats/blocks/tables.h"
#include "formats/blocks/ternary.h"
#include "nybble/format.h"

namespace nybble::blocks {

constexpr int ReadNibble(const std::uint8_t* bytes, std::int64_t nibble) {
  return bytes[nibble / 2] >> (nibble % 2 * 4) & 15;
}
constexpr void WriteNibble(std::uint8_t* bytes, std::int64_t nibble, int value) {
  bytes[nibble / 2] = (bytes[nibble / 2] & 0xF0 >> (nibble % 2 * 4)) | value << (nibble % 2 * 4);
}

// Loads one group's fields from a block's scale bytes.
struct ScalarReader {
  template <typename Field>
  constexpr float Float(Field /*field*/) const {
    return Field::Read(scales, group);
  }
  template <typename Integers>
  constexpr float Integer() const {
    return static_cast<float>(Integers::Of(scales, group));
  }

  const std::uint8_t* scales;
  int group;
};

template <Format kId>
struct Block : Definition<kId>, Definition<kId>::Levels {
  using Defined = Definition<kId>;
  using Low = typename Defined::Low;
  using High = typename Defined::High;

  static constexpr Format kFormat = kId;
  static constexpr int kLowBits = Low::kBits;
  static constexpr int kHighBits = High::kBits;
  static constexpr bool kHasOffset = !std::is_same_v<typename Defined::Offset, NoOffset>;
  static constexpr bool kHasCodebook = requires { typename Low::Book; };
  static constexpr bool kHasRowScale = requires { Defined::kTakesRowScale; };
  static constexpr int kScaleBytes = [] {
    if constexpr (kHasCodebook) {
      return Defined::ScaleNibbles::kBytes;
    } else {
      return Defined::kBytes - Defined::kValues * (kLowBits + kHighBits) / 8;
    }
  }();

  // Which of the block's nibbles is that one of its scale bytes.
  static constexpr int ScaleNibble(int nibble) {
    if constexpr (kHasCodebook) {
      return Defined::ScaleNibbles::Of(nibble);
    } else {
      // Past each plane of codes that starts before it.
      using First = std::conditional_t<(Low::kStart < High::kStart), Low, High>;
      using Second = std::conditional_t<(Low::kStart < High::kStart), High, Low>;
      if (nibble >= 2 * First::kStart) nibble += Defined::kValues * First::kBits / 4;
      return nibble >= 2 * Second::kStart ? nibble + Defined::kValues * Second::kBits / 4 : nibble;
    }
  }

  static constexpr float ScaleOf(const std::uint8_t* scales, int group) {
    return Defined::Scale::Compute(ScalarReader{scales, group});
  }
  static constexpr float OffsetOf(const std::uint8_t* scales, int group) {
    if constexpr (kHasOffset) {
      return Defined::Offset::Compute(ScalarReader{scales, group});
    } else {
      return 0;
    }
  }

  // Whether the float fields are all f16.
  static constexpr bool HasF16Fields() {
    bool are_f16 = Defined::Scale::Field::kIsF16;
    if constexpr (kHasOffset) are_f16 = are_f16 && Defined::Offset::Field::kIsF16;
    return are_f16;
  }
};

template <typename Block>
  requires(Block::kHasCodebook)
constexpr int ReadCode(const std::uint8_t* block, int i) {
  using Low = typename Block::Low;
  constexpr int kEntryValues = Low::Book::kEntryValues;
  const int code =
      Low::Code(Low::Book::kEntries.data(), Low::Read(block, i / kEntryValues), i % kEntryValues);
  if constexpr (Block::kHighBits == 0) {
    return code;
  } else {
    return code | (Block::High::Read(block, i / 8) >> i % 8 & 1) << Block::kLowBits;
  }
}

template <typename Block>
  requires(!Block::kHasCodebook)
constexpr int ReadCode(const std::uint8_t* block, int i) {
  const BitPosition low = Block::Low::Of(i);
  int code = block[low.byte] >> low.shift & ((1 << Block::kLowBits) - 1);
  if constexpr (Block::kHighBits != 0) {
    const BitPosition high = Block::High::Of(i);
    code |= (block[high.byte] >> high.shift & ((1 << Block::kHighBits) - 1)) << Block::kLowBits;
  }
  return code ^ Block::kCodeFlip;
}

// The code's bits in `block` must be zero beforehand.
template <typename Block>
constexpr void WriteCode(std::uint8_t* block, int i, int code) {
  const int stored = code ^ Block::kCodeFlip;
  const BitPosition low = Block::Low::Of(i);
  block[low.byte] |= (stored & ((1 << Block::kLowBits) - 1)) << low.shift;
  if constexpr (Block::kHighBits != 0) {
    const BitPosition high = Block::High::Of(i);
    block[high.byte] |= stored >> Block::kLowBits << high.shift;
  }
}

template <typename Block>
constexpr void ReadScales(const std::uint8_t* block, std::uint8_t* scales) {
  for (int i = 0; i < Block::kScaleBytes; ++i) {
    scales[i] = ReadNibble(block, Block::ScaleNibble(2 * i)) |
                ReadNibble(block, Block::ScaleNibble(2 * i + 1)) << 4;
  }
}

template <typename Block>
constexpr void WriteScales(const std::uint8_t* scales, std::uint8_t* block) {
  for (int i = 0; i < 2 * Block::kScaleBytes; ++i) {
    WriteNibble(block, Block::ScaleNibble(i), ReadNibble(scales, i));
  }
}

// The byte of a block at which one of its scale bytes lies, if that is in one piece.
template <typename Block>
constexpr int ScaleByte(int index) {
  return Block::ScaleNibble(2 * index) / 2;
}

// The byte at which the float field of a block's `Scale` or `Offset` starts.
template <typename Block, typename Factor>
inline constexpr int kFieldByte = ScaleByte<Block>(Factor::Field::kAt);

// The reference decoder.
template <typename Block>
constexpr void Decode(const std::uint8_t* block, float* values, float row_scale = 1) {
  std::uint8_t scales[Block::kScaleBytes] = {};
  ReadScales<Block>(block, scales);
  for (int group = 0; group < Block::kValues / Block::kGroupValues; ++group) {
    const float scale = Block::ScaleOf(scales, group) * row_scale;
    const float offset = Block::OffsetOf(scales, group);
    for (int i = group * Block::kGroupValues; i < (group + 1) * Block::kGroupValues; ++i) {
      values[i] = scale * static_cast<float>(Block::Level(ReadCode<Block>(block, i))) + offset;
    }
  }
}

template <Format kFormat>
concept IsDefined = requires { Definition<kFormat>::kName; };

// Calls `visit(Block<format>{})` for each defined format, in the order of GGUF's ids.
template <int kId = 0, typename Visitor>
constexpr void ForEach(const Visitor& visit) {
  constexpr int kLastId = 63;
  if constexpr (IsDefined<Format{kId}>) visit(Block<Format{kId}>{});
  if constexpr (kId < kLastId) ForEach<kId + 1>(visit);
}

// Calls `visit(Block<format>{})`, if the format has blocks.
template <typename Visitor>
constexpr void Visit(Format format, const Visitor& visit) {
  ForEach([&](auto block) {
    if (decltype(block)::kFormat == format) visit(block);
  });
}

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_H_
