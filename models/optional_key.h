#ifndef NYBBLE_MODELS_OPTIONAL_KEY_H_
#define NYBBLE_MODELS_OPTIONAL_KEY_H_

#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace nybble::models {

// A value from `Metadata`, or `fallback` if its key is missing. One of the wrong kind still fails.
template <typename T>
absl::StatusOr<T> OrElse(const absl::StatusOr<T>& value, std::type_identity_t<T> fallback) {
  if (absl::IsNotFound(value.status())) return fallback;
  return value;
}

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_OPTIONAL_KEY_H_
