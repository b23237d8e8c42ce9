#ifndef NYBBLE_MODELS_ENGINE_DRAFT_MODEL_H_
#define NYBBLE_MODELS_ENGINE_DRAFT_MODEL_H_

#include <cstdint>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/engine/draft.h"
#include "models/engine/runner.h"
#include "models/language_model.h"

namespace nybble::models {

// Whether the model's tokens can be guessed as the options ask. `draft` is their model, or null.
absl::Status CheckDrafting(const LanguageModel::State& model, const LanguageModel::State* draft,
                           const EngineOptions& options);

// A smaller model that guesses the engine's next tokens. Its cache has the same pages as the
// engine's, and it reads every token that the engine does. So one scheduler serves both.
//
// Every rank of the engine makes each call, and all fail if one does.
class DraftModel {
 public:
  // The draft must outlive it.
  static absl::StatusOr<DraftModel> Create(const LanguageModel::State& draft, const Runner& engine);

  absl::Status Read(std::span<const Chunk> chunks);
  // Adds up to `room` guesses to each. It reads all their tokens, but perhaps not the last guess.
  absl::Status Guess(std::span<Draft> drafts);
  // Reads the last guess of those that were right throughout. `draws` are the engine's for them
  // all.
  absl::Status CatchUp(std::span<const Draft> drafts, std::span<const Draw> draws);

 private:
  DraftModel(Runner runner, const Model& engine) : runner_(std::move(runner)), engine_(&engine) {}

  // Guesses after the token of that index, for the drafts that have come so far.
  absl::Status GuessAfter(std::int64_t index, std::span<Draft> drafts);
  absl::Status Run(std::span<const Chunk> chunks, std::span<Draw> draws, bool goes_on);
  absl::Status Agree(const absl::Status& status) const;

  Runner runner_;
  const Model* engine_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_DRAFT_MODEL_H_
