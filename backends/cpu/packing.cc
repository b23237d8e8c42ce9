#include "backends/cpu/packing.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <vector>

#include "backends/cpu/book_packing.h"
#include "backends/cpu/layout.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

using Word = std::uint32_t;
constexpr int kWordBits = 32;

// Rows are read in batches of about this size, and then packed on all the threads.
constexpr std::int64_t kBatchBytes = std::int64_t{8} << 20;

// Bits that keep their distances from each other on the way from a row to a packed word.
struct Move {
  int row_byte;  // Where a word of the row starts, from the start of the block.
  int row_shift;
  int line;
  int line_shift;
  Word mask;
};

// Adds one bit field of value `i`, joining it to an earlier move if it can.
void AddMove(blocks::BitPosition from, int i, int bits, int first_line, int chunk_lines,
             std::vector<Move>& moves) {
  const QuadPosition quad = FindQuad(i % kChunkValues / kQuadValues, bits, first_line);
  const int line = i / kChunkValues * chunk_lines + quad.line;
  const int line_shift = 8 * (i % kQuadValues) + quad.shift;
  const Word mask = (Word{1} << bits) - 1;
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
    const int distance = line_shift - move->line_shift;
    const int row_shift = 8 * (from.byte - move->row_byte) + from.shift;
    if (move->line == line && distance > 0 && row_shift - move->row_shift == distance &&
        row_shift + bits <= kWordBits) {
      move->mask |= mask << distance;
      return;
    }
  }
  moves.push_back({from.byte, from.shift, line, line_shift, mask});
}

// The moves for the first `values` codes of a grouped row.
std::vector<Move> GroupedMoves(int bits, int values) {
  std::vector<Move> moves;
  for (int i = 0; i < values; ++i) {
    AddMove({i * bits / 8, i * bits % 8}, i, bits, 0, bits, moves);
  }
  return moves;
}

Word LoadWord(const std::uint8_t* bytes) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

void OrWord(Word bits, std::uint8_t* bytes) {
  bits |= LoadWord(bytes);
  std::memcpy(bytes, &bits, sizeof(bits));
}

// The two directions. Each has a panel's rows, followed by a word of padding, and its packed codes
// and scales. What it writes is zero beforehand.
struct Packer {
  const std::uint8_t* rows;
  std::int64_t row_bytes;
  std::uint8_t* codes;
  std::uint8_t* scales;

  void Transfer(Move move, std::int64_t row_at, std::int64_t line) const {
    const std::uint8_t* from = rows + row_at + move.row_byte;
    std::uint8_t* to = codes + (line + move.line) * kLineBytes;
    Word words[kPanelRows];
    for (int row = 0; row < kPanelRows; ++row) words[row] = LoadWord(from + row * row_bytes);
    for (int row = 0; row < kPanelRows; ++row) {
      OrWord((words[row] >> move.row_shift & move.mask) << move.line_shift,
             to + row * sizeof(Word));
    }
  }
  template <int kBytes>
  void Transfer(std::int64_t row_at, std::uint8_t* field) const {
    for (std::int64_t row = 0; row < kPanelRows; ++row) {
      std::memcpy(field + row * kBytes, rows + row * row_bytes + row_at, kBytes);
    }
  }
  void Transfer(const BookPacking& book, std::int64_t blocks) const {
    for (int row = 0; row < kPanelRows; ++row) {
      book.pack(rows + row * row_bytes, blocks, row, codes, scales);
    }
  }
  void FillWithOnes() const {
    for (int row = 0; row < kPanelRows; ++row) {
      WriteFloat(1, kRowScaleType, scales + row * sizeof(float));
    }
  }
};

struct Unpacker {
  std::uint8_t* rows;
  std::int64_t row_bytes;
  const std::uint8_t* codes;
  const std::uint8_t* scales;

