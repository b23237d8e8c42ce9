// The checks of single views that validating an operation is made of. Each returns InvalidArgument
// with the view's name and the offending values.

#ifndef NYBBLE_BACKEND_VIEW_CHECKS_H_
#define NYBBLE_BACKEND_VIEW_CHECKS_H_

#include <cstdint>
#include <limits>
#include <string_view>

#include "absl/status/status.h"
#include "nybble/tensor_view.h"

namespace nybble {

inline constexpr std::int64_t kMaxId = std::numeric_limits<std::int32_t>::max();

// An operation's view, with the name that messages call it by.
struct Operand {
  std::string_view name;
  const TensorView& view;
};

// Its type is known, and each element has an address.
absl::Status CheckView(Operand operand);

// The rest expect views that have passed `CheckView`.
absl::Status CheckShape(Operand operand, std::int64_t rows, std::int64_t columns);
absl::Status CheckTyped(Operand operand, DType dtype, std::int64_t rows, std::int64_t columns);
absl::Status CheckFloats(Operand operand);
absl::Status CheckFloats(Operand operand, std::int64_t rows, std::int64_t columns);
// One contiguous row of i32.
absl::Status CheckIds(Operand ids, std::int64_t count);

absl::Status CheckWritable(Operand output);
absl::Status CheckApart(Operand input, Operand output);

absl::Status CheckEpsilon(float epsilon);

}  // namespace nybble

#endif  // NYBBLE_BACKEND_VIEW_CHECKS_H_
