// Vector decoders, derived at compile time from the definitions in formats/. A decoder is two
// things: `Codes`, which turns packed bits into bytes, and `ReadScales`, which says what the bytes
// of each group are worth. Formats with the same kind of codes share their kernels' main loops.

#ifndef NYBBLE_BACKENDS_CPU_KERNELS_DECODERS_H_
#define NYBBLE_BACKENDS_CPU_KERNELS_DECODERS_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cpu/kernels/simd.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble::cpu::NYBBLE_ISA {

constexpr std::uint32_t InEveryByte(int value) {
  return 0x01010101U * static_cast<unsigned>(value);
}

inline U32 LoadLine(const std::uint8_t* lines, std::ptrdiff_t line, std::ptrdiff_t part) {
  return Load<U32>(lines + line * kLineBytes + part * sizeof(U32));
}

// `Table` gives the levels of a format whose codes index them, and is void for the others.
template <int kLowBits, int kHighBits, int kFlip, typename Table>
class Codes {
  static constexpr int kCount = 1 << (kLowBits + kHighBits);

  static constexpr int Level(int code) {
    if constexpr (std::is_void_v<Table>) {
      return code;
    } else {
      return Table::Level(code);
    }
  }
  static constexpr int Extreme(int sign) {
    int extreme = sign * Level(0);
    for (int code = 1; code < kCount; ++code) extreme = std::max(extreme, sign * Level(code));
    return sign * extreme;
  }

 public:
  static constexpr std::ptrdiff_t kChunkBytes = (kLowBits + kHighBits) * kLineBytes;
  // The byte for a code is its level plus this. That makes the lowest 0, or -128 if signed.
  template <bool kSigned>
  static constexpr int kBias = -Extreme(-1) - (kSigned ? 128 : 0);
  static constexpr int kLargest = Extreme(1) - Extreme(-1);

  template <bool kSigned>
  static U32 Quad(const std::uint8_t* slab, int chunk, int quad, std::ptrdiff_t part) {
    const auto field = [&](int bits, int first_line, int to_shift) {
      const QuadPosition at = FindQuad(quad, bits, first_line);
      const U32 words = LoadLine(slab + chunk * kChunkBytes, at.line, part);
      const U32 moved =
          at.shift > to_shift ? words >> (at.shift - to_shift) : words << (to_shift - at.shift);
      return moved & InEveryByte(((1 << bits) - 1) << to_shift);
    };
    U32 codes = field(kLowBits, 0, 0);
    if constexpr (kHighBits != 0) codes |= field(kHighBits, kLowBits, kLowBits);
    return ToBytes<kSigned>(codes);
  }

 protected:
  template <bool kSigned>
  static U32 ToBytes(U32 codes) {
    if constexpr (std::is_void_v<Table>) {
      return codes ^ InEveryByte(kFlip ^ (kSigned ? 0x80 : 0));
    } else {
      static constexpr auto kBytes = [] {
        std::array<std::uint8_t, 16> bytes = {};
        for (int code = 0; code < kCount; ++code)
          bytes[code] = Level(code ^ kFlip) + kBias<kSigned>;
        return bytes;
      }();
      return LookUp(kBytes.data(), codes);
    }
  }
};

// The codes of a format with a codebook. One look-up serves two entries, and so two or four
// quads: the compiler shares it among them.
template <typename Block>
class BookCodes : public Codes<Block::kLowBits, Block::kHighBits, 0, typename Block::Levels> {
  using Indices = typename Block::Low;
  using Book = typename Indices::Book;
  using Lines = BookLines<Block>;
  static constexpr int kEntryQuads = Book::kEntryValues / kQuadValues;

  // Nibbles 0, 2, 1 and 3 of an entry are a quad's columns. A second quad has their high bits.
  alignas(kLineBytes) static constexpr auto kEntries = [] {
    std::array<std::uint16_t, (1 << Indices::kBookBits) + 2> entries = {};
    for (int index = 0; index < Indices::kEntryCount; ++index) {
      for (int i = 0; i < Book::kEntryValues; ++i) {
        entries[index] |= Indices::Code(Book::kEntries.data(), index, i)
                          << (i % 2 * 8 + i % 4 / 2 * 4 + i / 4 * 2);
      }
    }
    return entries;
  }();

