// Loading a model waits for these loops. They work on the same word of many outputs at once, which
// compilers turn into vector code, and turn a block of such words into rows at the end.

#include "io/checkpoints/code_tiles.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/arithmetic.h"

namespace nybble {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kBlockWords = 16;  // A cache line of each row.

// Lines lie a page or more apart, where processors do not fetch ahead by themselves.
void PrefetchLine(const Strip& codes, std::int64_t line, int bytes) {
  const std::uint8_t* start = codes.data + line * codes.line_stride;
  for (int at = 0; at < bytes; at += 64) __builtin_prefetch(start + at);
  __builtin_prefetch(start + bytes - 1);
}

bool HasOutputsInWords(Packing packing) {
  return packing == Packing::kAwq || packing == Packing::kWeightOnly;
}

// Lines `first_input` onwards hold words of 32 / kBits outputs. Transposing each square of fields
// gives words of as many inputs, and the outputs at one position of the words end up side by side.
template <int kBits>
void TransposeFields(const Tile& tile, std::int64_t first_input, std::int64_t inputs,
                     std::uint32_t flip, std::uint32_t* lanes) {
  constexpr int kFields = 32 / kBits;
  constexpr int kWords = kTileOutputs / kFields;
  constexpr std::size_t kLineBytes = sizeof(std::uint32_t) * kWords;
  std::uint32_t words[kFields][kWords];
  for (int i = 0; i < kFields; ++i) {
    const bool exists = first_input + i < inputs;
    const std::uint8_t* line =
        tile.codes.data + (exists ? first_input + i : 0) * tile.codes.line_stride;
    if (exists && tile.outputs == kTileOutputs) {
      PrefetchLine(tile.codes, std::min(first_input + i + 32, inputs - 1), kLineBytes);
      std::memcpy(words[i], line, kLineBytes);
    } else {
      std::fill_n(words[i], kWords, flip);
      if (exists) std::memcpy(words[i], line, tile.outputs * kBits / 8);
    }
  }
#pragma GCC unroll 4
  for (int distance = kFields / 2; distance > 0; distance /= 2) {
    const int shift = distance * kBits;
    const std::uint32_t low_fields = 0xFFFFFFFFU / ((1U << shift) + 1);
#pragma GCC unroll 8
    for (int i = 0; i < kFields; ++i) {
      if ((i & distance) != 0) continue;
      for (int w = 0; w < kWords; ++w) {
        const std::uint32_t change = (words[i][w] >> shift ^ words[i + distance][w]) & low_fields;
        words[i + distance][w] ^= change;
        words[i][w] ^= change << shift;
      }
    }
  }
  for (int i = 0; i < kFields; ++i) {
    for (int w = 0; w < kWords; ++w) lanes[i * kWords + w] = words[i][w] ^ flip;
  }
}

}  // namespace

CodeRearranger::CodeRearranger(const GroupedArrays& arrays,
                               std::span<const std::int32_t> input_order, int bias)
    : packing_(arrays.packing),
      shape_(arrays.shape),
      awq_(arrays.awq),
      input_order_(input_order),
      bias_(bias),
      stored_bits_(shape_.bits <= 4 ? 4 : 8),
      columns_(input_order.empty() ? shape_.inputs : std::ssize(input_order)),
      source_words_(CeilDiv(shape_.inputs * shape_.bits, 32)),
      whole_tile_(!input_order.empty() || shape_.bits != stored_bits_ ? source_words_ : 0) {}

int CodeRearranger::LaneOf(int output) const {
  if (!HasOutputsInWords(packing_)) return output;
  const int fields = 32 / shape_.bits;
  const int position = packing_ == Packing::kAwq ? awq_.PositionOf(output) : output % fields;
  return position * (kTileOutputs / fields) + output / fields;
}

void CodeRearranger::Write(const Tile& tile) {
  const bool in_rows =
      packing_ == Packing::kCompressedTensors || packing_ == Packing::kWeightOnlyTransposed;
  if (in_rows && whole_tile_.empty()) return WriteRows(tile);

  for (std::int64_t word = 0; word < std::ssize(whole_tile_); ++word) {
    Load(tile, word, whole_tile_[word]);
  }
  int lane_of[kTileOutputs] = {};
  for (int n = 0; n < tile.outputs; ++n) lane_of[n] = LaneOf(n);
  const std::int64_t code_bytes = CeilDiv(columns_ * stored_bits_, 8);
  Lanes block[kBlockWords] = {};
  for (std::int64_t at = 0; at < code_bytes; at += 4 * kBlockWords) {
    const std::int64_t bytes = std::min<std::int64_t>(4 * kBlockWords, code_bytes - at);
    for (int i = 0; i < CeilDiv(bytes, 4); ++i) {
      if (whole_tile_.empty()) {
        Load(tile, at / 4 + i, block[i]);
      } else {
        Regroup(HasOutputsInWords(packing_) ? kTileOutputs : tile.outputs, at / 4 + i, block[i]);
      }
    }
    std::uint8_t* row = tile.rows + at;
    for (int n = tile.first_wanted; n < tile.end_wanted; ++n, row += tile.row_bytes) {
      const int lane = lane_of[n];
      if (bytes == 4 * kBlockWords) {
        for (int i = 0; i < kBlockWords; ++i) std::memcpy(row + 4 * i, &block[i].of[lane], 4);
      } else {
        for (int i = 0; i < bytes; ++i) row[i] = block[i / 4].of[lane] >> (8 * (i % 4));
      }
    }
  }
}

