#ifndef NYBBLE_MODELS_ENGINE_DRAW_H_
#define NYBBLE_MODELS_ENGINE_DRAW_H_

#include <cstdint>
#include <span>
#include <vector>

#include "nybble/operations.h"
#include "nybble/request.h"

namespace nybble::models {

// What to do with one token's logits, and then what came of it.
struct Draw {
  SampleSettings settings = {};  // But for where its edits and mask lie.
  std::vector<LogitEdit> edits = {};
  std::span<const std::uint32_t> mask = {};
  bool keeps_logits = false;

  // Its token is negative if `Sample` found none. Its position is left to the caller.
  Prediction result = {};

  bool met_nan() const { return result.actual.token == Sample::kNotFinite; }
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_DRAW_H_
