#ifndef NYBBLE_TESTS_MODELS_LOADED_MODEL_H_
#define NYBBLE_TESTS_MODELS_LOADED_MODEL_H_

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "models/engine/sequence.h"
#include "models/text/tokenizer.h"
#include "nybble/model_file.h"
#include "tests/formats/test_files.h"
#include "tests/models/test_models.h"

namespace nybble::testing {

using Tokens = std::vector<models::Token>;

struct LoadedModel {
  static absl::StatusOr<LoadedModel> From(ComputeBackend& backend, const std::string& path,
                                          const models::DecoderOptions& options = {.context = 64}) {
    NYBBLE_ASSIGN_OR_RETURN(const ModelFile file, ModelFile::Open(path));
    NYBBLE_ASSIGN_OR_RETURN(const models::Checkpoint checkpoint, models::ReadCheckpoint(file));
    NYBBLE_ASSIGN_OR_RETURN(models::Tokenizer tokenizer, models::Tokenizer::Read(file.metadata()));
    NYBBLE_ASSIGN_OR_RETURN(models::Model loaded, models::Load(backend, checkpoint));
    auto model = std::make_unique<models::Model>(std::move(loaded));
    NYBBLE_ASSIGN_OR_RETURN(models::Sequence sequence,
                            models::Sequence::Create(backend, *model, options));
    return LoadedModel{std::move(tokenizer), std::move(model), std::move(sequence)};
  }
  static absl::StatusOr<LoadedModel> From(ComputeBackend& backend, const TestModel& model,
                                          const models::DecoderOptions& options = {.context = 64}) {
    return From(backend, TempFolder().Write("m.gguf", model.Gguf()), options);
  }

  absl::StatusOr<std::vector<float>> LogitsAfter(std::span<const models::Token> tokens) {
    NYBBLE_RETURN_IF_ERROR(sequence.Append(tokens).status());
    NYBBLE_ASSIGN_OR_RETURN(const std::span<const float> logits, sequence.Logits());
    return std::vector(logits.begin(), logits.end());
  }

  models::Tokenizer tokenizer;
  std::unique_ptr<models::Model> model;
  models::Sequence sequence;
};

// Tokens of a `RandomModel`.
inline Tokens SomeTokens(int count) {
  Tokens tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = i * 37 % 269;
  return tokens;
}

}  // namespace nybble::testing

#endif  // NYBBLE_TESTS_MODELS_LOADED_MODEL_H_
