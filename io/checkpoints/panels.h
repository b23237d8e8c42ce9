// GPTQ and AWQ spread each output's codes over the whole of an array, so reading a few rows
// straight from a file would take thousands of tiny reads. They are read for a panel of many
// outputs instead, which is kept until all its rows have been asked for.

#ifndef NYBBLE_IO_CHECKPOINTS_PANELS_H_
#define NYBBLE_IO_CHECKPOINTS_PANELS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "base/input_file.h"
#include "io/checkpoints/code_tiles.h"

namespace nybble {

// An array as `lines` lines for each expert, in each of which every output has the same number of
// bits, in order at least from one multiple of 32 outputs to the next.
struct LinedArray {
  ByteRange data = {};
  std::int64_t lines = 0;
  std::int64_t line_bytes = 0;
  std::int64_t output_bits = 0;  // Zero if all outputs share the line.
};

struct Panel {
  static constexpr int kArrays = 3;

  std::int64_t first_row = 0;  // Numbered through the whole stack.
  std::int64_t outputs = 0;
  std::array<Strip, kArrays> strips = {};
  std::array<std::unique_ptr<std::byte[]>, kArrays> storage = {};  // Null for arrays in memory.
};

// Any number of threads may use it at once.
class PanelReader {
 public:
  // The first array is the largest.
  PanelReader(std::array<LinedArray, Panel::kArrays> arrays, std::int64_t outputs);

  // The panel that holds `first_row`. Up to `rows` rows from there count as asked for.
  absl::StatusOr<std::shared_ptr<const Panel>> Take(std::int64_t first_row, std::int64_t rows);

 private:
  struct Kept {
    std::shared_ptr<const Panel> panel;
    std::int64_t rows_left;
  };

  absl::StatusOr<std::shared_ptr<const Panel>> Read(std::int64_t expert, std::int64_t first) const;

  const std::array<LinedArray, Panel::kArrays> arrays_;
  const std::int64_t outputs_;
  const std::int64_t panel_outputs_;
  std::mutex mutex_;
  std::vector<Kept> kept_;  // Oldest first.
};

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_PANELS_H_
