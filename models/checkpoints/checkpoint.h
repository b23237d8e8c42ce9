#ifndef NYBBLE_MODELS_CHECKPOINTS_CHECKPOINT_H_
#define NYBBLE_MODELS_CHECKPOINTS_CHECKPOINT_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "models/checkpoints/config.h"
#include "nybble/model_file.h"
#include "nybble/weights_source.h"

namespace nybble::models {

struct Architecture;

// By GGUF's names. Each source carries the name that it has in its file.
using TensorMap = std::map<std::string, WeightsSource, std::less<>>;

// A model on the host, whose weights have not been read yet.
struct Checkpoint {
  const Architecture* architecture = nullptr;
  Config config = {};
  TensorMap tensors = {};

  // As a file holds them.
  std::int64_t bytes() const;
};

// These are Unimplemented for an architecture or a feature that is not built, and DataLoss for a
// value that no model can have.
absl::StatusOr<Checkpoint> ReadCheckpoint(const ModelFile& file);
// It has no tensors yet.
absl::StatusOr<Checkpoint> ReadGgufOutline(const Metadata& metadata);

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_CHECKPOINTS_CHECKPOINT_H_
