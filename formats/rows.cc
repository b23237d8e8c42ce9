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
      for (std::int64_t i = 0; i < columns / Block::kValues; ++i) {
        blocks::Decode<Block>(row + i * Block::kBytes, values + i * Block::kValues);
      }
    });
  }
}

}  // namespace nybble
