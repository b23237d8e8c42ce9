#include "backends/cpu/book_packing.h"

#include <array>
#include <cstddef>
#include <cstring>

#include "backends/cpu/layout.h"
#include "formats/blocks.h"

namespace nybble::cpu {
namespace {

// One row's part of a slab, which is one block.
template <typename Block>
class BookRow {
  using Lines = BookLines<Block>;
  static constexpr int kEntries = kSlabValues / Lines::kEntryValues;
  static constexpr int kChunkOctets = kChunkValues / 8;
  static constexpr int kFields = Block::kScaleBytes / 2;
  static_assert(Block::kValues == kSlabValues && kFieldBytes<Block> == 2);

 public:
  static void Pack(const std::uint8_t* stored, std::int64_t blocks, int row, std::uint8_t* codes,
                   std::uint8_t* scales) {
    for (std::int64_t block = 0; block < blocks; ++block) {
      BookRow part;
      part.Read(stored + block * Block::kBytes);
      part.ForEachPiece(codes, scales, row, block, [](std::uint8_t* packed, const auto& piece) {
        std::memcpy(packed, &piece, sizeof(piece));
      });
    }
  }

  static void Unpack(const std::uint8_t* codes, const std::uint8_t* scales, int row,
                     std::int64_t blocks, std::uint8_t* stored) {
    for (std::int64_t block = 0; block < blocks; ++block) {
      BookRow part;
      part.ForEachPiece(codes, scales, row, block, [](const std::uint8_t* packed, auto& piece) {
        std::memcpy(&piece, packed, sizeof(piece));
      });
      part.Write(stored + block * Block::kBytes);
    }
  }

 private:
  template <typename Byte, typename Move>
  void ForEachPiece(Byte* codes, Byte* scales, std::ptrdiff_t row, std::int64_t block,
                    const Move& move) {
    for (int line = 0; line < Lines::kLines; ++line) {
      move(codes + (block * Lines::kLines + line) * kLineBytes + 4 * row, words_[line]);
    }
    for (int field = 0; field < kFields; ++field) {
      move(scales + ((block * kFields + field) * kPanelRows + row) * 2, fields_[field]);
    }
  }

  void Read(const std::uint8_t* block) {
    for (int entry = 0; entry < kEntries; ++entry) {
      const int bit = entry / 2 * Lines::kIndexBits;
      const std::uint32_t bits = Block::Low::Read(block, entry) << bit % 16;
      words_[bit / 16] |= (bits & 0xFFFF) << entry % 2 * 16;
      words_[bit / 16 + 1] |= bits >> 16 << entry % 2 * 16;
    }
    if constexpr (Block::kHighBits != 0) {
      const auto to_bytes = [](std::uint32_t nibble) { return nibble * 0x204081 & 0x01010101; };
      for (int octet = 0; octet < kSlabValues / 8; ++octet) {
        const int signs = Block::High::Read(block, octet);
        SignsOf(octet) |= (to_bytes(signs & 15) | to_bytes(signs >> 4) << 1) << QuadOf(octet);
      }
    }
    blocks::ReadScales<Block>(block, reinterpret_cast<std::uint8_t*>(fields_.data()));
  }

  void Write(std::uint8_t* block) {
    for (int entry = 0; entry < kEntries; ++entry) {
      const int bit = entry / 2 * Lines::kIndexBits;
      const auto half = [&](int line) { return words_[line] >> entry % 2 * 16 & 0xFFFF; };
      const std::uint32_t bits = (half(bit / 16) | half(bit / 16 + 1) << 16) >> bit % 16;
      Block::Low::Write(block, entry, bits & ((1 << Lines::kIndexBits) - 1));
    }
    if constexpr (Block::kHighBits != 0) {
      const auto to_nibble = [](std::uint32_t bytes) {
        return (bytes & 0x01010101) * 0x01020408 >> 24;
      };
      for (int octet = 0; octet < kSlabValues / 8; ++octet) {
        const std::uint32_t bytes = SignsOf(octet) >> QuadOf(octet);
        Block::High::Write(block, octet, to_nibble(bytes) | to_nibble(bytes >> 1) << 4);
      }
    }
    blocks::WriteScales<Block>(reinterpret_cast<const std::uint8_t*>(fields_.data()), block);
  }

  std::uint32_t& SignsOf(int octet) { return words_[Lines::kIndexLines + octet / kChunkOctets]; }
  static int QuadOf(int octet) { return octet % kChunkOctets * 2; }

  std::array<std::uint32_t, Lines::kLines + 1> words_ = {};  // The last index may touch one more.
  std::array<std::uint16_t, kFields> fields_ = {};
};

}  // namespace

std::optional<BookPacking> BookPackingOf(Format format) {
  std::optional<BookPacking> packing;
  blocks::Visit(format, [&]<typename Block>(Block) {
    if constexpr (Block::kHasCodebook) packing = {BookRow<Block>::Pack, BookRow<Block>::Unpack};
  });
  return packing;
}

}  // namespace nybble::cpu
