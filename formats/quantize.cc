#include "nybble/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "base/half.h"
#include "base/status.h"
#include "formats/blocks.h"
#include "formats/group_fit.h"
#include "formats/rows.h"

namespace nybble {
namespace {

// Returns the value as it was stored.
float Store(float value, DType dtype, std::uint8_t* bytes) {
  WriteFloat(value, dtype, bytes);
  return ReadFloat(bytes, dtype);
}

// The same, but rounds away from zero, since a scale that falls short clips the largest values.
float StoreAtLeast(float value, DType dtype, std::uint8_t* bytes) {
  const float nearest = Store(value, dtype, bytes);
  if (std::abs(nearest) < std::abs(value) && ++bytes[0] == 0) ++bytes[1];
  return ReadFloat(bytes, dtype);
}

// Zero if the divisor is.
int NearestMultiple(float value, float divisor, int lowest, int highest) {
  return static_cast<int>(Rounder({divisor, 0, lowest, highest}).Level(value));
}

float LargestMagnitude(std::span<const float> values) {
  const auto [least, most] = std::ranges::minmax(values);
  return std::max(-least, most);
}

// Keeps the candidate whose grid fits the values best.
template <typename Choice>
class BestChoice {
 public:
  explicit BestChoice(std::span<const float> values)
      : values_(values), unit_(LargestMagnitude(values)) {}

  void Try(const Choice& choice, const Grid& grid) {
    const float error = SquaredError(values_, grid, unit_);
    if (error < least_) best_ = choice, least_ = error;
  }
  const Choice& best() const { return best_; }

