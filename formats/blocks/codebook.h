// What a format with a codebook is made of. Its block holds no codes, but an index for each run of
// four or eight values, whose codes are that entry of a book. A sign for each value may follow as
// the code's high bit.
//
// Such a definition has `Low = Indices<...>`, `High = Signs<...>` or `NoBits`, and `ScaleNibbles`,
// since its scales lie among its other fields. Every `Write` needs its bits to be zero beforehand.

#ifndef NYBBLE_FORMATS_BLOCKS_CODEBOOK_H_
#define NYBBLE_FORMATS_BLOCKS_CODEBOOK_H_

#include <bit>
#include <cstdint>

namespace nybble::blocks {

constexpr int Byte(int byte, int bit = 0) { return 8 * byte + bit; }

// Numbers of `kBitsEach` bits, at most 9. From `kFirstBit`, `kInRun` of them start every `kPitch`
// bits.
template <int kFirstBit, int kBitsEach, int kPitch = kBitsEach, int kInRun = 1>
struct Fields {
  static constexpr int kBits = kBitsEach;
  static constexpr int BitOf(int n) { return kFirstBit + n / kInRun * kPitch + n % kInRun * kBits; }

  static constexpr int Read(const std::uint8_t* block, int n) {
    const int bit = BitOf(n);
    const int next = bit % 8 + kBits > 8 ? block[bit / 8 + 1] : 0;
    return (block[bit / 8] | next << 8) >> bit % 8 & ((1 << kBits) - 1);
  }
  static constexpr void Write(std::uint8_t* block, int n, int value) {
    const int bit = BitOf(n);
    block[bit / 8] |= value << bit % 8 & 255;
    if (bit % 8 + kBits > 8) block[bit / 8 + 1] |= value << bit % 8 >> 8;
  }
};

// Numbers whose low and high bits lie apart.
template <typename LowFields, typename HighFields>
struct Joined {
  static constexpr int kBits = LowFields::kBits + HighFields::kBits;

  static constexpr int Read(const std::uint8_t* block, int n) {
    return LowFields::Read(block, n) | HighFields::Read(block, n) << LowFields::kBits;
  }
  static constexpr void Write(std::uint8_t* block, int n, int value) {
    LowFields::Write(block, n, value & ((1 << LowFields::kBits) - 1));
    HighFields::Write(block, n, value >> LowFields::kBits);
  }
};

// A book has `kEntries`, each of `kEntryValues` codes of `kCodeBits` bits, the first lowest.
template <typename Codebook, typename IndexFields>
struct Indices : IndexFields {
  using Book = Codebook;
  static constexpr int kIndexBits = IndexFields::kBits;
  static constexpr int kEntryCount = Book::kEntries.size();
  static constexpr int kBookBits = std::bit_width(kEntryCount - 1U);
  // An index may have one bit more than the book needs. That is the high bit of all its codes.
  static constexpr bool kHasSharedBit = kIndexBits > kBookBits;
  static constexpr int kBits = Book::kCodeBits + (kHasSharedBit ? 1 : 0);  // Of a code.

  // `entries` are the book's, wherever the caller can read them.
  static constexpr int Code(const std::uint16_t* entries, int index, int value) {
    const int entry = entries[index & ((1 << kBookBits) - 1)];
    return (entry >> Book::kCodeBits * value & ((1 << Book::kCodeBits) - 1)) |
           index >> kBookBits << Book::kCodeBits;
  }
};

// The signs of each eight values. Where only seven are stored, an even number are negative.
template <typename SignFields>
struct Signs {
  static constexpr int kBits = 1;

  static constexpr int Read(const std::uint8_t* block, int octet) {
    const int stored = SignFields::Read(block, octet);
    if constexpr (SignFields::kBits == 8) return stored;
    constexpr int kParityOfNibble = 0x6996;
    return stored | (kParityOfNibble >> ((stored ^ stored >> 4) & 15) & 1) << 7;
  }
  static constexpr void Write(std::uint8_t* block, int octet, int signs) {
    SignFields::Write(block, octet, signs & ((1 << SignFields::kBits) - 1));
  }
};

// The scale bytes are an f16, and then `kCount` nibbles for the groups.
template <typename HalfNibbles, typename GroupNibbles = HalfNibbles, int kCount = 0>
struct Gathered {
  static constexpr int kBytes = 2 + kCount / 2;
  static constexpr int Of(int nibble) {
    return (nibble < 4 ? HalfNibbles::BitOf(nibble) : GroupNibbles::BitOf(nibble - 4)) / 4;
  }
};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_CODEBOOK_H_
