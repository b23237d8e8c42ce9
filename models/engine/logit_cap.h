#ifndef NYBBLE_MODELS_ENGINE_LOGIT_CAP_H_
#define NYBBLE_MODELS_ENGINE_LOGIT_CAP_H_

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "models/engine/draw.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// Replaces each logit y by cap * tanh(y / cap), for the draws that need it. A greedy one does not,
// since the logits keep their order.
class LogitCap {
 public:
  // The rows of logits that it takes memory for: four of constants, and the rest to work in.
  static constexpr std::int64_t kRows = 20;

  // A cap of zero does nothing, as before this call.
  absl::Status Prepare(ComputeBackend& backend, Stream& stream, float cap, std::int64_t columns);
  // There is a draw for each row.
  absl::Status Queue(Stream& stream, std::span<const Draw> draws, const TensorView& logits) const;

 private:
  absl::Status QueueRows(Stream& stream, const TensorView& logits) const;

  Buffer memory_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_LOGIT_CAP_H_
