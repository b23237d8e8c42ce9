#include "integrations/ggml/tensor.h"

#include <algorithm>

namespace nybble::ggml {

Tensor Tensor::Dense(void* data, Format format, const Dimensions& counts) {
  const BlockSize block = *BlockSizeOf(format);
  const std::int64_t row = counts[0] / block.values * block.bytes;
  return {.data = static_cast<std::byte*>(data),
          .format = format,
          .counts = counts,
          .strides = {block.bytes, row, row * counts[1], row * counts[1] * counts[2]}};
}

std::int64_t Tensor::Extent() const {
  const BlockSize block = *BlockSizeOf(format);
  return RowOffset(rows() - 1) + (counts[0] / block.values - 1) * strides[0] + block.bytes;
}

std::int64_t Tensor::RowOffset(std::int64_t row) const {
  const std::int64_t matrix = row / counts[1];
  return row % counts[1] * strides[1] + matrix % counts[2] * strides[2] +
         matrix / counts[2] * strides[3];
}

std::optional<std::int64_t> Tensor::RowStride() const {
  const std::int64_t stride = rows() > 1 ? RowOffset(1) : strides[1];
  std::int64_t expected = stride;
  for (int dimension = 1; dimension < 4; ++dimension) {
    if (counts[dimension] > 1 && strides[dimension] != expected) return std::nullopt;
    expected *= counts[dimension];
  }
  return stride;
}

WeightsInfo Tensor::AsWeights() const {
  return {.format = format,
          .outputs = counts[1],
          .inputs = counts[0],
          .experts = counts[2] * counts[3]};
}

std::optional<Format> FormatOf(int type, BlockSize size) {
  const auto format = static_cast<Format>(type);
  if (std::ranges::count(AllFormats(), format) == 0) return std::nullopt;
  // Nybble's own formats have no blocks. A fork of ggml may give an id another meaning.
  const std::optional<BlockSize> own = BlockSizeOf(format);
  if (!own || own->values != size.values || own->bytes != size.bytes) return std::nullopt;
  return format;
}

}  // namespace nybble::ggml
