#ifndef NYBBLE_MODELS_BLOCKS_DECODER_H_
#define NYBBLE_MODELS_BLOCKS_DECODER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/blocks/kv_cache.h"
#include "models/blocks/matrices.h"
#include "models/blocks/model.h"
#include "models/blocks/pass.h"
#include "nybble/compute_backend.h"
#include "nybble/models.h"

namespace nybble::models {

// A model's forward pass. On one device it only queues work, and reads a pass's views there, so all
// of it can be captured. A model that has a part on the host waits wherever x crosses over.
class Decoder {
 public:
  // The model must outlive it, and it must outlive its work.
  static absl::StatusOr<Decoder> Create(ComputeBackend& backend, const Model& model,
                                        const EngineOptions& options);

  // Rows that belong to no sequence use what attention left there before. This makes that zero.
  absl::Status Clear(Stream& stream) const { return stream.Run(Fill{.to = device_.heads}); }
  // Returns the states of the wanted tokens, in order. `on_host` is the same pass in host memory.
  absl::StatusOr<TensorView> RunLayers(Stream& stream, const KvCache& cache, const Pass& pass,
                                       const Pass& on_host);
  // The logits are not capped yet.
  absl::Status RunOutput(Stream& stream, const TensorView& states, const TensorView& logits) const;

 private:
  struct Memory {
    TensorView heads;
    Buffer workspace;
  };
  struct Walked {
    TensorView states;
    std::int64_t device_bytes;  // Of the workspaces.
    std::int64_t host_bytes;
  };

  Decoder(ComputeBackend& backend, const Model& model, const EngineOptions& options)
      : model_(&model), options_(options), matrices_(backend) {}

  // With no stream it only measures.
  absl::StatusOr<Walked> Walk(Stream* stream, const KvCache* cache, const Pass& pass,
                              const Pass& on_host);

  const Model* model_;
  EngineOptions options_;
  Matrices matrices_;  // What the heads borrow.
  Memory device_;
  Memory host_;  // Pinned, which makes the copies of x quick.
  Stream host_stream_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_BLOCKS_DECODER_H_
