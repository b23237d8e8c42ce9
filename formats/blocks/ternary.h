// Blocks of 256 values that are -1, 0 or 1, with one scale.

#ifndef NYBBLE_FORMATS_BLOCKS_TERNARY_H_
#define NYBBLE_FORMATS_BLOCKS_TERNARY_H_

#include <array>
#include <cstdint>

#include "formats/blocks/codebook.h"
#include "formats/blocks/pieces.h"

namespace nybble::blocks {

template <>
struct Definition<Format::kTQ2_0> {
  static constexpr const char* kName = "TQ2_0";
  static constexpr int kValues = 256, kBytes = 66, kGroupValues = 256;
  using Low = Runs<0, 32, 2>;
  using High = NoBits;
  using Levels = LinearLevels<1>;
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

// Every four digits of base three. As a book, TQ1_0 needs no kernels of its own.
struct TernaryBook {
  static constexpr int kEntryValues = 4, kCodeBits = 2;
  static constexpr auto kEntries = [] {
    std::array<std::uint16_t, 81> entries = {};
    for (int i = 0; i < 81; ++i) entries[i] = i % 3 | i / 3 % 3 << 2 | i / 9 % 3 << 4 | i / 27 << 6;
    return entries;
  }();
};

// A byte is a fraction of five digits of base three, rounded up. The first 32 bytes hold five runs
// of 32 values, the next 16 five runs of 16, and the last 4 four runs of 4. An index is four
// neighbouring values' digits, the first lowest.
class TernaryDigits {
 public:
  static constexpr int kBits = 7;

  static constexpr int Read(const std::uint8_t* block, int n) {
    const Place place = PlaceOf(4 * n);
    int index = 0;
    for (int i = 3; i >= 0; --i) index = 3 * index + Number(block[place.byte + i]) / place.unit % 3;
    return index;
  }
  static constexpr void Write(std::uint8_t* block, int n, int index) {
    const Place place = PlaceOf(4 * n);
    for (int i = 0; i < 4; ++i, index /= 3) {
      block[place.byte + i] = Fraction(Number(block[place.byte + i]) + index % 3 * place.unit);
    }
  }

  // Several bytes have the same digits. This chooses the one that a quantizer writes.
  static constexpr void Respell(std::uint8_t* block) {
    for (int i = 0; i < 52; ++i) {
      const int number = Number(block[i]);
      block[i] = Fraction(i < 48 ? number : number / 3 * 3);
    }
  }

 private:
  struct Place {
    int byte;
    int unit;
  };

  static constexpr Place PlaceOf(int i) {
    const auto unit = [](int run) { return 0x0103091B51 >> 8 * run & 255; };  // 81, 27, 9, 3, 1.
    if (i < 160) return {i % 32, static_cast<int>(unit(i / 32))};
    if (i < 240) return {32 + i % 16, static_cast<int>(unit((i - 160) / 16))};
    return {48 + i % 4, static_cast<int>(unit((i - 240) / 4))};
  }
  static constexpr int Number(int byte) { return byte * 243 >> 8; }
  static constexpr std::uint8_t Fraction(int number) { return (number * 256 + 242) / 243; }
};

template <>
struct Definition<Format::kTQ1_0> {
  static constexpr const char* kName = "TQ1_0";
  static constexpr int kValues = 256, kBytes = 54, kGroupValues = 256;
  using Low = Indices<TernaryBook, TernaryDigits>;
  using High = NoBits;
  using ScaleNibbles = Gathered<Fields<Byte(52), 4>>;
  using Levels = TableLevels<-1, 0, 1, 0>;
  using Scale = F16At<0>;
  using Offset = NoOffset;
};

}  // namespace nybble::blocks

#endif  // NYBBLE_FORMATS_BLOCKS_TERNARY_H_
