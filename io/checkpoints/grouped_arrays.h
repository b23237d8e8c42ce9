// One description of the arrays of GPTQ and its kin, whether they are in memory or in files.

#ifndef NYBBLE_IO_CHECKPOINTS_GROUPED_ARRAYS_H_
#define NYBBLE_IO_CHECKPOINTS_GROUPED_ARRAYS_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "base/input_file.h"
#include "nybble/grouped_weights.h"
#include "nybble/weights_source.h"

namespace nybble {

enum class Packing : std::uint8_t {
  kGptq,
  kAwq,
  kCompressedTensors,
  kWeightOnly,
  kWeightOnlyTransposed,  // Every array is the transpose, as in TensorRT-LLM's checkpoints.
};

struct GroupedArrays {
  Packing packing = Packing::kGptq;
  GroupedShape shape = {};
  ByteRange codes = {};
  ByteRange scales = {};
  ByteRange zeros = {};
  ByteRange group_index = {};
  // Empty if no configuration says, which only symmetric GPTQ weights can do without.
  std::optional<GptqZeros> gptq_zeros = GptqZeros::kV2;
  bool one_scale = false;       // compressed-tensors' strategy "tensor".
  bool unpacked_zeros = false;  // Old compressed-tensors files have signed bytes, [N, G].
};

constexpr Format WidenedFormat(int bits) { return bits <= 4 ? Format::kInt4 : Format::kInt8; }

// Checks the arrays' sizes. The source rearranges their codes as its rows are read.
absl::StatusOr<WeightsSource> Transcode(const GroupedArrays& arrays);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_GROUPED_ARRAYS_H_