  // As with ternary digits, which then need no table of levels.
  static constexpr bool kCodesAreBytes = Block::kHighBits == 0 && !Indices::kHasSharedBit && [] {
    for (int i = 0; i < Indices::kEntryCount * Book::kEntryValues; ++i) {  // NOLINT(*-inc-dec-*)
      const int code =
          Indices::Code(Book::kEntries.data(), i / Book::kEntryValues, i % Book::kEntryValues);
      if (Block::Level(code) - Block::kLowestLevel != code) return false;
    }
    return true;
  }();

  // A row's two indices, with other bits above each.
  static Halves IndicesAt(const std::uint8_t* slab, unsigned pair, std::ptrdiff_t part) {
    const unsigned bit = pair * Indices::kIndexBits;
    const Halves low = As<Halves>(LoadLine(slab, bit / 16, part)) >> bit % 16;
    if constexpr (16 % Indices::kIndexBits == 0) return low;
    // The last index reads a line too many, of what follows in the expert.
    return low | As<Halves>(LoadLine(slab, bit / 16 + 1, part)) << 1 << (15 - bit % 16);
  }

 public:
  static constexpr std::ptrdiff_t kChunkBytes = Lines::kLines * kLineBytes / kSlabChunks;

  template <bool kSigned>
  static U32 Quad(const std::uint8_t* slab, int chunk, int quad, std::ptrdiff_t part) {
    constexpr int kChunkPairs = kChunkQuads / kEntryQuads / 2;
    const int entry = quad / kEntryQuads;
    const Halves indices = IndicesAt(slab, chunk * kChunkPairs + entry / 2, part);
    const U32 both = As<U32>(LookUpHalves<Indices::kBookBits>(kEntries.data(), indices));
    const U32 nibbles = entry % 2 == 0 ? (both & 0xFFFF) | (both << 12 & 0xFFFF0000)
                                       : both >> 16 | (both >> 4 & 0xFFFF0000);
    U32 codes = nibbles >> (quad % kEntryQuads * 2) & InEveryByte((1 << Book::kCodeBits) - 1);
    constexpr std::uint32_t kHighBits = InEveryByte(1 << Book::kCodeBits);
    if constexpr (Indices::kHasSharedBit) {
      const I32 shared = As<I32>(indices) << (31 - Indices::kBookBits - entry % 2 * 16) >> 31;
      codes |= As<U32>(shared) & kHighBits;
    } else if constexpr (Block::kHighBits != 0) {
      const U32 signs = LoadLine(slab, Lines::kIndexLines + chunk, part);
      codes |= (quad > Book::kCodeBits ? signs >> (quad - Book::kCodeBits)
                                       : signs << (Book::kCodeBits - quad)) &
               kHighBits;
    }
    if constexpr (kCodesAreBytes && !kSigned) return codes;
    return BookCodes::template ToBytes<kSigned>(codes);
  }
};

// A group's weights are scale * (level - zero) + offset.
struct GroupVectors {
  F32 scale;
  F32 zero;
  F32 offset;
};

// A small integer that is spread over a block's 16-bit fields.
struct ScatteredInteger {
  struct Run {
    int field = 0;
    int shift = 0;
    int bits = 0;  // Zero if it is unused.
    int to_shift = 0;
    unsigned flip = 0;  // A sign bit, which counts as its opposite.
  };
  Run runs[2] = {};
  int constant = 0;

  // Finds the runs by showing `read` one bit at a time.
  template <typename Block>
  static constexpr ScatteredInteger Of(int (*read)(const std::uint8_t*, int), int group) {
    std::uint8_t scales[Block::kScaleBytes] = {};
    const int at_zero = read(scales, group);
    ScatteredInteger integer = {.constant = at_zero};
    int count = 0;
    for (int bit = 0; bit < 8 * Block::kScaleBytes; ++bit) {
      scales[bit / 8] = 1 << bit % 8;
      const int weight = read(scales, group) - at_zero;
      scales[bit / 8] = 0;
      if (weight == 0) continue;
      const int place = std::countr_zero(static_cast<unsigned>(weight));
      const Run& last = integer.runs[std::max(count - 1, 0)];
      if (count == 0 || last.field != bit / 16 || last.shift + last.bits != bit % 16 ||
          last.to_shift + last.bits != place) {
        integer.runs[count++] = {.field = bit / 16, .shift = bit % 16, .to_shift = place};
      }
      Run& run = integer.runs[count - 1];
      ++run.bits;
      if (weight < 0) {
        run.flip |= 1U << place;
        integer.constant += weight;
      }
    }
    return integer;
  }

