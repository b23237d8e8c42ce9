// Random weights in the shapes and formats of published files, for timing.

#ifndef NYBBLE_MODELS_CHECKPOINTS_RANDOM_MODELS_H_
#define NYBBLE_MODELS_CHECKPOINTS_RANDOM_MODELS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "models/checkpoints/checkpoint.h"

namespace nybble::models {

// NotFound for a name that is not one of `RandomModelNames`.
absl::StatusOr<Checkpoint> RandomCheckpoint(std::string_view name);
// With commas between them.
std::string RandomModelNames();

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_RANDOM_MODELS_H_
