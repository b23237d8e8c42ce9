// One description of the tensors that hold FP8 or FP4 weights and their scales.

#ifndef NYBBLE_IO_CHECKPOINTS_FLOAT_ARRAYS_H_
#define NYBBLE_IO_CHECKPOINTS_FLOAT_ARRAYS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "base/input_file.h"
#include "nybble/format.h"
#include "nybble/weights_source.h"

namespace nybble {

// The scales that follow each row, as its grouping says. Several rows may share a line of them.
struct ScaleLines {
  ByteRange data = {};
  std::int64_t lines_per_expert = 1;  // Zero if all the experts share one line.
  std::int64_t rows_per_line = 0;     // Zero for all of an expert's.
  bool are_exponents = false;         // E8M0 bytes, which become bf16.
  bool are_divisors = false;          // f32s, whose reciprocals are the scales.
};

struct FloatArrays {
  WeightsInfo info = {};  // Of kF8_E4M3, kNVFP4 or kMXFP4.
  // Rows of the format's blocks. With `block_scales`, only their codes: in order, two to a byte.
  ByteRange codes = {};
  ByteRange block_scales = {};
  ScaleLines scales = {};
};

// The arrays have the sizes that `info` needs. The source joins them as its rows are read.
absl::StatusOr<WeightsSource> Transcode(const FloatArrays& arrays);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_FLOAT_ARRAYS_H_
