#ifndef NYBBLE_MODELS_BLOCKS_MODEL_H_
#define NYBBLE_MODELS_BLOCKS_MODEL_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "models/blocks/flow.h"
#include "models/blocks/loader.h"
#include "models/blocks/tensors.h"
#include "models/checkpoints/checkpoint.h"
#include "nybble/compute_backend.h"
#include "nybble/token.h"

namespace nybble::models {

// A model's weights on a device. They never change, so any number of sequences may share them.
struct Model {
  Config config = {};
  const Weights* embeddings = nullptr;
  const TensorView* embedding_scale = nullptr;  // Null if it is one.
  Layer input = {};  // Empty, or what comes between the embeddings and the first layer.
  std::vector<Layer> layers = {};
  Norm output_norm = {};
  const Weights* output = nullptr;  // It may be `embeddings`.
  const TensorView* output_bias = nullptr;
  DeviceTensors tensors = {};  // What all the above point at.

  std::int64_t vocabulary_size() const { return embeddings->info().outputs; }
  absl::Status CheckTokens(std::span<const Token> tokens) const;
};

// Checks every tensor against the configuration before it packs the first.
absl::StatusOr<Model> Load(ComputeBackend& backend, const Checkpoint& checkpoint,
                           const ProgressFunction& progress = {});

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_MODEL_H_
