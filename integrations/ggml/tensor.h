// ggml's tensors, described without its headers.

#ifndef NYBBLE_INTEGRATIONS_GGML_TENSOR_H_
#define NYBBLE_INTEGRATIONS_GGML_TENSOR_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "nybble/format.h"

namespace nybble::ggml {

// Dimension 0 is along a row. A stride is in bytes, and the first is from one block to the next.
struct Tensor {
  using Dimensions = std::array<std::int64_t, 4>;

  std::byte* data = nullptr;
  Format format = Format::kF32;
  Dimensions counts = {1, 1, 1, 1};
  Dimensions strides = {};

  // With no gaps, and in order.
  static Tensor Dense(void* data, Format format, const Dimensions& counts);

  std::int64_t rows() const { return counts[1] * counts[2] * counts[3]; }
  // From the first byte to the end of the last. It has at least one value.
  std::int64_t Extent() const;
  // Rows are numbered with dimension 1 fastest.
  std::int64_t RowOffset(std::int64_t row) const;
  // The bytes from each row to the next, if that is always the same.
  std::optional<std::int64_t> RowStride() const;
  // As weights, dimensions 2 and 3 are a stack of matrices.
  WeightsInfo AsWeights() const;

  friend bool operator==(const Tensor&, const Tensor&) = default;
};

// The format with one of ggml's type ids, if Nybble reads it and ggml's blocks have the same size.
std::optional<Format> FormatOf(int type, BlockSize size);

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_TENSOR_H_
