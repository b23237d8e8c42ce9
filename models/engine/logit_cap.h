#ifndef NYBBLE_MODELS_ENGINE_LOGIT_CAP_H_
#define NYBBLE_MODELS_ENGINE_LOGIT_CAP_H_

#include <span>

#include "absl/status/status.h"
#include "models/engine/draw.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// Replaces each logit y by cap * tanh(y / cap). No operation has tanh, so the host does it, and
// only for draws that need it. A greedy one does not, since the logits keep their order.
class LogitCap {
 public:
  // A cap of zero does nothing.
  LogitCap(ComputeBackend& backend, float cap) : backend_(&backend), cap_(cap) {}

  // There is a draw for each row, and the rows are contiguous. Between two waits, no call may have
  // more rows than the first.
  absl::Status Queue(Stream& stream, std::span<const Draw> draws, const TensorView& logits);

 private:
  ComputeBackend* backend_;
  float cap_;
  Buffer pinned_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_LOGIT_CAP_H_
