#include "backends/cpu/layout.h"

#include <optional>

#include "base/arithmetic.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble::cpu {

Layout::Layout(const WeightsInfo& info)
    : grouping_(&info.grouping),
      columns_(info.columns()),
      panels_(CeilDiv(info.outputs, kPanelRows)) {
  std::int64_t stored_columns = RoundUp(columns_, kChunkValues);
  std::int64_t bits = 0;
  std::int64_t scale_bytes = 0;
  if (const std::optional<DType> dtype = DenseType(info.format)) {
    stored_columns = columns_;
    bits = std::int64_t{8} * SizeOf(*dtype);
  } else if (IsGrouped(info.format)) {
    bits = GroupedRow(info).bits();
    block_values_ = static_cast<std::uint32_t>(info.grouping.size);
    scale_bytes = SizeOf(info.grouping.scale_type) + ZeroBytes(info.grouping);
  } else {
    blocks::Visit(info.format, [&]<typename Block>(Block) {
      static_assert(Block::kValues % kChunkValues == 0 && kSlabValues % Block::kValues == 0);
      bits = Block::kLowBits + Block::kHighBits;
      block_values_ = Block::kValues;
      scale_bytes = Block::kScaleBytes;
    });
  }
  column_bytes_ = kPanelRows * bits / 8;
  block_scale_bytes_ = kPanelRows * scale_bytes;
  slab_scale_bytes_ = CeilDiv<std::int64_t>(kSlabValues, block_values_) * block_scale_bytes_;
  panel_code_bytes_ = stored_columns * column_bytes_;
  panel_scale_bytes_ = CeilDiv(columns_, block_values_) * block_scale_bytes_;
}

}  // namespace nybble::cpu
