#ifndef NYBBLE_MODELS_ENGINE_SEQUENCE_H_
#define NYBBLE_MODELS_ENGINE_SEQUENCE_H_

#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/architectures/decoder.h"
#include "models/architectures/loader.h"
#include "models/architectures/model.h"
#include "models/text/token.h"
#include "nybble/compute_backend.h"

namespace nybble::models {

// The tokens that a model has read, and what it predicts from them. Every call is complete on
// return, and one that fails leaves the size as it was. One thread uses it at a time.
class Sequence {
 public:
  // Is handed the logits that follow the token with that index among those appended.
  using LogitsVisitor = std::function<void(std::int64_t index, std::span<const float> logits)>;

  // The backend and the model must outlive it. It runs one step, and then captures that.
  static absl::StatusOr<Sequence> Create(ComputeBackend& backend, const Model& model,
                                         const DecoderOptions& options);

  std::int64_t size() const { return size_; }
  std::int64_t capacity() const { return options_.context; }
  // Forgets all but that many of the first tokens.
  void Truncate(std::int64_t size);

  // Returns the likeliest token to follow. A single token replays the captured step, and more go in
  // batches. ResourceExhausted if they do not fit, and DataLoss if the logits are not finite.
  absl::StatusOr<Token> Append(std::span<const Token> tokens,
                               const ProgressFunction& progress = {});
  // The logits that the last `Append` chose from. They are valid until the next call.
  absl::StatusOr<std::span<const float>> Logits();

  // Appends the tokens, and visits the logits of each from index `first` on.
  absl::Status AppendAndVisit(std::span<const Token> tokens, std::int64_t first,
                              const LogitsVisitor& visit);

 private:
  // Memory on the device, and as much that the host can reach.
  struct Mirrored {
    Buffer device;
    Buffer host;
  };
  // Is given a batch's place among the tokens.
  using BatchFunction = std::function<absl::Status(std::int64_t first, std::int64_t count)>;

  Sequence(ComputeBackend& backend, const Model& model, const DecoderOptions& options,
           Decoder decoder)
      : backend_(&backend), model_(&model), options_(options), decoder_(std::move(decoder)) {}

  absl::Status Reserve(Mirrored& memory, std::int64_t bytes);
  absl::Status Capture();
  absl::Status InBatches(std::span<const Token> tokens, const BatchFunction& queue);
  void Stage(std::span<const Token> tokens, std::int64_t position);
  absl::Status QueueLayers(std::int64_t count, std::int64_t wanted);
  absl::Status QueuePrediction(std::int64_t count);
  absl::StatusOr<std::span<const float>> Fetch(const Mirrored& logits, std::int64_t rows);
  // Waits even if queueing failed, so that no work is left that uses the host's memory.
  absl::Status Wait(absl::Status queued);

  ComputeBackend* backend_;
  const Model* model_;
  DecoderOptions options_;
  Decoder decoder_;
  std::int64_t size_ = 0;
  Mirrored inputs_;  // A batch's tokens, and right after them their positions.
  Mirrored logits_;
  Mirrored likeliest_;
  Mirrored visited_logits_;
  Graph step_;
  Stream stream_;  // Last, so that it waits for its work before the memory is freed.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_SEQUENCE_H_
