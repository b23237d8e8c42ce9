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

// Where Quark's AWQ differs from everyone else's.
struct AwqVariant {
  bool is_in_order = false;  // A word holds its eight outputs in sequence.
  bool is_signed = false;    // Codes and zero points are in two's complement.

  // Where output `n` lies among the fields of its word.
  constexpr int PositionOf(int n) const { return is_in_order ? n % 8 : n % 8 / 2 + 4 * (n % 2); }
  // What turns a field into an unsigned code.
  constexpr std::uint32_t flip() const { return is_signed ? 8 : 0; }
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
  AwqVariant awq = {};
  std::optional<bool> is_symmetric = {};  // If a configuration says.
};

constexpr Format WidenedFormat(int bits) { return bits <= 4 ? Format::kInt4 : Format::kInt8; }

// Checks the arrays' sizes. The source rearranges their codes as its rows are read.
absl::StatusOr<WeightsSource> Transcode(const GroupedArrays& arrays);

}  // namespace nybble

#endif  // NYBBLE_IO_CHECKPOINTS_GROUPED_ARRAYS_H_
