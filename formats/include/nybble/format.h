#ifndef NYBBLE_FORMAT_H_
#define NYBBLE_FORMAT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "nybble/dtype.h"
#include "nybble/export.h"

namespace nybble {

// How weights are encoded. Values below 1000 are GGUF's tensor type ids. The build reads this list.
enum class Format : std::int32_t {  // NOLINT(performance-enum-size)
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ3_K = 11,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ2_XXS = 16,
  kIQ2_XS = 17,
  kIQ3_XXS = 18,
  kIQ1_S = 19,
  kIQ4_NL = 20,
  kIQ3_S = 21,
  kIQ2_S = 22,
  kIQ4_XS = 23,
  kIQ1_M = 29,
  kBF16 = 30,
  kTQ1_0 = 34,
  kTQ2_0 = 35,
  kMXFP4 = 39,
  kNVFP4 = 40,
  kQ1_0 = 41,
  kQ2_0 = 42,
  kF8_E4M3 = 43,
  // Integer codes with a scale for each group: what GPTQ, AWQ and their kin hold. See `Grouping`.
  kInt4 = 1004,
  kInt8 = 1008,
};

constexpr bool IsGrouped(Format format) {
  return format == Format::kInt4 || format == Format::kInt8;
}

// Every format that Nybble decodes.
NYBBLE_API std::span<const Format> AllFormats();

// "Q4_K", "INT4" and so on; "unknown" for a value that names no format.
NYBBLE_API std::string_view FormatName(Format format);
// The inverse, in any letter case.
NYBBLE_API std::optional<Format> ParseFormat(std::string_view name);

// A row of a GGUF format is a whole number of blocks.
struct BlockSize {
  int values = 0;
  int bytes = 0;
};
// Empty for a grouped or unknown format.
NYBBLE_API std::optional<BlockSize> BlockSizeOf(Format format);

// What a group has beside its scale. `code` is unsigned, and `centre` is 8 or 128.
enum class Zeros : std::uint8_t {
  kNone,     // w = scale * (code - centre)
  kInteger,  // w = scale * (code - zero), with zero in one byte
  kReal,     // w = scale * (code - centre) + zero, with zero in the scale's type
};

// The groups of kInt4 and kInt8. A row holds its codes in order (for kInt4 two to a byte, low
// nibble first), then each group's scale, then each group's zero, with no alignment.
//
// kF8_E4M3 and kNVFP4 may have a grouping too, with no zeros. Its scales follow a row's blocks, and
// multiply their values. That of kNVFP4 is one f32 for the whole row.
struct Grouping {
  // A multiple of 8, or the row's length. The last group may be short.
  std::int64_t size = 0;
  DType scale_type = DType::kF16;
  Zeros zeros = Zeros::kNone;

  friend bool operator==(const Grouping&, const Grouping&) = default;
};

// The format and shape of a matrix, or of a stack of experts, in which each output has one row.
struct WeightsInfo {
  Format format = Format::kF32;
  std::int64_t outputs = 0;  // N
  std::int64_t inputs = 0;   // K
  std::int64_t experts = 1;
  Grouping grouping = {};  // A size of zero means none.
  // Zero unless the columns are stored in another order than the inputs, as act-order GPTQ needs.
  // It is then their number, which may include padding. See `WeightsSource::input_order`.
  std::int64_t reordered_columns = 0;

  // The values stored in a row.
  constexpr std::int64_t columns() const {
    return reordered_columns != 0 ? reordered_columns : inputs;
  }
  // Rows are numbered through the whole stack.
  constexpr std::int64_t rows() const { return experts * outputs; }

  friend bool operator==(const WeightsInfo&, const WeightsInfo&) = default;
};

// The bytes of one row of valid weights, before any backend packs them.
NYBBLE_API std::int64_t RowBytes(const WeightsInfo& info);

}  // namespace nybble

#endif  // NYBBLE_FORMAT_H_
