#ifndef NYBBLE_INTEGRATIONS_GGML_STORED_TENSOR_H_
#define NYBBLE_INTEGRATIONS_GGML_STORED_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "integrations/ggml/tensor.h"
#include "nybble/compute_backend.h"
#include "nybble/weights.h"

namespace nybble::ggml {

// Packs a tensor whose blocks are neighbours within each row, into memory of its own.
absl::StatusOr<Weights> PackCopy(ComputeBackend& backend, const Tensor& tensor);

// A tensor that may serve as weights. Its memory holds either ggml's bytes or the packed ones, and
// to ggml it always reads and writes as the former. Any number of threads may read and multiply.
class StoredTensor {
 public:
  // The memory that a dense tensor needs, or why the backend cannot pack it.
  static absl::StatusOr<std::int64_t> BytesFor(const ComputeBackend& backend, const Tensor& tensor);

  // `tensor` is dense, at a multiple of `Buffer::kAlignment`, and has that memory.
  StoredTensor(ComputeBackend& backend, const Tensor& tensor)
      : backend_(backend), tensor_(tensor), bytes_(tensor.data, tensor.Extent()) {}

  // Pieces may have any size and order. With `is_weights`, the one that completes the tensor packs
  // it; otherwise its first product does. After a failure, every read and product fails too.
  absl::Status Write(const std::byte* at, std::span<const std::byte> piece, bool is_weights);
  absl::Status Read(const std::byte* at, std::span<std::byte> piece);

  bool IsPacked();
  // The weights that the tensor is, or a view of it. Any view but a whole matrix or stack is packed
  // as a copy, which lasts until the next write.
  absl::StatusOr<Weights> WeightsOf(const Tensor& view);

 private:
  absl::Status CheckInside(const std::byte* at, std::int64_t size) const;
  absl::Status Store(std::int64_t offset, std::span<const std::byte> piece, bool is_weights);
  absl::Status Load(std::int64_t offset, std::span<std::byte> piece) const;
  absl::Status PackFrom(std::span<const std::byte> rows);
  absl::Status PackInPlace();

  ComputeBackend& backend_;
  const Tensor tensor_;
  const std::span<std::byte> bytes_;

  std::mutex mutex_;  // Guards the rest.
  absl::Status failure_;
  Weights packed_;            // Empty while the memory holds ggml's bytes.
  std::int64_t written_ = 0;  // Since it was last packed.
  std::vector<std::pair<Tensor, Weights>> views_;
};

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_STORED_TENSOR_H_
