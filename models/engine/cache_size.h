#ifndef NYBBLE_MODELS_ENGINE_CACHE_SIZE_H_
#define NYBBLE_MODELS_ENGINE_CACHE_SIZE_H_

#include "absl/status/statusor.h"
#include "models/checkpoints/config.h"
#include "nybble/models.h"

namespace nybble::models {

// Fills in `context`, and `cache_tokens` as whole pages. All else should be allocated already.
absl::Status ChooseCacheSize(const ComputeBackend& backend, const Config& config,
                             EngineOptions& options);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_CACHE_SIZE_H_
