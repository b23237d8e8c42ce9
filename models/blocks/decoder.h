#ifndef NYBBLE_MODELS_BLOCKS_DECODER_H_
#define NYBBLE_MODELS_BLOCKS_DECODER_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/blocks/kv_cache.h"
#include "models/blocks/matrices.h"
#include "models/blocks/model.h"
#include "models/blocks/pass.h"
#include "nybble/compute_backend.h"
#include "nybble/models.h"

namespace nybble::models {

// A model's forward pass. It only queues work, and reads a pass's views on the device, so all of it
// can be captured.
class Decoder {
 public:
  // The model must outlive it, and it must outlive its work.
  static absl::StatusOr<Decoder> Create(ComputeBackend& backend, const Model& model,
                                        const EngineOptions& options);

  // Rows that belong to no sequence use what attention left there before. This makes that zero.
  absl::Status Clear(Stream& stream) const { return stream.Run(Fill{.to = heads_}); }
  // Returns the states of the wanted tokens, in order.
  absl::StatusOr<TensorView> RunLayers(Stream& stream, const KvCache& cache,
                                       const Pass& pass) const;
  // The logits are not capped yet.
  absl::Status RunOutput(Stream& stream, const TensorView& states, const TensorView& logits) const;

 private:
  Decoder(ComputeBackend& backend, const Model& model, const EngineOptions& options)
      : model_(&model), options_(options), memory_(backend) {}

  void Walk(Flow& flow) const;

  const Model* model_;
  EngineOptions options_;
  Matrices memory_;  // What `heads_` borrows.
  TensorView heads_;
  Buffer workspace_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_DECODER_H_
