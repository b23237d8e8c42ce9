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
  std::int64_t slab_lines = 0;
  std::int64_t scale_bytes = 0;
  bool has_row_scales = false;
  if (const std::optional<DType> dtype = DenseType(info.format)) {
    stored_columns = columns_;
    slab_lines = std::int64_t{kSlabChunks} * 8 * SizeOf(*dtype);
  } else if (HasGroupedRows(info.format)) {
    slab_lines = std::int64_t{kSlabChunks} * GroupedRow(info).bits();
    if (info.grouping.size != 0) {
      block_values_ = static_cast<std::uint32_t>(info.grouping.size);
      scale_bytes = SizeOf(info.grouping.scale_type) + ZeroBytes(info.grouping);
    }
  } else {
    blocks::Visit(info.format, [&]<typename Block>(Block) {
      static_assert(Block::kValues % kChunkValues == 0 && kSlabValues % Block::kValues == 0);
      slab_lines = kSlabChunks * (Block::kLowBits + Block::kHighBits);
      if constexpr (Block::kHasCodebook) slab_lines = BookLines<Block>::kLines;
      block_values_ = Block::kValues;
      scale_bytes = Block::kScaleBytes;
      has_row_scales = Block::kHasRowScale;
    });
  }
  slab_code_bytes_ = slab_lines * kLineBytes;
  block_scale_bytes_ = kPanelRows * scale_bytes;
  slab_scale_bytes_ = CeilDiv<std::int64_t>(kSlabValues, block_values_) * block_scale_bytes_;
  panel_code_bytes_ = stored_columns * slab_code_bytes_ / kSlabValues;
  panel_scale_bytes_ =
      CeilDiv(columns_, block_values_) * block_scale_bytes_ + (has_row_scales ? kLineBytes : 0);
}

}  // namespace nybble::cpu