  template <typename LoadField>
  F32 Read(const LoadField& load_field) const {
    U32 value = {};
    NYBBLE_UNROLL
    for (const Run& run : runs) {
      if (run.bits == 0) continue;
      const U32 field = load_field(run.field);
      const U32 moved = run.shift > run.to_shift ? field >> (run.shift - run.to_shift)
                                                 : field << (run.to_shift - run.shift);
      value |= (moved & (((1U << run.bits) - 1) << run.to_shift)) ^ run.flip;
    }
    return ToFloat(value + static_cast<std::uint32_t>(constant));
  }
};

// The bits of `PowerOfTwoAt`, with no branch. `max` takes two of `Integer`.
template <typename Integer, typename Maximum>
constexpr Integer PowerOfTwoBits(Integer exponent, const Maximum& max) {
  return max((exponent - 1) << 23, (exponent + 1) << 21);
}
static_assert([] {
  for (int exponent = 0; exponent < 256; ++exponent) {
    const auto stored = static_cast<std::uint8_t>(exponent);
    if (PowerOfTwoBits(exponent, std::ranges::max) !=
        std::bit_cast<int>(blocks::PowerOfTwoAt<0>::Read(&stored, 0))) {
      return false;
    }
  }
  return true;
}());

// Each decoder's `ReadScales` calls `put(group, part, GroupVectors)` for the groups of a slab,
// which have `GroupValues(slab)` values each. The integer kernels take them in groups of
// kGroupValues.
template <typename Block>
class BlockDecoder {
  static constexpr int kGroups = Block::kValues / Block::kGroupValues;
  static constexpr int kRepeats = std::max(Block::kGroupValues / kChunkValues, 1);
  static constexpr std::ptrdiff_t kBlockBytes = Block::kScaleBytes * kPanelRows;

  static constexpr auto Scatter(int (*read)(const std::uint8_t*, int)) {
    std::array<ScatteredInteger, kGroups> integers;
    for (int group = 0; group < kGroups; ++group) {
      integers[group] = ScatteredInteger::Of<Block>(read, group);
    }
    return integers;
  }

  // Loads one group's fields, for a vector of rows.
  struct Reader {
    const std::uint8_t* Field(std::ptrdiff_t index) const {
      return block + (index * kPanelRows + part * kLanes) * kFieldBytes<Block>;
    }
    template <int kAt>
    F32 Float(blocks::F16At<kAt> /*field*/) const {
      static_assert(kFieldBytes<Block> == 2 && kAt % 2 == 0 && Block::kScaleBytes % 2 == 0);
      return LoadF16(Field(kAt / 2));
    }
    template <int kAt>
    F32 Float(blocks::PowerOfTwoAt<kAt> /*field*/) const {
      return As<F32>(PowerOfTwoBits(As<I32>(LoadU8(Field(kAt))), Max<I32>));
    }
    template <int kAt>
    F32 Float(blocks::E4M3sAt<kAt> field) const {
      const U32 bytes = LoadU8(Field(kAt + group));
      // As `E4M3Magnitude` does.
      const F32 normal = As<F32>(((bytes & 0x7F) << 20) + ((127 - 7) << 23));
      const F32 subnormal = MulAdd(normal, Splat(2), Splat(-0x1p-6F));
      const F32 magnitude = subnormal < normal ? subnormal : normal;
      return bytes == field.kMeansZero ? F32{} : magnitude;
    }
    template <typename Integers>
    F32 Integer() const {
      static_assert(kFieldBytes<Block> == 2);
      static constexpr auto kIntegers = Scatter(Integers::Of);
      return kIntegers[group].Read([&](int index) { return LoadU16(Field(index)); });
    }

