#ifndef NYBBLE_MODELS_ENGINE_BATCHER_H_
#define NYBBLE_MODELS_ENGINE_BATCHER_H_

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "models/engine/reply.h"
#include "models/engine/runner.h"
#include "models/engine/scheduler.h"

namespace nybble::models {

// The engine as one thread sees it: takes each request's chunks from the scheduler to the runner,
// and their results to its reply.
class Batcher {
 public:
  explicit Batcher(Runner runner);

  const EngineOptions& options() const { return runner_.options(); }
  EngineUsage Usage() const;
  // OK until the device is lost.
  const absl::Status& health() const { return health_; }

  void Add(Reply reply);
  void Cancel(RequestId id);
  // Also returns the outputs of the requests that those two ended.
  std::vector<Output> Step();

 private:
  void Compute(std::span<const Chunk> batch);
  bool GoesOnAlone(const Chunk& chunk) const;
  void Accept(const Chunk& chunk, std::span<Draw> draws);
  void Fail(RequestId id, const absl::Status& status);
  // Takes the request's output, and lets go of the request if that is its last.
  void Report(RequestId id);

  Runner runner_;
  Scheduler scheduler_;
  std::map<RequestId, Reply> replies_;
  std::vector<Output> outputs_;
  absl::Status health_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_BATCHER_H_
