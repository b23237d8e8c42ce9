#ifndef NYBBLE_MODELS_ENGINE_PLACEMENT_H_
#define NYBBLE_MODELS_ENGINE_PLACEMENT_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "models/blocks/model.h"
#include "models/checkpoints/checkpoint.h"
#include "nybble/compute_backend.h"
#include "nybble/models.h"

namespace nybble::models {

// Keeps as much of a model on the device as leaves room for an engine with those options, in free
// memory and within `limit_bytes` unless that is zero. The embeddings go to the host first, then
// experts, then whole layers. `host` is null if nothing may. ResourceExhausted gives the sizes.
// The limit does not cover `draft`, whose weights are loaded, but free memory must.
absl::StatusOr<Placement> Place(const ComputeBackend& backend, const ComputeBackend* host,
                                const Checkpoint& checkpoint, std::int64_t limit_bytes,
                                const EngineOptions& engine, const Model* draft = nullptr);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_PLACEMENT_H_
