#ifndef NYBBLE_MODELS_ENGINE_STAGING_H_
#define NYBBLE_MODELS_ENGINE_STAGING_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "base/status.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// Matrices of i32 that the host fills and then sends in one copy. It must not change while a copy
// is queued.
class Staging {
 public:
  struct Place {
    std::span<std::int32_t> words;  // On the host.
    TensorView view;                // On the device.
  };

  // Empties it. Its memory moves only if it lacks room for that many words.
  absl::Status Reset(ComputeBackend& backend, std::int64_t words) {
    used_ = 0;
    if (words * kWordBytes <= host_.size()) return absl::OkStatus();
    const std::int64_t bytes = std::max(words * kWordBytes, 2 * host_.size());
    host_ = {};
    NYBBLE_ASSIGN_OR_RETURN(device_, backend.Allocate(bytes));
    NYBBLE_ASSIGN_OR_RETURN(host_, backend.Allocate(bytes, MemoryKind::kPinned));
    return absl::OkStatus();
  }

  // For one that will not grow. With these in place of `Reset`, it can be filled while the last
  // copy is queued.
  absl::Status AddSpare(ComputeBackend& backend) {
    NYBBLE_ASSIGN_OR_RETURN(spare_, backend.Allocate(host_.size(), MemoryKind::kPinned));
    return absl::OkStatus();
  }
  void ResetToSpare() {
    used_ = 0;
    std::swap(host_, spare_);
  }

  Place Add(std::int64_t rows, std::int64_t columns) {
    const std::int64_t first = used_;
    used_ += rows * columns;
    return {std::span(reinterpret_cast<std::int32_t*>(host_.data()) + first, rows * columns),
            {device_.data() + first * kWordBytes, DType::kI32, rows, columns}};
  }

  // The host's copy of a view that lies in a `Place`.
  TensorView OnHost(TensorView view) const {
    view.data = host_.data() + (static_cast<std::byte*>(view.data) - device_.data());
    return view;
  }

  absl::Status Send(Stream& stream) const {
    return stream.Run(
        Upload{.from = host_.bytes().first(used_ * kWordBytes), .to = device_.data()});
  }

 private:
  static constexpr std::int64_t kWordBytes = sizeof(std::int32_t);

  Buffer device_;
  Buffer host_;
  Buffer spare_;
  std::int64_t used_ = 0;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_STAGING_H_
