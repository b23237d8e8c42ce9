#include "integrations/ggml/products.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/status.h"

namespace nybble::ggml {
namespace {

constexpr std::int32_t kSkipped = -1;
constexpr std::int64_t kMostRows = std::numeric_limits<std::int32_t>::max();

std::optional<DType> FloatType(Format format) {
  if (format == Format::kF32) return DType::kF32;
  if (format == Format::kF16) return DType::kF16;
  if (format == Format::kBF16) return DType::kBF16;
  return std::nullopt;
}

// Every row starts at a multiple of this many bytes. So however a tensor is permuted, its rows are
// among those of one matrix with that stride.
std::int64_t CommonStride(const Tensor& tensor) {
  std::int64_t stride = 0;
  for (int dimension = 1; dimension < 4; ++dimension) {
    if (tensor.counts[dimension] > 1) stride = std::gcd(stride, tensor.strides[dimension]);
  }
  return stride != 0 ? stride : tensor.Extent();
}

TensorView ViewOf(const Tensor& tensor, std::int64_t rows, std::int64_t row_bytes) {
  const DType dtype = *FloatType(tensor.format);
  return {.data = tensor.data,
          .dtype = dtype,
          .rows = rows,
          .columns = tensor.counts[0],
          .row_stride = row_bytes / SizeOf(dtype),
          .column_stride = tensor.strides[0] / SizeOf(dtype)};
}

TensorView ViewOf(std::vector<std::int32_t>& ids) {
  return {.data = ids.data(), .dtype = DType::kI32, .rows = 1, .columns = std::ssize(ids)};
}

Gating GatingOf(const Product& product) {
  return product.gate.empty() ? Gating::kNone : Gating::kMatrix;
}

}  // namespace

bool CanBeInput(const Tensor& x) {
  const std::optional<DType> dtype = FloatType(x.format);
  if (!dtype) return false;
  const auto is_whole = [&](std::int64_t stride) { return stride % SizeOf(*dtype) == 0; };
  if (!std::ranges::all_of(x.strides, is_whole)) return false;
  return x.rows() == 0 || (x.counts[0] > 0 && x.Extent() / CommonStride(x) < kMostRows);
}

std::optional<TensorView> AsMatrix(const Tensor& tensor) {
  const std::optional<std::int64_t> stride = tensor.RowStride();
  if (!stride) return std::nullopt;
  return ViewOf(tensor, tensor.rows(), *stride);
}

absl::Status Multiplier::Run(const Product& product) {
  if (product.y.rows() == 0) return absl::OkStatus();
  const std::optional<TensorView> x = AsMatrix(product.x);
  if (product.ids || product.weights.info().experts > 1 || !x) {
    return CatchOutOfMemory([&] { return RunGrouped(product); });
  }
  return stream_.Run(Linear{.weights = product.weights,
                            .x = *x,
                            .y = *AsMatrix(product.y),
                            .gating = GatingOf(product),
                            .gate = product.gate,
                            .activation = product.activation,
                            .precision = product.precision});
}

absl::Status Multiplier::ChooseMatrices(const Product& product) {
  const Tensor::Dimensions& counts = product.y.counts;
  const std::int64_t stack = product.weights.info().experts;
  matrices_.resize(product.y.rows());
  for (std::int64_t row = 0; row < std::ssize(matrices_); ++row) {
    const std::int64_t batch = row / counts[1];
    std::int32_t& matrix = matrices_[row];
    if (product.ids) {
      std::memcpy(&matrix, product.ids->Address(batch, row % counts[1]), sizeof(matrix));
      if (matrix < kSkipped || matrix >= stack) {
        return InvalidArgument("token %d asks for expert %d of %d", batch, matrix, stack);
      }
    } else {
      const std::int64_t width = product.stack_width;
      matrix = static_cast<std::int32_t>(batch % counts[2] * width / counts[2] +
                                         batch / counts[2] * (stack / width) / counts[3] * width);
    }
  }
  return absl::OkStatus();
}

absl::Status Multiplier::RunGrouped(const Product& product) {
  const Tensor& x = product.x;
  const Tensor& y = product.y;
  if (y.rows() > kMostRows) return InvalidArgument("a product cannot have %d rows", y.rows());
  NYBBLE_RETURN_IF_ERROR(ChooseMatrices(product));

  // A counting sort. Each offset starts one place late, and moves to its own as its slots fill.
  offsets_.assign(product.weights.info().experts + 2, 0);
  for (const std::int32_t matrix : matrices_) {
    if (matrix != kSkipped) ++offsets_[matrix + 2];
  }
  std::partial_sum(offsets_.begin(), offsets_.end(), offsets_.begin());
  source_rows_.resize(offsets_.back());
  destination_rows_.resize(offsets_.back());
  offsets_.pop_back();
  const std::int64_t stride = CommonStride(x);
  for (std::int32_t row = 0; row < std::ssize(matrices_); ++row) {
    if (matrices_[row] == kSkipped) {
      std::fill_n(y.data + y.RowOffset(row), y.counts[0] * sizeof(float), std::byte{0});
      continue;
    }
    const std::int64_t x_row = row / y.counts[1] * x.counts[1] + row % y.counts[1] % x.counts[1];
    const std::int32_t slot = offsets_[matrices_[row] + 1]++;
    source_rows_[slot] = static_cast<std::int32_t>(x.RowOffset(x_row) / stride);
    destination_rows_[slot] = row;
  }
  if (source_rows_.empty()) return absl::OkStatus();

  return stream_.Run(GroupedLinear{.weights = product.weights,
                                   .x = ViewOf(x, x.RowOffset(x.rows() - 1) / stride + 1, stride),
                                   .y = *AsMatrix(y),
                                   .offsets = ViewOf(offsets_),
                                   .source_rows = ViewOf(source_rows_),
                                   .destination_rows = ViewOf(destination_rows_),
                                   .gating = GatingOf(product),
                                   .gate = product.gate,
                                   .activation = product.activation,
                                   .precision = product.precision});
}

}  // namespace nybble::ggml
