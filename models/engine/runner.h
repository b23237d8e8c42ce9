#ifndef NYBBLE_MODELS_ENGINE_RUNNER_H_
#define NYBBLE_MODELS_ENGINE_RUNNER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/blocks/decoder.h"
#include "models/engine/lockstep.h"
#include "models/engine/logit_cap.h"
#include "models/engine/sampler.h"
#include "models/engine/scheduler.h"
#include "models/engine/staging.h"

namespace nybble::models {

// The engine's side on the device: its memory, its stream and its graphs.
class Runner {
 public:
  // The options are valid. The backend and the model must outlive it. Every rank makes this call
  // and `Run`, and all fail if one does.
  static absl::StatusOr<Runner> Create(ComputeBackend& backend, const Model& model,
                                       EngineOptions options);

  // With the cache's size filled in.
  const EngineOptions& options() const { return options_; }
  CacheTokens cache_tokens() const { return cache_tokens_; }
  // Zero unless the layers with a window have pages of their own.
  int window() const {
    return cache_tokens_.local < cache_tokens_.global ? model_->config.widest_window() : 0;
  }
  // A random number, which every rank has alike.
  std::uint64_t entropy() const { return entropy_; }

  // Reads the chunks into their pages, and makes a draw for each token that they want, in order. It
  // is complete on return, even if it fails, and can then be tried again.
  absl::Status Run(std::span<const Chunk> chunks, std::span<Draw> draws);

 private:
  // How a batch is laid out. A step of decoding is padded to one of a few, which each have a graph.
  struct Shape {
    std::int64_t tokens = 0;
    std::int64_t sequences = 0;
    std::int64_t longest = 0;
    std::int64_t draws = 0;
    std::int64_t pages = 0;  // The most that a sequence may have.
    bool has_graph = false;

    friend auto operator<=>(const Shape&, const Shape&) = default;
  };

  Runner(ComputeBackend& backend, const Model& model, const EngineOptions& options, Decoder decoder,
         Sampler sampler)
      : backend_(&backend),
        model_(&model),
        options_(options),
        decoder_(std::move(decoder)),
        sampler_(std::move(sampler)) {}

  // Each of these two may fail on one rank alone.
  static absl::StatusOr<Runner> Prepare(ComputeBackend& backend, const Model& model,
                                        const EngineOptions& options);
  absl::Status AllocateCache();

  Shape ShapeOf(std::span<const Chunk> chunks) const;
  absl::StatusOr<Pass> Stage(const Shape& shape, std::span<const Chunk> chunks,
                             std::span<const Draw> draws);
  Pass OnHost(Pass pass) const;
  absl::Status Queue(const Shape& shape, const Pass& pass, std::span<Draw> draws);
  absl::Status QueueDecoding(const Shape& shape, const Pass& pass, const TensorView& logits);
  // For as many draws from `first` on as there are rows of logits.
  absl::Status QueueDraws(std::span<Draw> draws, std::int64_t first, const TensorView& logits);
  std::int64_t RowsAtOnce() const;  // Of logits.
  absl::Status ReserveLogits(std::int64_t rows);

  ComputeBackend* backend_;
  const Model* model_;
  EngineOptions options_;
  Decoder decoder_;
  LogitCap cap_;
  Sampler sampler_;
  Lockstep lockstep_;
  std::uint64_t entropy_ = 0;
  CacheTokens cache_tokens_;
  KvCache cache_;
  Staging inputs_;
  std::vector<RowRun> wanted_;
  Buffer logits_;
  bool needs_clearing_ = true;
  // A shape is first run uncaptured, which grows the scratch and loads the kernels.
  std::map<Shape, std::optional<Graph>> graphs_;
  Stream stream_;  // Last, so that it waits for its work before the memory is freed.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_RUNNER_H_
