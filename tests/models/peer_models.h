// The models that make_models.py wrote, with their logits after each of the last few of 40 tokens.

#ifndef NYBBLE_TESTS_MODELS_PEER_MODELS_H_
#define NYBBLE_TESTS_MODELS_PEER_MODELS_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "nybble/model_file.h"
#include "tests/models/loaded_model.h"

namespace nybble::testing {

using Logits = std::vector<float>;

inline constexpr int kScoredPositions = 6;
// The logits' root mean square is about 1. The cache's f16 alone moves them by up to 0.004.
inline constexpr float kHighBound = 0.01F;
inline constexpr float kDefaultBound = 0.025F;

// By model, and then by whose they are.
inline const std::map<std::string, std::map<std::string, Logits>>& PeerLogits() {
  static const auto all = [] {
    std::map<std::string, std::map<std::string, Logits>> logits;
    const ModelFile file = ModelFile::Open(Fixture("models/logits.safetensors")).value();
    for (const TensorInfo& tensor : file.tensors()) {
      const std::size_t slash = tensor.name.find('/');
      logits[tensor.name.substr(0, slash)][tensor.name.substr(slash + 1)] =
          file.ReadFloats(tensor.name).value();
    }
    return logits;
  }();
  return all;
}

// Its folder, and its GGUF file if it has one.
inline std::vector<std::string> PathsOf(const std::string& name) {
  const std::string folder = Fixture("models/" + name);
  if (!PeerLogits().at(name).contains("llama.cpp")) return {folder};
  return {folder, folder + ".gguf"};
}

inline Tokens FixtureTokens(int count = 40) {
  Tokens tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = i * 37 % 47;
  return tokens;
}

// Its last `steps` tokens go one at a time.
inline Request Scoring(const Tokens& tokens, int steps) {
  const Tokens prompt(tokens.begin(), tokens.end() - steps);
  return {.prompt = prompt,
          .most_tokens = steps + 1,
          .stop_at_end = false,
          .forced = {tokens.end() - steps, tokens.end()},
          .logits = true,
          .predict_from = std::min(std::ssize(prompt), std::ssize(tokens) - kScoredPositions + 1)};
}

inline Logits LastLogits(const Output& output) {
  Logits logits;
  for (const Prediction& prediction : std::span(output.predictions).last(kScoredPositions)) {
    logits.insert(logits.end(), prediction.logits.begin(), prediction.logits.end());
  }
  return logits;
}

// Infinite if either has a NaN.
inline float Distance(const Logits& first, const Logits& second) {
  float largest = first.size() == second.size() ? 0 : INFINITY;
  for (std::size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    const float difference = std::abs(first[i] - second[i]);
    largest = std::isnan(difference) ? INFINITY : std::max(largest, difference);
  }
  return largest;
}

// Some requests at once, which begin alike. Returns the largest distance of any from `expected`.
inline absl::StatusOr<float> DistanceInABatch(LoadedModel& loaded, const Logits& expected) {
  for (const int steps : {30, 0, 12, 3, 39}) {
    NYBBLE_RETURN_IF_ERROR(loaded.engine.Submit(Scoring(FixtureTokens(), steps)).status());
  }
  float largest = 0;
  for (const auto& [id, output] : loaded.Drain()) {
    NYBBLE_RETURN_IF_ERROR(output.status);
    largest = std::max(largest, Distance(LastLogits(output), expected));
  }
  return largest;
}

}  // namespace nybble::testing

#endif  // NYBBLE_TESTS_MODELS_PEER_MODELS_H_
