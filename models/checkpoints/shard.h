#ifndef NYBBLE_MODELS_CHECKPOINTS_SHARD_H_
#define NYBBLE_MODELS_CHECKPOINTS_SHARD_H_

#include "absl/status/statusor.h"
#include "models/checkpoints/checkpoint.h"

namespace nybble::models {

// One rank's heads, hidden values and experts, with the sizes to match. Everything else is whole on
// every rank. The tensors must have been checked against the configuration.
absl::StatusOr<Checkpoint> ShardOf(const Checkpoint& whole, int rank, int ranks);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_SHARD_H_
