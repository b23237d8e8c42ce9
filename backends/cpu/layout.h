// The packed layout, which every instruction set shares.
//
// Sixteen rows make a panel, and everything in a panel is interleaved by row, so that lane r of a
// vector belongs to row r and no kernel ever sums across lanes. An expert is the codes of all its
// panels and then their scales: two streams that a product reads from front to back.
//
//   codes    For each chunk of 32 columns, one line for each bit of a code. A line has a
//            32-bit word for each row. Byte b of a word holds bits of column 4q + b, for several
//            quads q.
//   scales   For each block or group, its fields as the file stores them, each for all the rows.
//
// The codes of dense weights and of E4M3 are, for each column, the rows' values. Row scales follow
// a panel's other scales, and are one where the source has none. `BookLines` describes the codes of
// a format with a codebook.

#ifndef NYBBLE_BACKENDS_CPU_LAYOUT_H_
#define NYBBLE_BACKENDS_CPU_LAYOUT_H_

#include <algorithm>
#include <cstdint>

#include "nybble/format.h"

namespace nybble::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kQuadValues = 4;    // What a lane's dot product instruction takes.
inline constexpr int kChunkValues = 32;  // What a scale of the activations covers.
inline constexpr int kSlabValues = 256;  // What a kernel takes at a time. It fits the first cache.
inline constexpr int kChunkQuads = kChunkValues / kQuadValues;
inline constexpr int kSlabChunks = kSlabValues / kChunkValues;
inline constexpr int kLineBytes = kPanelRows * kQuadValues;

// Where a chunk keeps `bits` bits of a quad's codes. A code's low bits have the first lines, and
// its high bits, if the format stores them apart, have the rest.
struct QuadPosition {
  int line;
  int shift;
};
constexpr QuadPosition FindQuad(int quad, int bits, int first_line) {
  return {.line = first_line + quad * bits / 8, .shift = quad * bits % 8};
}

// A slab of a format with a codebook is lines of indices, then a line of signs for each chunk. A
// row's words hold two strings of indices: the even ones in their low halves, and the odd ones in
// their high halves.
template <typename Block>
struct BookLines {
  static constexpr int kEntryValues = Block::Low::Book::kEntryValues;
  static constexpr int kIndexBits = Block::Low::kIndexBits;
  static constexpr int kIndexLines = kSlabValues / kEntryValues * kIndexBits / 32;
  static constexpr int kLines = kIndexLines + Block::kHighBits * kSlabChunks;
};

// A block's scale bytes are interleaved in fields of this many, which keeps each f16 whole.
template <typename Block>
inline constexpr int kFieldBytes = Block::HasF16Fields() ? 2 : 1;

// Up to `kSlabValues` columns of one panel.
struct PackedSlab {
  const std::uint8_t* codes = nullptr;
  const std::uint8_t* scales = nullptr;  // Of the block or group that holds the first column.
  const std::uint8_t* row_scales = nullptr;
  int columns = 0;
  int columns_before = 0;  // In that group.
  const Grouping* grouping = nullptr;
};

// Addresses within the packed bytes of one expert.
class Layout {
 public:
  // `info` is valid, and outlives the layout.
  explicit Layout(const WeightsInfo& info);

  std::int64_t panels() const { return panels_; }
  std::int64_t bytes() const { return ScalesAt(panels_); }
  std::int64_t slab_code_bytes() const { return slab_code_bytes_; }
  std::int64_t slab_scale_bytes() const { return slab_scale_bytes_; }
  std::int64_t CodesAt(std::int64_t panel) const { return panel * panel_code_bytes_; }
  std::int64_t ScalesAt(std::int64_t panel) const {
    return CodesAt(panels_) + panel * panel_scale_bytes_;
  }

  PackedSlab Slab(const std::uint8_t* expert, std::int64_t panel, std::int64_t slab) const {
    const auto column = static_cast<std::uint32_t>(slab * kSlabValues);
    return {.codes = expert + CodesAt(panel) + slab * slab_code_bytes_,
            .scales = expert + ScalesAt(panel) + column / block_values_ * block_scale_bytes_,
            .row_scales = expert + ScalesAt(panel + 1) - kLineBytes,
            .columns = static_cast<int>(std::min<std::int64_t>(kSlabValues, columns_ - column)),
            .columns_before = static_cast<int>(column % block_values_),
            .grouping = grouping_};
  }

 private:
  const Grouping* grouping_;
  std::int64_t columns_;
  std::int64_t panels_;
  std::uint32_t block_values_ = kSlabValues;
  // These cover all the rows of a panel.
  std::int64_t slab_code_bytes_ = 0;
  std::int64_t block_scale_bytes_ = 0;
  std::int64_t slab_scale_bytes_ = 0;
  std::int64_t panel_code_bytes_ = 0;
  std::int64_t panel_scale_bytes_ = 0;
};

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_LAYOUT_H_