  void Transfer(Move move, std::int64_t row_at, std::int64_t line) const {
    for (int row = 0; row < kPanelRows; ++row) {
      const Word word = LoadWord(codes + (line + move.line) * kLineBytes + row * sizeof(Word));
      OrWord((word >> move.line_shift & move.mask) << move.row_shift,
             rows + row * row_bytes + row_at + move.row_byte);
    }
  }
  template <int kBytes>
  void Transfer(std::int64_t row_at, const std::uint8_t* field) const {
    for (std::int64_t row = 0; row < kPanelRows; ++row) {
      std::memcpy(rows + row * row_bytes + row_at, field + row * kBytes, kBytes);
    }
  }
  void Transfer(const BookPacking& book, std::int64_t blocks) const {
    for (int row = 0; row < kPanelRows; ++row) {
      book.unpack(codes, scales, row, blocks, rows + row * row_bytes);
    }
  }
  void FillWithOnes() const {}
};

// Pairs every bit of a panel's rows with its packed place, for either direction.
class PanelMap {
 public:
  explicit PanelMap(const WeightsInfo& info) : info_(info) {
    if (IsGrouped(info.format)) {
      const GroupedRow row(info);
      const std::int64_t stored_codes = row.ScaleAt(0) * 8 / row.bits();
      blocks_ = stored_codes / kChunkValues;
      block_bytes_ = kChunkValues * row.bits() / 8;
      block_lines_ = row.bits();
      moves_ = GroupedMoves(row.bits(), kChunkValues);
      last_moves_ = GroupedMoves(row.bits(), static_cast<int>(stored_codes % kChunkValues));
    }
    blocks::Visit(info.format, [&]<typename Block>(Block) {
      blocks_ = info.columns() / Block::kValues;
      if constexpr (!Block::kHasCodebook) MapBlock<Block>();
    });
  }

  template <typename Direction>
  void Transfer(Direction panel) const {
    const auto transfer_field = [&](std::int64_t row_at, int bytes, auto*& field) {
      if (bytes == 1) panel.template Transfer<1>(row_at, field);
      if (bytes == 2) panel.template Transfer<2>(row_at, field);
      if (bytes == 4) panel.template Transfer<4>(row_at, field);
      field += bytes * kPanelRows;
    };
    if (book_) return panel.Transfer(*book_, blocks_);
    if (const std::optional<BlockSize> size = BlockSizeOf(info_.format);
        size && size->values == 1) {
      for (std::int64_t column = 0; column < info_.columns(); ++column) {
        transfer_field(column * size->bytes, size->bytes, panel.codes);
      }
    }
    for (std::int64_t block = 0; block <= blocks_; ++block) {
      for (const Move& move : block < blocks_ ? moves_ : last_moves_) {
        panel.Transfer(move, block * block_bytes_, block * block_lines_);
      }
      if (block == blocks_) break;
      for (const int at : fields_) {
        transfer_field(block * block_bytes_ + at, field_bytes_, panel.scales);
      }
    }
    if (has_row_scales_) {
      if (info_.grouping.size == 0) return panel.FillWithOnes();
      transfer_field(blocks_ * block_bytes_, SizeOf(kRowScaleType), panel.scales);
    }
    if (!HasGroupedRows(info_.format)) return;
    const GroupedRow row(info_);
    for (std::int64_t group = 0; group < row.groups(); ++group) {
      transfer_field(row.ScaleAt(group), SizeOf(info_.grouping.scale_type), panel.scales);
      transfer_field(row.ZeroAt(group), ZeroBytes(info_.grouping), panel.scales);
    }
  }

