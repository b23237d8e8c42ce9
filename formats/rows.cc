#include "formats/rows.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/half.h"
#include "formats/blocks.h"

namespace nybble {

void DecodeRow(const WeightsInfo& info, const std::uint8_t* row, float* values) {
  const std::int64_t columns = info.columns();
  if (const std::optional<DType> dtype = DenseType(info.format)) {
    for (std::int64_t i = 0; i < columns; ++i)
      values[i] = ReadFloat(row + i * SizeOf(*dtype), *dtype);
  } else if (info.format == Format::kF8_E4M3) {
    const GroupedRow layout(info);
    std::transform(row, row + columns, values, E4M3ToFloat);
    for (std::int64_t group = 0; group < layout.groups(); ++group) {
      const float scale = layout.ReadScale(row, group).scale;
      const std::int64_t end = std::min(columns, (group + 1) * info.grouping.size);
      for (std::int64_t i = group * info.grouping.size; i < end; ++i) values[i] *= scale;
    }
  } else if (IsGrouped(info.format)) {
    const GroupedRow layout(info);
    for (std::int64_t group = 0; group < layout.groups(); ++group) {
      const GroupScale scale = layout.ReadScale(row, group);
      const std::int64_t end = std::min(columns, (group + 1) * info.grouping.size);
      for (std::int64_t i = group * info.grouping.size; i < end; ++i) {
        values[i] = scale.Value(layout.ReadCode(row, i));
      }
    }
  } else {
    blocks::Visit(info.format, [&]<typename Block>(Block) {
      const std::int64_t count = columns / Block::kValues;
      const float row_scale =
          info.grouping.size != 0 ? ReadFloat(row + count * Block::kBytes, kRowScaleType) : 1;
      for (std::int64_t i = 0; i < count; ++i) {
        blocks::Decode<Block>(row + i * Block::kBytes, values + i * Block::kValues, row_scale);
      }
    });
  }
}

}  // namespace nybble
