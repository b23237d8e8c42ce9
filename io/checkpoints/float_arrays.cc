#include "io/checkpoints/float_arrays.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/status.h"
#include "formats/blocks.h"

namespace nybble {
namespace {

using Bytes = std::vector<std::uint8_t>;

absl::Status ReadInto(const ByteRange& range, std::int64_t first, std::int64_t count,
                      std::int64_t size, Bytes& bytes) {
  bytes.resize(count * size);
  return range.Read(first * size, std::as_writable_bytes(std::span(bytes)));
}

// A group's first half goes to the low nibbles of its bytes, and its second to the high ones.
template <typename Block>
void JoinBlocks(const std::uint8_t* codes, const std::uint8_t* scales, std::int64_t inputs,
                std::uint8_t* row) {
  constexpr int kHalf = Block::kGroupValues / 2;
  static_assert(Block::Low::Of(kHalf).byte == Block::kScaleBytes);
  for (std::int64_t block = 0; block < inputs / Block::kValues; ++block) {
    row = std::copy_n(scales + block * Block::kScaleBytes, Block::kScaleBytes, row);
    for (int group = 0; group < Block::kValues / Block::kGroupValues; ++group, codes += kHalf) {
      for (int i = 0; i < kHalf / 2; ++i) {
        const int first = codes[i];
        const int second = codes[kHalf / 2 + i];
        *row++ = (first & 15) | (second & 15) << 4;
        *row++ = first >> 4 | (second & 0xF0);
      }
    }
  }
}

class RowJoiner {
 public:
  explicit RowJoiner(const FloatArrays& arrays) : arrays_(arrays) {}

  absl::Status Read(std::int64_t first_row, std::span<std::byte> bytes) {
    constexpr std::int64_t kBatchBytes = 1 << 20;
    auto* to = reinterpret_cast<std::uint8_t*>(bytes.data());
    const std::int64_t end = first_row + std::ssize(bytes) / row_bytes_;
    for (std::int64_t row = first_row; row < end;) {
      const std::int64_t count = std::min(CeilDiv(kBatchBytes, row_bytes_), end - row);
      NYBBLE_RETURN_IF_ERROR(ReadBlocks(row, count, to));
      if (row_bytes_ != block_bytes_) NYBBLE_RETURN_IF_ERROR(ReadScales(row, count, to));
      row += count;
      to += count * row_bytes_;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status ReadBlocks(std::int64_t first, std::int64_t count, std::uint8_t* to) {
    const std::int64_t scale_bytes = arrays_.block_scales.size() / info_.rows();
    const std::int64_t code_bytes = block_bytes_ - scale_bytes;
    NYBBLE_RETURN_IF_ERROR(ReadInto(arrays_.codes, first, count, code_bytes, codes_));
    if (scale_bytes != 0) {
      NYBBLE_RETURN_IF_ERROR(ReadInto(arrays_.block_scales, first, count, scale_bytes, scales_));
      // A block of NVFP4 would take these for other numbers.
      const auto is_unheld = [](std::uint8_t byte) { return byte >= 0x7F && byte != 0x80; };
      if (info_.format == Format::kNVFP4 && std::ranges::any_of(scales_, is_unheld)) {
        return DataLoss("a scale of its blocks is negative or NaN");
      }
    }
    const auto join = info_.format == Format::kNVFP4 ? JoinBlocks<blocks::Block<Format::kNVFP4>>
                                                     : JoinBlocks<blocks::Block<Format::kMXFP4>>;
    for (std::int64_t row = 0; row < count; ++row, to += row_bytes_) {
      if (scale_bytes == 0) {
        std::copy_n(&codes_[row * code_bytes], code_bytes, to);
      } else {
        join(&codes_[row * code_bytes], &scales_[row * scale_bytes], info_.inputs, to);
      }
    }
    return absl::OkStatus();
  }

  std::int64_t LineOf(std::int64_t row) const {
    const ScaleLines& lines = arrays_.scales;
    return row / info_.outputs * lines.lines_per_expert +
           (lines.rows_per_line != 0 ? row % info_.outputs / lines.rows_per_line : 0);
  }

  absl::Status ReadScales(std::int64_t first, std::int64_t count, std::uint8_t* to) {
    const ScaleLines& lines = arrays_.scales;
    const std::int64_t size = (row_bytes_ - block_bytes_) / (lines.are_exponents ? 2 : 1);
    const std::int64_t first_line = LineOf(first);
    NYBBLE_RETURN_IF_ERROR(ReadInto(lines.data, first_line,
                                    LineOf(first + count - 1) - first_line + 1, size, scales_));
    for (std::int64_t row = 0; row < count; ++row) {
      const std::uint8_t* line = &scales_[(LineOf(first + row) - first_line) * size];
      std::uint8_t* scales = to + row * row_bytes_ + block_bytes_;
      if (lines.are_divisors) {
        WriteFloat(1 / ReadFloat(line, DType::kF32), DType::kF32, scales);
      } else if (lines.are_exponents) {
        for (int i = 0; i < size; ++i, scales += 2) {
          WriteFloat(2 * blocks::PowerOfTwoAt<0>::Read(line + i, 0), DType::kBF16, scales);
        }
      } else {
        std::copy_n(line, size, scales);
      }
    }
    return absl::OkStatus();
  }

  const FloatArrays& arrays_;
  const WeightsInfo& info_ = arrays_.info;
  const std::int64_t row_bytes_ = RowBytes(info_);
  const std::int64_t block_bytes_ = RowBytes({.format = info_.format, .inputs = info_.inputs});
  Bytes codes_;
  Bytes scales_;
};

}  // namespace

absl::StatusOr<WeightsSource> Transcode(const FloatArrays& arrays) {
  return WeightsSource::FromReader(arrays.info,
                                   [arrays](std::int64_t first_row, std::span<std::byte> bytes) {
                                     return RowJoiner(arrays).Read(first_row, bytes);
                                   });
}

}  // namespace nybble
