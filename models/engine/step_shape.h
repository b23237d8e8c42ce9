#ifndef NYBBLE_MODELS_ENGINE_STEP_SHAPE_H_
#define NYBBLE_MODELS_ENGINE_STEP_SHAPE_H_

#include <cstdint>
#include <span>

#include "models/engine/scheduler.h"
#include "nybble/models.h"

namespace nybble::models {

// How a batch is laid out.
struct StepShape {
  static StepShape Of(std::span<const Chunk> chunks);
  // A step of decoding, with or without guesses, is padded to one of a few shapes, which each have
  // a graph. Any other stays as it is. So does one that would need more rows, unless it `may_pad`.
  StepShape ForGraph(const EngineOptions& options, bool may_pad) const;

  friend auto operator<=>(const StepShape&, const StepShape&) = default;

  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t longest = 0;
  std::int64_t draws = 0;
  std::int64_t pages = 0;  // The most that a sequence may have.
  bool has_graph = false;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_STEP_SHAPE_H_
