// Packs and unpacks the rows of a format with a codebook, as `BookLines` lays them out.

#ifndef NYBBLE_BACKENDS_CPU_BOOK_PACKING_H_
#define NYBBLE_BACKENDS_CPU_BOOK_PACKING_H_

#include <cstdint>
#include <optional>

#include "nybble/format.h"

namespace nybble::cpu {

// Each moves the blocks of one row of a panel. A row to unpack into is zero beforehand.
struct BookPacking {
  void (*pack)(const std::uint8_t* stored, std::int64_t blocks, int row, std::uint8_t* codes,
               std::uint8_t* scales);
  void (*unpack)(const std::uint8_t* codes, const std::uint8_t* scales, int row,
                 std::int64_t blocks, std::uint8_t* stored);
};

// Empty for a format without a codebook.
std::optional<BookPacking> BookPackingOf(Format format);

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_BOOK_PACKING_H_
