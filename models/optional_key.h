#ifndef NYBBLE_MODELS_OPTIONAL_KEY_H_
#define NYBBLE_MODELS_OPTIONAL_KEY_H_

#include <type_traits>
#include <variant>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"

namespace nybble::models {

// A value from `Metadata`, or `fallback` if its key is missing. One of the wrong kind still fails.
template <typename T>
absl::StatusOr<T> OrElse(const absl::StatusOr<T>& value, std::type_identity_t<T> fallback) {
  if (absl::IsNotFound(value.status())) return fallback;
  return value;
}

// False for false, zero, and an empty text or array.
inline bool IsSwitchedOn(const MetadataValue& value) {
  return std::visit([]<typename T>(const T& held) { return held != T(); }, value.value);
}

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_OPTIONAL_KEY_H_
