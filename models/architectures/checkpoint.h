#ifndef NYBBLE_MODELS_ARCHITECTURES_CHECKPOINT_H_
#define NYBBLE_MODELS_ARCHITECTURES_CHECKPOINT_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "models/architectures/config.h"
#include "nybble/model_file.h"
#include "nybble/weights_source.h"

namespace nybble::models {

// A model on the host, whose weights have not been read yet.
struct Checkpoint {
  Config config = {};
  std::map<std::string, WeightsSource> tensors = {};  // By GGUF's names.

  // As a file holds them.
  std::int64_t bytes() const;
};

absl::StatusOr<Checkpoint> ReadCheckpoint(const ModelFile& file);

// Random weights in Llama-3-8B's shapes, and in the formats that llama.cpp's Q4_K_M gives them.
absl::StatusOr<Checkpoint> RandomLlama3();

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ARCHITECTURES_CHECKPOINT_H_
