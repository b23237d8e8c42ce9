#ifndef NYBBLE_MODELS_BLOCKS_MATRICES_H_
#define NYBBLE_MODELS_BLOCKS_MATRICES_H_

#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// Allocates matrices, and owns their memory.
class Matrices {
 public:
  explicit Matrices(ComputeBackend& backend) : backend_(&backend) {}

  absl::StatusOr<TensorView> New(DType dtype, std::int64_t rows, std::int64_t columns,
                                 MemoryKind kind = MemoryKind::kDevice) {
    // A size that overflows becomes one that no device has.
    const std::int64_t bytes = CheckedProduct({rows, columns, SizeOf(dtype)})
                                   .value_or(std::numeric_limits<std::int64_t>::max());
    NYBBLE_ASSIGN_OR_RETURN(Buffer buffer, backend_->Allocate(bytes, kind));
    return buffers_.emplace_back(std::move(buffer)).View(dtype, rows, columns);
  }

 private:
  ComputeBackend* backend_;
  std::vector<Buffer> buffers_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_MATRICES_H_