 private:
  template <typename Block>
  void MapBlock() {
    constexpr int kBits = Block::kLowBits + Block::kHighBits;
    has_row_scales_ = Block::kHasRowScale;
    block_bytes_ = Block::kBytes;
    block_lines_ = Block::kValues / kChunkValues * kBits;
    for (int i = 0; i < Block::kValues; ++i) {
      AddMove(Block::Low::Of(i), i, Block::kLowBits, 0, kBits, moves_);
      if constexpr (Block::kHighBits != 0) {
        AddMove(Block::High::Of(i), i, Block::kHighBits, Block::kLowBits, kBits, moves_);
      }
    }
    field_bytes_ = kFieldBytes<Block>;
    for (int i = 0; i < Block::kScaleBytes; i += field_bytes_) {
      fields_.push_back(blocks::ScaleByte<Block>(i));
    }
  }

  const WeightsInfo& info_;
  const std::optional<BookPacking> book_ = BookPackingOf(info_.format);
  bool has_row_scales_ = false;
  // For a grouped format a block is a chunk of codes, and a shorter one may follow the last.
  std::int64_t blocks_ = 0;
  int block_bytes_ = 0;
  int block_lines_ = 0;
  std::vector<Move> moves_;
  std::vector<Move> last_moves_;
  int field_bytes_ = 0;
  std::vector<int> fields_;
};

}  // namespace

absl::Status PackExperts(const WeightsSource& source, std::byte* experts, std::int64_t expert_bytes,
                         ThreadPool& threads) {
  const WeightsInfo& info = source.info();
  const Layout layout(info);
  const PanelMap map(info);
  const std::int64_t row_bytes = RowBytes(info);
  const std::int64_t panel_bytes = kPanelRows * row_bytes;
  const std::int64_t batch = std::min(CeilDiv(kBatchBytes, panel_bytes), layout.panels());
  std::vector<std::uint8_t> rows(batch * panel_bytes + sizeof(Word));

  for (std::int64_t expert = 0; expert < info.experts; ++expert) {
    auto* packed = reinterpret_cast<std::uint8_t*>(experts + expert * expert_bytes);
    std::fill(packed + layout.bytes(), packed + expert_bytes, 0);
    for (std::int64_t first = 0; first < layout.panels(); first += batch) {
      const std::int64_t count = std::min(batch * kPanelRows, info.outputs - first * kPanelRows);
      const std::span<std::uint8_t> filled = std::span(rows).first(count * row_bytes);
      NYBBLE_RETURN_IF_ERROR(source.ReadRows(expert * info.outputs + first * kPanelRows,
                                             std::as_writable_bytes(filled)));
      std::fill(rows.begin() + std::ssize(filled), rows.end(), 0);
      threads.ForEach(CeilDiv(count, kPanelRows), panel_bytes, [&](std::int64_t i) {
        std::uint8_t* codes = packed + layout.CodesAt(first + i);
        std::fill_n(codes, layout.CodesAt(1), 0);
        map.Transfer(
            Packer{&rows[i * panel_bytes], row_bytes, codes, packed + layout.ScalesAt(first + i)});
      });
    }
  }
  return absl::OkStatus();
}

void UnpackExperts(const Weights::Storage& weights, std::span<std::byte> rows) {
  const WeightsInfo& info = weights.info;
  const Layout layout(info);
  const PanelMap map(info);
  const std::int64_t row_bytes = RowBytes(info);
  std::vector<std::uint8_t> panel_rows(kPanelRows * row_bytes + sizeof(Word));
  for (std::int64_t expert = 0; expert < info.experts; ++expert) {
    const std::uint8_t* packed = ExpertBytes(weights, expert);
    for (std::int64_t panel = 0; panel < layout.panels(); ++panel) {
      std::ranges::fill(panel_rows, 0);
      map.Transfer(Unpacker{panel_rows.data(), row_bytes, packed + layout.CodesAt(panel),
                            packed + layout.ScalesAt(panel)});
      const std::int64_t first = panel * kPanelRows;
      std::memcpy(&rows[(expert * info.outputs + first) * row_bytes], panel_rows.data(),
                  std::min<std::int64_t>(kPanelRows, info.outputs - first) * row_bytes);
    }
  }
}

}  // namespace nybble::cpu
