// Whether strided views share memory. The exported functions are for the GPUs' plug-ins.

#ifndef NYBBLE_BACKEND_OVERLAP_H_
#define NYBBLE_BACKEND_OVERLAP_H_

#include <cstdint>

#include "nybble/export.h"
#include "nybble/tensor_view.h"

namespace nybble {

// Whether every byte of a view that is not empty has an address. The others rely on it.
bool IsAddressable(const TensorView& view);

// The addresses from a view's lowest byte to just past its highest. It is not empty.
struct ByteExtent {
  std::int64_t start;
  std::int64_t end;
};
NYBBLE_API ByteExtent ExtentOf(const TensorView& view);

// False only if the two certainly share no byte. It is exact for row-major or column-major parts
// of one matrix, and for interleaved columns.
NYBBLE_API bool MayOverlap(const TensorView& a, const TensorView& b);

// False only if every element certainly has an address of its own.
bool MayOverlapItself(const TensorView& view);

}  // namespace nybble

#endif  // NYBBLE_BACKEND_OVERLAP_H_