void CodeRearranger::WriteRows(const Tile& tile) const {
  const std::int64_t inputs = shape_.inputs;
  std::uint8_t* row = tile.rows;
  for (int n = tile.first_wanted; n < tile.end_wanted; ++n, row += tile.row_bytes) {
    if (packing_ == Packing::kCompressedTensors) {
      std::memcpy(row, tile.codes.data + 4 * source_words_ * n, CeilDiv(inputs * shape_.bits, 8));
    } else if (shape_.bits == 8) {
      const std::uint8_t* codes = tile.codes.data + inputs * n;
      for (std::int64_t k = 0; k < inputs; ++k) row[k] = codes[k] ^ 0x80;
    } else {
      const std::uint8_t* pairs = tile.codes.data + inputs * (n / 2);
      const auto code = [&](std::int64_t k) { return (pairs[k] >> (4 * (n % 2)) & 15) ^ 8; };
      for (std::int64_t i = 0; i < inputs / 2; ++i) row[i] = code(2 * i) | code(2 * i + 1) << 4;
      if (inputs % 2 != 0) row[inputs / 2] = code(inputs - 1);
    }
  }
}

void CodeRearranger::Load(const Tile& tile, std::int64_t word, Lanes& lanes) const {
  const std::uint8_t* codes = tile.codes.data;
  if (packing_ == Packing::kGptq) {
    PrefetchLine(tile.codes, std::min(word + 8, source_words_ - 1), 4 * tile.outputs);
    std::memcpy(lanes.of, codes + word * tile.codes.line_stride, 4 * tile.outputs);
  } else if (packing_ == Packing::kCompressedTensors) {
    for (int n = 0; n < tile.outputs; ++n) {
      std::memcpy(&lanes.of[n], codes + 4 * (source_words_ * n + word), 4);
    }
  } else if (shape_.bits == 4) {
    const std::uint32_t flip = InEveryField(packing_ == Packing::kAwq ? awq_.flip() : 8, 4);
    TransposeFields<4>(tile, 8 * word, shape_.inputs, flip, lanes.of);
  } else {
    TransposeFields<8>(tile, 4 * word, shape_.inputs, InEveryField(128, 8), lanes.of);
  }
}

void CodeRearranger::Regroup(int width, std::int64_t word, Lanes& lanes) const {
  // Bits of a source word that move to their place in this one. A code that crosses words has two.
  struct Move {
    const std::uint32_t* source;
    int right, left;
    std::uint32_t mask;
  };
  Move moves[16];
  int count = 0;
  const int fields = 32 / stored_bits_;
  for (int field = 0; field < fields && word * fields + field < columns_; ++field) {
    const std::int64_t column = word * fields + field;
    const std::int64_t input = input_order_.empty() ? column : input_order_[column];
    if (input < 0) continue;
    const Lanes* source = &whole_tile_[input * shape_.bits / 32];
    const int from = static_cast<int>(input * shape_.bits % 32);
    const int to = field * stored_bits_;
    const std::uint32_t mask = ((1U << shape_.bits) - 1) << to;
    moves[count++] = {source->of, from, to, mask};
    if (from + shape_.bits > 32) moves[count++] = {source[1].of, 0, to + 32 - from, mask};
  }
  using Vector = std::uint32_t __attribute__((vector_size(16)));
  constexpr int kVectors = 8;  // The sums stay in registers.
  for (int first = 0; first < width; first += 4 * kVectors) {
    Vector sums[kVectors];
    for (Vector& sum : sums) sum = Vector{} + InEveryField(bias_, stored_bits_);
    for (const Move& move : std::span(moves, count)) {
      for (int i = 0; i < kVectors; ++i) {
        Vector words;
        std::memcpy(&words, move.source + first + 4 * i, sizeof(words));
        sums[i] += words >> move.right << move.left & move.mask;
      }
    }
    std::memcpy(lanes.of + first, sums, sizeof(sums));
  }
}

}  // namespace nybble
