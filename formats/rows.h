// Stored rows of the formats that have no blocks, and the reference decoder for any row.

#ifndef NYBBLE_FORMATS_ROWS_H_
#define NYBBLE_FORMATS_ROWS_H_

#include <cstdint>
#include <optional>

#include "base/arithmetic.h"
#include "base/half.h"
#include "nybble/dtype.h"
#include "nybble/format.h"

namespace nybble {

// The element type of an unquantized format.
constexpr std::optional<DType> DenseType(Format format) {
  if (format == Format::kF32) return DType::kF32;
  if (format == Format::kF16) return DType::kF16;
  if (format == Format::kBF16) return DType::kBF16;
  return std::nullopt;
}

// Whether a row is its codes in order and then its groups' scales, as `GroupedRow` describes.
constexpr bool HasGroupedRows(Format format) {
  return IsGrouped(format) || format == Format::kF8_E4M3;
}

// What follows the blocks of a format that takes a row scale, if the weights have a grouping.
inline constexpr DType kRowScaleType = DType::kF32;

constexpr int ZeroBytes(const Grouping& grouping) {
  if (grouping.zeros == Zeros::kNone) return 0;
  return grouping.zeros == Zeros::kInteger ? 1 : SizeOf(grouping.scale_type);
}

// A group's weights are scale * (code - zero_code) + offset.
struct GroupScale {
  float scale;
  int zero_code;
  float offset;

  constexpr float Value(int code) const {
    return scale * static_cast<float>(code - zero_code) + offset;
  }
};

constexpr GroupScale ReadGroupScale(const Grouping& grouping, int bits, const std::uint8_t* scale,
                                    const std::uint8_t* zero) {
  return {.scale = ReadFloat(scale, grouping.scale_type),
          .zero_code = grouping.zeros == Zeros::kInteger ? *zero : 1 << (bits - 1),
          .offset = grouping.zeros == Zeros::kReal ? ReadFloat(zero, grouping.scale_type) : 0};
}

// Where things lie in a row of kInt4, kInt8 or kF8_E4M3. The last may have no groups.
class GroupedRow {
 public:
  constexpr explicit GroupedRow(const WeightsInfo& info)
      : grouping_(info.grouping),
        bits_(info.format == Format::kInt4 ? 4 : 8),
        groups_(info.grouping.size > 0 ? CeilDiv(info.columns(), info.grouping.size) : 0),
        code_bytes_(CeilDiv(info.columns() * bits_, 8)) {}

  constexpr int bits() const { return bits_; }
  constexpr std::int64_t groups() const { return groups_; }
  constexpr std::int64_t bytes() const { return ZeroAt(groups_); }

  constexpr std::int64_t ScaleAt(std::int64_t group) const {
    return code_bytes_ + group * SizeOf(grouping_.scale_type);
  }
  constexpr std::int64_t ZeroAt(std::int64_t group) const {
    return ScaleAt(groups_) + group * ZeroBytes(grouping_);
  }
  constexpr GroupScale ReadScale(const std::uint8_t* row, std::int64_t group) const {
    return ReadGroupScale(grouping_, bits_, row + ScaleAt(group), row + ZeroAt(group));
  }
  constexpr int ReadCode(const std::uint8_t* row, std::int64_t column) const {
    return bits_ == 8 ? row[column] : row[column / 2] >> (4 * (column % 2)) & 15;
  }
  // The code's bits in `row` must be zero beforehand.
  constexpr void WriteCode(std::uint8_t* row, std::int64_t column, int code) const {
    row[column * bits_ / 8] |= code << (column * bits_ % 8);
  }

 private:
  Grouping grouping_;
  int bits_;
  std::int64_t groups_;
  std::int64_t code_bytes_;
};

// Decodes one stored row into `info.columns()` values, in stored order.
void DecodeRow(const WeightsInfo& info, const std::uint8_t* row, float* values);

}  // namespace nybble

#endif  // NYBBLE_FORMATS_ROWS_H_
