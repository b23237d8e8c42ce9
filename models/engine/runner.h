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
#include "models/engine/step_inputs.h"
#include "models/engine/step_shape.h"

namespace nybble::models {

// The engine's side on the device: its memory, its stream and its graphs.
class Runner {
 public:
  // The options are valid. The backend and the model must outlive it. Every rank makes this call
  // and `Run`, and all fail if one does. It leaves memory for `draft`, unless that is null.
  static absl::StatusOr<Runner> Create(ComputeBackend& backend, const Model& model,
                                       const EngineOptions& options, const Model* draft);
  // One for a draft model, whose every layer has the other's global pages.
  static absl::StatusOr<Runner> CreateBeside(const Runner& other, ComputeBackend& backend,
                                             const Model& model);

  const Model& model() const { return *model_; }
  // With the cache's size filled in.
  const EngineOptions& options() const { return options_; }
  CacheTokens cache_tokens() const { return cache_tokens_; }
  // Zero unless the layers with a window have pages of their own.
  int window() const {
    return cache_tokens_.local < cache_tokens_.global ? model_->config.widest_window() : 0;
  }
  // A random number, which every rank has alike.
  std::uint64_t entropy() const { return entropy_; }

  // Reads the chunks into their pages, and makes a draw for each token that they want, in order.
  // That is complete on return, even if it fails, and can then be tried again.
  //
  // `goes_on` says that the next call is likely to read only the token that this one draws. The
  // device may then start on that at once, and so need not wait for the host.
  absl::Status Run(std::span<const Chunk> chunks, std::span<Draw> draws, bool goes_on = false);

 private:
  // A token whose logits are queued before any call has asked for them.
  struct Ahead {
    RequestId id;
    std::int64_t position;
    Token token;

    bool IsAllOf(std::span<const Chunk> chunks) const;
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

  bool IsOnCpu() const { return backend_->Describe().backend == "cpu"; }
  StepShape ShapeOf(std::span<const Chunk> chunks) const;
  const Graph* FindGraph(const StepShape& shape) const;
  // It waits for the work, but leaves alone a failure that was only that work's.
  absl::Status Abandon();
  absl::StatusOr<Pass> Send(const StepShape& shape, std::span<const Chunk> chunks);
  absl::Status QueueUncaptured(const StepShape& shape, const Pass& pass, std::span<Draw> draws);
  absl::Status QueueDecoding(const StepShape& shape, const Pass& pass);
  bool CanRunAhead(const StepShape& shape, const Chunk& chunk, std::span<const Draw> draws) const;
  // Queues the draw and then the next token's pass, and waits for the draw alone.
  absl::Status DrawAndRunAhead(const StepShape& shape, Chunk chunk, std::span<Draw> draws);
  // For as many draws from `first` on as there are rows of logits.
  absl::Status QueueDraws(std::span<Draw> draws, std::int64_t first, const TensorView& logits);
  std::int64_t RowsAtOnce() const;  // Of logits.
  TensorView Logits(std::int64_t rows) const {
    return logits_.View(DType::kF32, rows, model_->vocabulary_size());
  }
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
  StepInputs inputs_;
  Buffer logits_;
  // That of the last step, unless it failed, met a NaN or was abandoned.
  std::optional<StepShape> sound_shape_;
  std::optional<Ahead> ahead_;
  // A shape is first run uncaptured, which grows the scratch and loads the kernels.
  std::map<StepShape, std::optional<Graph>> graphs_;
  Stream stream_;  // Last, so that it waits for its work before the memory is freed.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_RUNNER_H_