    const std::uint8_t* block;
    int group;
    std::ptrdiff_t part;
  };

  static GroupVectors ReadGroup(const Reader& reader) {
    // Adding minus zero changes nothing, and the compiler knows it.
    GroupVectors vectors = {Block::Scale::Compute(reader), {}, Splat(-0.0F)};
    if constexpr (Block::kIsLinear) vectors.zero = Splat(Block::kZeroCode);
    if constexpr (Block::kHasOffset) vectors.offset = Block::Offset::Compute(reader);
    return vectors;
  }

 public:
  using CodeReader =
      std::conditional_t<Block::kHasCodebook, BookCodes<Block>,
                         Codes<Block::kLowBits, Block::kHighBits, Block::kCodeFlip,
                               std::conditional_t<Block::kIsLinear, void, typename Block::Levels>>>;
  static constexpr int kGroupValues = Block::kGroupValues / kRepeats;
  static constexpr bool kMayHaveZero = !Block::kIsLinear || Block::Level(0) != 0;

  static int GroupValues(const PackedSlab& /*slab*/) { return kGroupValues; }

  template <typename Put>
  static void ReadScales(const PackedSlab& slab, const Put& put) {
    const int blocks = Block::kValues == kSlabValues ? 1 : slab.columns / Block::kValues;
    for (int block = 0; block < blocks; ++block) {
      for (int part = 0; part < kParts; ++part) {
        NYBBLE_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          GroupVectors vectors = ReadGroup({slab.scales + block * kBlockBytes, group, part});
          if constexpr (Block::kHasRowScale)
            vectors.scale *= As<F32>(LoadLine(slab.row_scales, 0, part));
          NYBBLE_UNROLL
          for (int i = 0; i < kRepeats; ++i)
            put((block * kGroups + group) * kRepeats + i, part, vectors);
        }
      }
    }
  }
};

// kInt4 and kInt8. It repeats a group's scale for each chunk, or for each 8 values if it has to.
template <int kBits>
class GroupedDecoder {
  static GroupVectors ReadGroup(const Grouping& grouping, const std::uint8_t* scales,
                                std::ptrdiff_t part) {
    return VisitFloatType(grouping.scale_type, [&](auto type) {
      const std::uint8_t* zeros = scales + kPanelRows * SizeOf(type);
      const std::ptrdiff_t at = part * kLanes * SizeOf(type);
      return GroupVectors{
          .scale = LoadFloats<type>(scales + at),
          .zero = grouping.zeros == Zeros::kInteger ? ToFloat(LoadU8(zeros + part * kLanes))
                                                    : Splat(1 << (kBits - 1)),
          .offset = grouping.zeros == Zeros::kReal ? LoadFloats<type>(zeros + at) : F32{}};
    });
  }

 public:
  using CodeReader = Codes<kBits, 0, 0, void>;
  static constexpr int kGroupValues = kChunkValues;
  static constexpr bool kMayHaveZero = true;

  static int GroupValues(const PackedSlab& slab) {
    const std::int64_t size = slab.grouping->size;
    return size % kChunkValues == 0 || size >= slab.columns_before + slab.columns ? kChunkValues
                                                                                  : 8;
  }

  template <typename Put>
  static void ReadScales(const PackedSlab& slab, const Put& put) {
    const Grouping grouping = *slab.grouping;
    const std::ptrdiff_t group_bytes =
        kPanelRows * (SizeOf(grouping.scale_type) + ZeroBytes(grouping));
    const int step = GroupValues(slab);
    const std::uint8_t* scales = slab.scales;
    std::int64_t group_end = grouping.size - slab.columns_before;
    for (int index = 0; index * step < slab.columns; scales += group_bytes) {
      GroupVectors group[kParts];
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        group[part] = ReadGroup(grouping, scales, part);
      }
      for (; index * step < std::min<std::int64_t>(group_end, slab.columns); ++index) {
        NYBBLE_UNROLL
        for (int part = 0; part < kParts; ++part) put(index, part, group[part]);
      }
      group_end += grouping.size;
    }
  }
};

}  // namespace nybble::cpu::NYBBLE_ISA

#endif  // NYBBLE_BACKENDS_CPU_KERNELS_DECODERS_H_
