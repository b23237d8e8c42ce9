#ifndef NYBBLE_MODELS_BLOCKS_MODEL_H_
#define NYBBLE_MODELS_BLOCKS_MODEL_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "models/blocks/flow.h"
#include "models/blocks/loader.h"
#include "models/blocks/tensors.h"
#include "models/checkpoints/checkpoint.h"
#include "nybble/compute_backend.h"
#include "nybble/models.h"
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
  std::array<DeviceTensors, 2> tensors = {};  // What all the above point at.
  Placement placement = {};
  std::unique_ptr<ComputeBackend> host = nullptr;  // Null unless the placement uses it.
  Communicator ranks = {};  // If there are several, the layers are this rank's parts.

  std::int64_t vocabulary_size() const { return embeddings->info().outputs; }
  absl::Status CheckTokens(std::span<const Token> tokens) const;
};

// Whether every tensor has its place and its shape. It reads only vectors.
absl::Status CheckTensors(const Checkpoint& checkpoint);

// Does the same before it packs the first. `host` is null unless the placement uses it.
absl::StatusOr<Model> Load(ComputeBackend& backend, const Checkpoint& checkpoint,
                           const Placement& placement = {},
                           std::unique_ptr<ComputeBackend> host = nullptr,
                           const ProgressFunction& progress = {});

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_MODEL_H_
