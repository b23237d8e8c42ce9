// The rule of each operation's shapes, types and settings: what its table cannot say.

#ifndef NYBBLE_BACKEND_SHAPES_H_
#define NYBBLE_BACKEND_SHAPES_H_

#include "absl/status/statusor.h"
#include "nybble/operation.h"

namespace nybble {

// Returns whether the operation has anything to do. Its views have passed `CheckView`.
absl::StatusOr<bool> CheckShapes(const Operation& operation);

// Those of its rules that have a file of their own.
absl::StatusOr<bool> Check(const Rope& op);
absl::StatusOr<bool> Check(const Attention& op);
absl::StatusOr<bool> Check(const ArgMax& op);

}  // namespace nybble

#endif  // NYBBLE_BACKEND_SHAPES_H_
