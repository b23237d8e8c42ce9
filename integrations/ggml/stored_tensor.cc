#include "integrations/ggml/stored_tensor.h"

#include <algorithm>

#include "base/status.h"
#include "integrations/ggml/mapped_pages.h"
#include "nybble/weights_source.h"

namespace nybble::ggml {

absl::StatusOr<Weights> PackCopy(ComputeBackend& backend, const Tensor& tensor) {
  const std::int64_t row_bytes = RowBytes(tensor.AsWeights());
  const auto read = [&](std::int64_t row, std::span<std::byte> rows) {
    for (; !rows.empty(); rows = rows.subspan(row_bytes), ++row) {
      std::copy_n(tensor.data + tensor.RowOffset(row), row_bytes, rows.data());
    }
    return absl::OkStatus();
  };
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source,
                          WeightsSource::FromReader(tensor.AsWeights(), read));
  return backend.Pack(source);
}

absl::StatusOr<std::int64_t> StoredTensor::BytesFor(const ComputeBackend& backend,
                                                    const Tensor& tensor) {
  NYBBLE_ASSIGN_OR_RETURN(const PackedLayout layout, backend.PackedLayoutOf(tensor.AsWeights()));
  return std::max(layout.total_bytes, tensor.Extent());
}

absl::Status StoredTensor::Write(const std::byte* at, std::span<const std::byte> piece,
                                 bool is_weights) {
  NYBBLE_RETURN_IF_ERROR(CheckInside(at, std::ssize(piece)));
  const std::lock_guard lock(mutex_);
  NYBBLE_RETURN_IF_ERROR(failure_);
  failure_ = CatchOutOfMemory([&] {
    NYBBLE_RETURN_IF_ERROR(Store(at - bytes_.data(), piece, is_weights));
    // llama.cpp keeps the model's file mapped, which would count as a second copy.
    if (is_weights) ReleaseMappedPages(piece);
    return absl::OkStatus();
  });
  return failure_;
}

absl::Status StoredTensor::Read(const std::byte* at, std::span<std::byte> piece) {
  NYBBLE_RETURN_IF_ERROR(CheckInside(at, std::ssize(piece)));
  const std::lock_guard lock(mutex_);
  NYBBLE_RETURN_IF_ERROR(failure_);
  return CatchOutOfMemory([&] { return Load(at - bytes_.data(), piece); });
}

bool StoredTensor::IsPacked() {
  const std::lock_guard lock(mutex_);
  return !packed_.empty();
}

absl::StatusOr<Weights> StoredTensor::WeightsOf(const Tensor& view) {
  const std::lock_guard lock(mutex_);
  NYBBLE_RETURN_IF_ERROR(failure_);
  NYBBLE_RETURN_IF_ERROR(CheckInside(view.data, view.Extent()));
  const std::int64_t offset = view.data - bytes_.data();
  const std::int64_t matrix_bytes = tensor_.strides[2];
  WeightsInfo matrices = tensor_.AsWeights();
  const bool is_whole = view.AsWeights() == matrices;
  matrices.experts = 1;
  if (view.RowStride() == tensor_.strides[1] && offset % matrix_bytes == 0 &&
      (is_whole || view.AsWeights() == matrices)) {
    if (packed_.empty()) failure_ = CatchOutOfMemory([&] { return PackInPlace(); });
    NYBBLE_RETURN_IF_ERROR(failure_);
    return is_whole ? packed_ : packed_.Expert(offset / matrix_bytes);
  }

  for (const auto& [known, weights] : views_) {
    if (known == view) return weights;
  }
  return CatchOutOfMemory([&]() -> absl::StatusOr<Weights> {
    std::vector<std::byte> bytes(view.Extent());
    NYBBLE_RETURN_IF_ERROR(Load(offset, bytes));
    Tensor copy = view;
    copy.data = bytes.data();
    NYBBLE_ASSIGN_OR_RETURN(const Weights weights, PackCopy(backend_, copy));
    return views_.emplace_back(view, weights).second;
  });
}

absl::Status StoredTensor::CheckInside(const std::byte* at, std::int64_t size) const {
  const std::int64_t offset = at - bytes_.data();
  if (offset >= 0 && size <= std::ssize(bytes_) - offset) return absl::OkStatus();
  return InvalidArgument("%d bytes at %d are outside a tensor of %d", size, offset, bytes_.size());
}

absl::Status StoredTensor::Store(std::int64_t offset, std::span<const std::byte> piece,
                                 bool is_weights) {
  views_.clear();
  const bool is_whole = piece.size() == bytes_.size();
  if (is_whole && is_weights) return PackFrom(piece);
  if (!is_whole && !packed_.empty()) {
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource rows, backend_.Unpack(packed_));
    NYBBLE_RETURN_IF_ERROR(rows.ReadRows(0, bytes_));
  }
  packed_ = {};
  std::ranges::copy(piece, bytes_.begin() + offset);
  // Pieces that overlap make it pack too early, which costs only time.
  written_ += std::ssize(piece);
  return is_weights && written_ >= std::ssize(bytes_) ? PackInPlace() : absl::OkStatus();
}

absl::Status StoredTensor::Load(std::int64_t offset, std::span<std::byte> piece) const {
  if (packed_.empty()) {
    std::ranges::copy(bytes_.subspan(offset, piece.size()), piece.begin());
    return absl::OkStatus();
  }
  std::vector<std::byte> matrix(tensor_.strides[2]);
  while (!piece.empty()) {
    NYBBLE_ASSIGN_OR_RETURN(const Weights expert, packed_.Expert(offset / std::ssize(matrix)));
    NYBBLE_ASSIGN_OR_RETURN(const WeightsSource rows, backend_.Unpack(expert));
    NYBBLE_RETURN_IF_ERROR(rows.ReadRows(0, matrix));
    const std::int64_t first = offset % std::ssize(matrix);
    const std::int64_t count = std::min(std::ssize(piece), std::ssize(matrix) - first);
    std::copy_n(matrix.begin() + first, count, piece.begin());
    piece = piece.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status StoredTensor::PackFrom(std::span<const std::byte> rows) {
  const WeightsInfo info = tensor_.AsWeights();
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t size, BytesFor(backend_, tensor_));
  const std::span memory(tensor_.data, size);
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, WeightsSource::Borrow(info, rows));
  NYBBLE_RETURN_IF_ERROR(backend_.PackInto(source, memory));
  NYBBLE_ASSIGN_OR_RETURN(packed_, backend_.BorrowPacked(info, memory));
  written_ = 0;
  return absl::OkStatus();
}

absl::Status StoredTensor::PackInPlace() {
  return PackFrom(std::vector(bytes_.begin(), bytes_.end()));
}

}  // namespace nybble::ggml