 private:
  std::span<const float> values_;
  float unit_;
  float least_ = std::numeric_limits<float>::infinity();
  Choice best_ = {};
};

template <typename Block>
void WriteSubScales(int group, int scale, int minimum, std::uint8_t* block) {
  if constexpr (Block::kFormat == Format::kQ6_K) {
    block[blocks::ScaleByte<Block>(group)] = static_cast<std::uint8_t>(scale);
  } else if (group < 4) {
    block[4 + group] |= scale;
    block[8 + group] |= minimum;
  } else {
    block[8 + group] = (scale & 15) | (minimum & 15) << 4;
    block[group] |= scale >> 4 << 6;
    block[4 + group] |= minimum >> 4 << 6;
  }
}

// Fits each group alone, and then looks for the nearby multiples of the block's f16 scales.
template <typename Block>
void WriteTwoLevelScales(std::span<const float> values, int lowest, int highest,
                         std::uint8_t* block) {
  constexpr int kGroups = Block::kValues / Block::kGroupValues;
  constexpr int kLeast = Block::kHasOffset ? 0 : -127;
  constexpr int kMost = Block::kHasOffset ? 63 : 127;
  const auto group_values = [&](int group) {
    return values.subspan(group * Block::kGroupValues, Block::kGroupValues);
  };
  std::array<float, kGroups> scales = {};
  std::array<float, kGroups> minima = {};
  for (int group = 0; group < kGroups; ++group) {
    const Grid grid = Block::kHasOffset ? FitScaleAndOffset(group_values(group), highest, true)
                                        : FitScale(group_values(group), lowest, highest);
    scales[group] = grid.scale;
    minima[group] = -grid.offset;
  }
  const float scale_step = StoreAtLeast(LargestMagnitude(scales) / kMost, DType::kF16,
                                        block + blocks::kFieldByte<Block, typename Block::Scale>);
  float minimum_step = 0;
  if constexpr (Block::kHasOffset) {
    minimum_step = StoreAtLeast(LargestMagnitude(minima) / kMost, DType::kF16,
                                block + blocks::kFieldByte<Block, typename Block::Offset>);
  }
  for (int group = 0; group < kGroups; ++group) {
    const int scale = NearestMultiple(scales[group], scale_step, kLeast, kMost);
    const int minimum = NearestMultiple(minima[group], minimum_step, 0, kMost);
    const int slack = Block::kHasOffset ? 1 : 0;
    BestChoice<std::pair<int, int>> choice(group_values(group));
    for (int s = std::max(scale - 1, kLeast); s <= std::min(scale + 1, kMost); ++s) {
      for (int m = std::max(minimum - slack, 0); m <= std::min(minimum + slack, kMost); ++m) {
        choice.Try({s, m}, {scale_step * static_cast<float>(s),
                            -minimum_step * static_cast<float>(m), lowest, highest});
      }
    }
    WriteSubScales<Block>(group, choice.best().first, choice.best().second, block);
  }
}

// The quantizers return false if a scale overflowed. Their output is zero beforehand.
template <typename Block>
bool QuantizeBlock(std::span<const float> values, std::uint8_t* block) {
  constexpr int kLowest = -Block::kZeroCode;
  constexpr int kHighest = (1 << (Block::kLowBits + Block::kHighBits)) - 1 + kLowest;
  if constexpr (Block::kValues == Block::kGroupValues) {
    // ggml's products with Q8_0 negate the codes, so they cannot take -128.
    Store(FitScale(values, std::max(kLowest, -127), kHighest).scale, DType::kF16,
          block + blocks::kFieldByte<Block, typename Block::Scale>);
  } else {
    WriteTwoLevelScales<Block>(values, kLowest, kHighest, block);
  }
  std::uint8_t scales[Block::kScaleBytes] = {};
  blocks::ReadScales<Block>(block, scales);
  for (int group = 0; group < Block::kValues / Block::kGroupValues; ++group) {
    const Grid grid = {Block::ScaleOf(scales, group), Block::OffsetOf(scales, group),
                       std::max(kLowest, -127), kHighest};
    if (!std::isfinite(grid.scale) || !std::isfinite(grid.offset)) return false;
    const Rounder rounder(grid);
    for (int i = group * Block::kGroupValues; i < (group + 1) * Block::kGroupValues; ++i) {
      blocks::WriteCode<Block>(block, i, static_cast<int>(rounder.Level(values[i])) - kLowest);
    }
  }
  return true;
}

template <typename Block>
bool QuantizeBlocks(const WeightsInfo& /*info*/, std::span<const float> values, std::uint8_t* row) {
  for (; !values.empty(); values = values.subspan(Block::kValues), row += Block::kBytes) {
    if (!QuantizeBlock<Block>(values.first(Block::kValues), row)) return false;
  }
  return true;
}

void WriteGroupScale(std::span<const float> values, const Grouping& grouping, int bits,
                     std::uint8_t* scale, std::uint8_t* zero) {
  const int highest = (1 << bits) - 1;
  const int centre = 1 << (bits - 1);
  const DType type = grouping.scale_type;
  if (grouping.zeros == Zeros::kNone) {
    StoreAtLeast(FitScale(values, -centre, highest - centre).scale, type, scale);
  } else if (grouping.zeros == Zeros::kReal) {
    const Grid grid = FitScaleAndOffset(values, highest, /*reach_zero=*/false);
    StoreAtLeast(grid.scale, type, scale);
    Store(grid.offset + grid.scale * static_cast<float>(centre), type, zero);
  } else {
    const auto [least, most] = std::ranges::minmax(values);
    const float levels = static_cast<float>(highest);
    const float span = std::max(most, 0.0F) / levels - std::min(least, 0.0F) / levels;
    BestChoice<std::pair<float, int>> choice(values);
    for (const float overshoot : {0.0F, -1.0F, -0.5F, 0.5F, 1.0F, 1.5F}) {
      const float step = StoreAtLeast(span * (levels / (levels + overshoot)), type, scale);
      if (!std::isfinite(step)) return;
      const int nearest = NearestMultiple(-least, step, 0, highest);
      for (int z = std::max(nearest - 1, 0); z <= nearest; ++z) {
        choice.Try({step, z}, {step, 0, -z, highest - z});
      }
    }
    Store(choice.best().first, type, scale);
    *zero = static_cast<std::uint8_t>(choice.best().second);
  }
}

bool QuantizeGroups(const WeightsInfo& info, std::span<const float> values, std::uint8_t* row) {
  const GroupedRow layout(info);
  for (std::int64_t group = 0; group < layout.groups(); ++group) {
    const std::int64_t first = group * info.grouping.size;
    const std::int64_t end = std::min(first + info.grouping.size, info.inputs);
    WriteGroupScale(values.subspan(first, end - first), info.grouping, layout.bits(),
                    row + layout.ScaleAt(group), row + layout.ZeroAt(group));
    const auto [scale, zero_code, offset] = layout.ReadScale(row, group);
    if (!std::isfinite(scale) || !std::isfinite(offset)) return false;
    const Rounder rounder({scale, offset, -zero_code, (1 << layout.bits()) - 1 - zero_code});
    for (std::int64_t i = first; i < end; ++i) {
      layout.WriteCode(row, i, static_cast<int>(rounder.Level(values[i])) + zero_code);
    }
  }
  return true;
}

using RowQuantizer = bool (*)(const WeightsInfo&, std::span<const float>, std::uint8_t*);

template <Format... kFormats>
RowQuantizer FindAmong(Format format) {
  RowQuantizer found = nullptr;
  ((found = format == kFormats ? QuantizeBlocks<blocks::Block<kFormats>> : found), ...);
  return found;
}

RowQuantizer FindQuantizer(Format format) {
  using enum Format;
  if (IsGrouped(format)) return QuantizeGroups;
  return FindAmong<kQ4_0, kQ5_0, kQ8_0, kQ4_K, kQ5_K, kQ6_K>(format);
}

}  // namespace

absl::StatusOr<WeightsSource> Quantize(std::span<const float> values, const WeightsInfo& info) {
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(info));
  if (std::ssize(values) != info.rows() * info.inputs) {
    return InvalidArgument("%d rows of %d need %d values, but %d were given", info.rows(),
                           info.inputs, info.rows() * info.inputs, values.size());
  }
  if (info.reordered_columns != 0) return InvalidArgument("Quantize does not reorder columns");
  const RowQuantizer quantize_row = FindQuantizer(info.format);
  if (quantize_row == nullptr) {
    return Unimplemented("Quantize does not make %s", FormatName(info.format));
  }
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) return InvalidArgument("value %d is %g", bad - values.begin(), *bad);
  return CatchOutOfMemory([&]() -> absl::StatusOr<WeightsSource> {
    const std::int64_t row_bytes = RowBytes(info);
    std::vector<std::byte> bytes(info.rows() * row_bytes);
    for (std::int64_t row = 0; row < info.rows(); ++row) {
      const std::span<const float> given = values.subspan(row * info.inputs, info.inputs);
      if (!quantize_row(info, given, reinterpret_cast<std::uint8_t*>(&bytes[row * row_bytes]))) {
        return InvalidArgument("row %d holds a value of size %g, too large for the scales of %s",
                               row, LargestMagnitude(given), FormatName(info.format));
      }
    }
    return WeightsSource::Own(info, std::move(bytes));
  });
}

}  // namespace nybble
