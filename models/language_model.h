// What a `LanguageModel` is made of, and the steps of loading one.

#ifndef NYBBLE_MODELS_LANGUAGE_MODEL_H_
#define NYBBLE_MODELS_LANGUAGE_MODEL_H_

#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "models/blocks/model.h"
#include "models/checkpoints/checkpoint.h"
#include "models/checkpoints/suggested_sampling.h"
#include "models/text/tokenizer.h"
#include "nybble/models.h"

namespace nybble {

struct LanguageModel::State {
  std::unique_ptr<ComputeBackend> backend;  // Its own, on the application's device.
  models::Model model;
  // Null for a model that is only timed, whose tokens have no text.
  std::shared_ptr<const models::Tokenizer> tokenizer;
  absl::StatusOr<models::SuggestedSampling> suggested;
};

namespace models {

// A file's headers, which are enough to refuse it before any weights are read.
struct OpenModel {
  // FailedPrecondition if it needs a splitting rule.
  static absl::StatusOr<OpenModel> Open(std::string_view path, const LanguageModelOptions& options);

  // It leaves room on the device for an engine with those options. Every rank makes this call.
  absl::StatusOr<LanguageModel> Load(ComputeBackend& backend, const LanguageModelOptions& options,
                                     EngineOptions engine) const;

  Checkpoint checkpoint;
  std::shared_ptr<const Tokenizer> tokenizer = nullptr;
  // The model runs without it, so a failure is only for those who ask.
  absl::StatusOr<SuggestedSampling> suggested = SuggestedSampling();
};

}  // namespace models
}  // namespace nybble

#endif  // NYBBLE_MODELS_LANGUAGE_MODEL_H_
