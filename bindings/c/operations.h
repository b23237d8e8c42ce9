#ifndef NYBBLE_BINDINGS_C_OPERATIONS_H_
#define NYBBLE_BINDINGS_C_OPERATIONS_H_

#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/c_api.h"
#include "nybble/layers.h"
#include "nybble/operation.h"

namespace nybble::c_api {

// Calls `use` with the C++ form of one of the C API's operation structs.
absl::Status WithOperation(const void* operation,
                           absl::FunctionRef<absl::Status(const Operation&)> use);

using Layer = std::variant<GatedMlp, MixtureOfExperts>;
absl::StatusOr<Layer> ReadLayer(const NybbleFeedForward* layer);

}  // namespace nybble::c_api

#endif  // NYBBLE_BINDINGS_C_OPERATIONS_H_
