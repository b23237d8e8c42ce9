// Weights from the arrays that GPTQ, AWQ and their kin hold in memory. Each becomes kInt4 or kInt8
// without loss: narrower codes are widened, and scales keep their type.
//
// A layer has N outputs, K inputs, codes of b bits and G = ceil(K / group_size) groups. Arrays are
// row-major, at any alignment, and a stack of experts adds a leading extent to all but `g_idx`.
// They are borrowed, so they must outlive the source and its copies.

#ifndef NYBBLE_GROUPED_WEIGHTS_H_
#define NYBBLE_GROUPED_WEIGHTS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "nybble/dtype.h"
#include "nybble/export.h"
#include "nybble/weights_source.h"

namespace nybble {

struct GroupedShape {
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::int64_t experts = 1;
  int bits = 4;
  std::int64_t group_size = 128;  // Or -1 for one group a row.
  DType scale_type = DType::kF16;
};

// How GPTQ's `qzeros` hold the zero points.
enum class GptqZeros : std::uint8_t {
  kV1,           // Each field is one less.
  kV1GptqModel,  // The same, but a zero point of 0 borrowed from the next field of its word.
  kV2,           // As they are.
};

// w = scale * (code - zero), for 2, 3, 4 or 8 bits.
struct GptqArrays {
  GroupedShape shape = {};
  std::span<const std::byte> qweight = {};  // i32 [K * b / 32, N]
  std::span<const std::byte> qzeros = {};   // i32 [G, N * b / 32]; empty if symmetric.
  std::span<const std::byte> scales = {};   // [G, N]
  std::span<const std::byte> g_idx = {};    // i32 [K], each input's group; may be empty.
  GptqZeros zeros = GptqZeros::kV1;
};

// AWQ's `gemm` layout: w = scale * (code - zero), for 4 bits.
struct AwqArrays {
  GroupedShape shape = {};
  std::span<const std::byte> qweight = {};  // i32 [K, N / 8]
  std::span<const std::byte> qzeros = {};   // i32 [G, N / 8]; empty if symmetric.
  std::span<const std::byte> scales = {};   // [G, N]
};

// compressed-tensors' `pack-quantized` layout: w = scale * (code - zero), for 1 to 8 bits.
struct CompressedTensorsArrays {
  GroupedShape shape = {};
  std::span<const std::byte> weight_packed = {};      // i32 [N, ceil(K * b / 32)]
  std::span<const std::byte> weight_scale = {};       // [N, G]
  std::span<const std::byte> weight_zero_point = {};  // i32 [ceil(N * b / 32), G]; may be empty.
  std::span<const std::byte> g_idx = {};              // i32 [K]; may be empty.
};

// w = code * scale + zero, for signed codes of 4 or 8 bits, as in TensorRT-LLM's plain layout.
struct WeightOnlyArrays {
  GroupedShape shape = {};
  std::span<const std::byte> codes = {};   // i8 [K, N], or [K, N / 2] with even outputs low.
  std::span<const std::byte> scales = {};  // [G, N]
  std::span<const std::byte> zeros = {};   // [G, N] in the scales' type; may be empty.
};

NYBBLE_API absl::StatusOr<WeightsSource> BorrowGptq(const GptqArrays& arrays);
NYBBLE_API absl::StatusOr<WeightsSource> BorrowAwq(const AwqArrays& arrays);
NYBBLE_API absl::StatusOr<WeightsSource> BorrowCompressedTensors(
    const CompressedTensorsArrays& arrays);
NYBBLE_API absl::StatusOr<WeightsSource> BorrowWeightOnly(const WeightOnlyArrays& arrays);

}  // namespace nybble

#endif  // NYBBLE_GROUPED_WEIGHTS_H_
