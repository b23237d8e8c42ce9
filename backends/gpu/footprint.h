// The memory that operations read and write.

#ifndef NYBBLE_BACKENDS_GPU_FOOTPRINT_H_
#define NYBBLE_BACKENDS_GPU_FOOTPRINT_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "nybble/operation.h"

namespace nybble::gpu {

struct Footprint {
  // Its scratch counts as written, and weights that may change as read.
  Footprint(const Operation& operation, std::span<std::byte> scratch);

  // Whether the two can run at once, once `later` no longer reads the views in `handed`.
  bool IsApartFrom(const Footprint& later, std::span<const TensorView> handed) const;
  bool Writes(std::span<const TensorView> views) const;

  std::vector<TensorView> read;
  std::vector<TensorView> written;
};

// A set of addresses. A view counts with all those from its first byte to its last.
class Extents {
 public:
  void Add(const TensorView& view);
  bool Meets(const TensorView& view) const;

 private:
  std::map<std::int64_t, std::int64_t> starts_;  // By their ends. No two touch.
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_FOOTPRINT_H_
