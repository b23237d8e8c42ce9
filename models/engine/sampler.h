#ifndef NYBBLE_MODELS_ENGINE_SAMPLER_H_
#define NYBBLE_MODELS_ENGINE_SAMPLER_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/blocks/matrices.h"
#include "models/engine/draw.h"
#include "models/engine/staging.h"

namespace nybble::models {

// Takes one step's draws to the device, and brings their results back. It only queues work.
class Sampler {
 public:
  static absl::StatusOr<Sampler> Create(ComputeBackend& backend, std::int64_t most_draws);

  absl::Status Stage(Stream& stream, std::span<const Draw> draws);
  // The staged draws' tokens go to that pinned memory.
  void DrawInto(const TensorView& ids) { all_.ids = ids; }
  // For as many draws from `first` on as there are rows of logits.
  absl::Status Queue(Stream& stream, std::span<Draw> draws, std::int64_t first,
                     const TensorView& logits) const;
  // After a wait.
  void Collect(std::span<Draw> draws) const;

 private:
  explicit Sampler(ComputeBackend& backend) : backend_(&backend), memory_(backend) {}

  ComputeBackend* backend_;
  Matrices memory_;
  Staging edits_;
  Sample all_;  // Its settings and its outputs are pinned, which spares two copies.
  TensorView own_ids_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_SAMPLER_H_
