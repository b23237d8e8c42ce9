#ifndef NYBBLE_MODELS_ENGINE_BATCHER_H_
#define NYBBLE_MODELS_ENGINE_BATCHER_H_

#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "models/engine/draft_model.h"
#include "models/engine/reply.h"
#include "models/engine/runner.h"
#include "models/engine/scheduler.h"

namespace nybble::models {

// The engine as one thread sees it: takes each request's chunks from the scheduler to the runner,
// and their results to its reply.
class Batcher {
 public:
  Batcher(Runner runner, std::optional<DraftModel> draft_model);

  const EngineOptions& options() const { return runner_.options(); }
  EngineUsage Usage() const;
  // OK until the device is lost.
  const absl::Status& health() const { return health_; }

  void Add(Reply reply);
  void Cancel(RequestId id);
  // Also returns the outputs of the requests that those two ended.
  std::vector<Output> Step();

 private:
  void Compute(std::span<const Chunk> batch, bool may_guess);
  bool GoesOnAlone(const Chunk& chunk) const;
  // Computes the chunks with guesses after them. If it returns false, they are still to be
  // computed.
  bool Speculate(std::span<Chunk> chunks);
  // One for each chunk, with its pages. None unless some have room for a guess.
  std::vector<Draft> StartDrafts(std::span<Chunk> chunks);
  absl::StatusOr<std::vector<Draw>> Check(std::span<Draft> drafts);
  // The last `guesses` of the chunk's tokens are not the request's yet.
  void Accept(Chunk chunk, std::span<Draw> draws, std::int64_t guesses = 0);
  void Fail(RequestId id, const absl::Status& status);
  // Takes the request's output, and lets go of the request if that is its last.
  void Report(RequestId id);

  Runner runner_;
  std::optional<DraftModel> draft_model_;
  Scheduler scheduler_;
  std::map<RequestId, Reply> replies_;
  std::vector<Output> outputs_;
  absl::Status health_;
  std::int64_t drafted_tokens_ = 0;
  std::int64_t accepted_tokens_ = 0;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_BATCHER_H_
