// Codebooks in a GPU's memory. The compiler makes each form from the format's definition.

#ifndef NYBBLE_BACKENDS_GPU_DEVICE_BOOKS_H_
#define NYBBLE_BACKENDS_GPU_DEVICE_BOOKS_H_

#include <cstdint>

#include "base/device_code.h"

namespace nybble::gpu {

template <typename Entry, int kCount>
struct DeviceBook {
  template <typename EntryAt>
  static constexpr DeviceBook Of(const EntryAt& entry_at) {
    DeviceBook book = {};
    for (int index = 0; index < kCount; ++index) book.entries[index] = entry_at(index);
    return book;
  }

  alignas(128) Entry entries[kCount];
};

template <typename Book>
constexpr auto CopyBook() {
  return DeviceBook<std::uint16_t, Book::kEntries.size()>::Of(
      [](int index) { return Book::kEntries[index]; });
}

// The lowest level that a block's book gives, before any sign.
template <typename Block>
inline constexpr int kLowestInBook = Block::kHighBits == 0 ? Block::kLowestLevel : 0;

// An entry is a word: of eight codes in nibbles, or of four levels in bytes, less the lowest.
template <typename Block>
constexpr auto SpreadBook() {
  using Indices = typename Block::Low;
  using Book = typename Indices::Book;
  return DeviceBook<std::uint32_t, Indices::kEntryCount>::Of([](int index) {
    std::uint32_t word = 0;
    for (int i = 0; i < Book::kEntryValues; ++i) {
      const int code = Indices::Code(Book::kEntries.data(), index, i);
      word |= Book::kEntryValues == 8 ? code << 4 * i
                                      : (Block::Level(code) - kLowestInBook<Block>) << 8 * i;
    }
    return word;
  });
}

template <typename Book>
NYBBLE_DEVICE_DATA constexpr auto kStoredBook = CopyBook<Book>();
// Never written. Were it constant, its loads would move past barriers so far that kernels spill.
template <typename Block>
NYBBLE_DEVICE_DATA auto spread_book = SpreadBook<Block>();

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_DEVICE_BOOKS_H_
