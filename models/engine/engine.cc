// The engine's public face, which any thread may call.

#include <algorithm>
#include <iterator>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "models/engine/batcher.h"
#include "models/engine/lockstep.h"
#include "models/engine/options.h"
#include "nybble/models.h"

namespace nybble {

void Output::Append(Output next) {
  tokens.insert(tokens.end(), next.tokens.begin(), next.tokens.end());
  text += next.text;
  std::ranges::move(next.predictions, std::back_inserter(predictions));
  id = next.id;
  read_tokens = next.read_tokens;
  reused_tokens = next.reused_tokens;
  drafted_tokens = next.drafted_tokens;
  accepted_tokens = next.accepted_tokens;
  finish = next.finish;
  status = std::move(next.status);
}

class Engine::State {
 public:
  State(std::shared_ptr<const LanguageModel::State> model, models::Runner runner,
        std::optional<models::DraftModel> draft_model)
      : model_(std::move(model)),
        entropy_(runner.entropy()),
        batcher_(std::move(runner), std::move(draft_model)) {}

  const EngineOptions& options() const { return batcher_.options(); }

  EngineUsage Usage() const {
    const std::lock_guard lock(mutex_);
    return usage_;
  }
  bool IsIdle() const {
    const std::lock_guard lock(mutex_);
    return usage_.waiting + usage_.running == 0 && undelivered_.empty();
  }

  // The outputs of a request that `is_collected` are joined, for `Collect` alone.
  absl::StatusOr<RequestId> Submit(Request request, bool is_collected) {
    NYBBLE_RETURN_IF_ERROR(models::CheckRequest(request, model_->model, options().context));
    const std::lock_guard lock(mutex_);
    NYBBLE_RETURN_IF_ERROR(health_);
    const RequestId id = ++last_id_;
    if (!request.sampling.seed) request.sampling.seed = models::Digest(entropy_, id);
    if (is_collected) collected_[id] = {};
    submitted_.emplace_back(id, std::move(request));
    ++usage_.waiting;
    return id;
  }

  absl::Status Cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    cancelled_.push_back(id);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Output>> Step() {
    const std::lock_guard turn(turn_);
    NYBBLE_RETURN_IF_ERROR(Advance());
    const std::lock_guard lock(mutex_);
    return std::exchange(undelivered_, {});
  }

  absl::StatusOr<Output> Collect(RequestId id) {
    for (;;) {
      const std::lock_guard turn(turn_);
      if (const std::lock_guard lock(mutex_); collected_.at(id).is_finished()) {
        return std::move(collected_.extract(id).mapped());
      }
      NYBBLE_RETURN_IF_ERROR(Advance());
    }
  }

 private:
  // One step, in the caller's turn. If the host's memory runs out, it is left half done for good.
  absl::Status Advance() {
    NYBBLE_RETURN_IF_ERROR(breakdown_);
    breakdown_ = CatchOutOfMemory([&] {
      TakeMessages();
      Deliver(batcher_.Step());
      return absl::OkStatus();
    });
    const std::lock_guard lock(mutex_);
    health_.Update(breakdown_);
    return breakdown_;
  }

  void TakeMessages() {
    std::unique_lock lock(mutex_);
    auto submitted = std::exchange(submitted_, {});
    const auto cancelled = std::exchange(cancelled_, {});
    lock.unlock();
    for (auto& [id, request] : submitted) {
      batcher_.Add(models::Reply(id, std::move(request), *model_, options().context));
    }
    for (const RequestId id : cancelled) batcher_.Cancel(id);
  }

  void Deliver(std::vector<Output> outputs) {
    const std::lock_guard lock(mutex_);
    for (Output& output : outputs) {
      if (const auto found = collected_.find(output.id); found != collected_.end()) {
        found->second.Append(std::move(output));
      } else {
        undelivered_.push_back(std::move(output));
      }
    }
    health_ = batcher_.health();
    usage_ = batcher_.Usage();
    usage_.waiting += std::ssize(submitted_);
  }

  const std::shared_ptr<const LanguageModel::State> model_;
  const std::uint64_t entropy_;

  std::mutex turn_;  // Held through a step. It guards the next two.
  models::Batcher batcher_;
  absl::Status breakdown_;

  mutable std::mutex mutex_;  // Held only briefly. It guards the rest.
  RequestId last_id_ = 0;
  std::vector<std::pair<RequestId, Request>> submitted_;
  std::vector<RequestId> cancelled_;
  std::vector<Output> undelivered_;
  absl::flat_hash_map<RequestId, Output> collected_;
  EngineUsage usage_;
  absl::Status health_;
};

absl::StatusOr<Engine> Engine::Create(const LanguageModel& model, const EngineOptions& options) {
  return CatchOutOfMemory([&]() -> absl::StatusOr<Engine> {
    NYBBLE_RETURN_IF_ERROR(
        models::AgreeOn(model.state()->model.ranks, models::CheckOptions(options)));
    const EngineOptions used = models::AsUsed(options, model.trained_context());
    const LanguageModel::State& loaded = *model.state();
    const LanguageModel::State* draft =
        used.draft_model ? used.draft_model->state().get() : nullptr;
    NYBBLE_RETURN_IF_ERROR(
        models::AgreeOn(loaded.model.ranks, models::CheckDrafting(loaded, draft, used)));
    NYBBLE_ASSIGN_OR_RETURN(models::Runner runner,
                            models::Runner::Create(*loaded.backend, loaded.model, used,
                                                   draft != nullptr ? &draft->model : nullptr));
    std::optional<models::DraftModel> draft_model;
    if (draft != nullptr) {
      NYBBLE_ASSIGN_OR_RETURN(draft_model, models::DraftModel::Create(*draft, runner));
    }
    return Engine(
        std::make_unique<State>(model.state(), std::move(runner), std::move(draft_model)));
  });
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineOptions& Engine::options() const { return state_->options(); }
EngineUsage Engine::Usage() const { return state_->Usage(); }
bool Engine::IsIdle() const { return state_->IsIdle(); }

absl::StatusOr<RequestId> Engine::Submit(Request request) {
  return CatchOutOfMemory(
      [&] { return state_->Submit(std::move(request), /*is_collected=*/false); });
}

void Engine::Cancel(RequestId id) {
  // With no memory for an id, the next step fails anyway.
  CatchOutOfMemory([&] { return state_->Cancel(id); }).IgnoreError();
}

absl::StatusOr<std::vector<Output>> Engine::Step() { return state_->Step(); }

absl::StatusOr<Output> Engine::Generate(Request request) {
  return CatchOutOfMemory([&]() -> absl::StatusOr<Output> {
    NYBBLE_ASSIGN_OR_RETURN(const RequestId id,
                            state_->Submit(std::move(request), /*is_collected=*/true));
    NYBBLE_ASSIGN_OR_RETURN(Output output, state_->Collect(id));
    NYBBLE_RETURN_IF_ERROR(output.status);
    return output;
  });
}

}  // namespace nybble
