#include "nybble/format.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble {
namespace {

constexpr int CountBlockFormats() {
  int count = 0;
  blocks::ForEach([&](auto /*block*/) { ++count; });
  return count;
}

constexpr auto kNames = [] {
  std::array<std::pair<Format, std::string_view>, CountBlockFormats() + 6> names = {
      {{Format::kF32, "F32"}, {Format::kF16, "F16"}, {Format::kBF16, "BF16"}}};
  int next = 3;
  blocks::ForEach([&]<typename Block>(Block) { names[next++] = {Block::kFormat, Block::kName}; });
  names[next++] = {Format::kF8_E4M3, "F8_E4M3"};
  names[next++] = {Format::kInt4, "INT4"};
  names[next] = {Format::kInt8, "INT8"};
  return names;
}();

constexpr auto kFormats = [] {
  std::array<Format, kNames.size()> formats = {};
  std::ranges::transform(kNames, formats.begin(), [](const auto& entry) { return entry.first; });
  return formats;
}();

}  // namespace

std::span<const Format> AllFormats() { return kFormats; }

std::string_view FormatName(Format format) {
  for (const auto& [known, name] : kNames) {
    if (known == format) return name;
  }
  return "unknown";
}

std::optional<Format> ParseFormat(std::string_view name) {
  const auto upper = [](char letter) { return absl::ascii_toupper(letter); };
  for (const auto& [format, known] : kNames) {
    if (std::ranges::equal(known, name, {}, {}, upper)) return format;
  }
  return std::nullopt;
}

std::optional<BlockSize> BlockSizeOf(Format format) {
  if (const std::optional<DType> dtype = DenseType(format)) return BlockSize{1, SizeOf(*dtype)};
  if (format == Format::kF8_E4M3) return BlockSize{1, 1};
  std::optional<BlockSize> size;
  blocks::Visit(format, [&]<typename Block>(Block) { size = {Block::kValues, Block::kBytes}; });
  return size;
}

std::int64_t RowBytes(const WeightsInfo& info) {
  const bool has_groups = info.grouping.size > 0;
  if (has_groups && HasGroupedRows(info.format)) return GroupedRow(info).bytes();
  const std::optional<BlockSize> block = BlockSizeOf(info.format);
  if (!block) return 0;
  return info.columns() / block->values * block->bytes + (has_groups ? SizeOf(kRowScaleType) : 0);
}

}  // namespace nybble
