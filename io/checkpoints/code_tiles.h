// Rearranges the codes of GPTQ and its kin into rows of kInt4 or kInt8, a tile of outputs at a
// time.

#ifndef NYBBLE_IO_CHECKPOINTS_CODE_TILES_H_
#define NYBBLE_IO_CHECKPOINTS_CODE_TILES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "io/checkpoints/grouped_arrays.h"

namespace nybble {

inline constexpr int kTileOutputs = 128;

// Part of an array that starts at some output. A line is a row of the array where the outputs run
// along the rows; any other array has one line.
struct Strip {
  const std::uint8_t* data = nullptr;
  std::int64_t line_stride = 0;
};

struct Tile {
  Strip codes = {};  // From the tile's first output, a multiple of 8.
  int outputs = 0;   // At most kTileOutputs, and a multiple of 8 unless the matrix ends.
  int first_wanted = 0;
  int end_wanted = 0;
  std::uint8_t* rows = nullptr;  // Those of the wanted outputs.
  std::int64_t row_bytes = 0;
};

// One thread uses it at a time.
class CodeRearranger {
 public:
  // `input_order` is borrowed, and empty for kWeightOnlyTransposed. `bias` is added to widened
  // codes.
  CodeRearranger(const GroupedArrays& arrays, std::span<const std::int32_t> input_order, int bias);

  void Write(const Tile& tile);

 private:
  // Word w of every output of a tile: 32 bits of its codes, in the order of the inputs.
  struct alignas(64) Lanes {
    std::uint32_t of[kTileOutputs];
  };

  int LaneOf(int output) const;
  void WriteRows(const Tile& tile) const;
  void Load(const Tile& tile, std::int64_t word, Lanes& lanes) const;
  void Regroup(int width, std::int64_t word, Lanes& lanes) const;

  Packing packing_;
  GroupedShape shape_;
  AwqVariant awq_;
  std::span<const std::int32_t> input_order_;
  int bias_;
  int stored_bits_;
  std::int64_t columns_;
  std::int64_t source_words_;
  std::vector<Lanes> whole_tile_;  // Empty unless codes are reordered or widened.
};

// For a width that divides 32.
constexpr std::uint32_t InEveryField(std::uint32_t value, int bits) {
  return value * (0xFFFFFFFFU / ((1U << bits) - 1));
}

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_CODE_TILES_H_
