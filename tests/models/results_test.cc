// Whole models on every backend, beside what llama.cpp b9222 gives.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <iterator>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "models/engine/generate.h"
#include "models/engine/perplexity.h"
#include "tests/formats/every_backend.h"
#include "tests/models/loaded_model.h"
#include "tests/support/test_data.h"

namespace nybble::testing {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

// Each line has a variant's name, and its logits after `SomeTokens(40)` without flash attention.
std::map<std::string, std::vector<float>> ExpectedLogits() {
  std::map<std::string, std::vector<float>> logits;
  std::istringstream lines(ReadFile(Fixture("llama_cpp_logits.txt")));
  for (std::string name, values; lines >> name && std::getline(lines, values);) {
    std::istringstream numbers(values);
    logits[name].assign(std::istream_iterator<float>(numbers), {});
  }
  return logits;
}

class Models : public OnEveryBackend {
 protected:
  // Reads 39 tokens in batches and one in a step, and then all 40 as a prompt.
  void ExpectLogits(const models::DecoderOptions& options, float tolerance) {
    const Tokens tokens = SomeTokens(40);
    const std::map<std::string, std::vector<float>> expected = ExpectedLogits();
    for (const auto& [name, variant] : ModelVariants()) {
      SCOPED_TRACE(name);
      ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, variant, options));
      for (const int known : {39, 0}) {
        loaded.sequence.Truncate(0);
        if (known != 0) {
          ASSERT_OK(loaded.sequence.Append(std::span(tokens).first(known)));
        }
        ASSERT_OK_AND_ASSIGN(const std::vector<float> logits,
                             loaded.LogitsAfter(std::span(tokens).subspan(known)));
        EXPECT_THAT(logits, Pointwise(FloatNear(tolerance), expected.at(name)));
      }
    }
  }
};

TEST_P(Models, Stories260KGivesItsFirstTokens) {
  TEST_DATA_OR_SKIP(path, "gguf/go-llama/stories260K.gguf");
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, path));
  ASSERT_OK_AND_ASSIGN(
      const models::Generation result,
      models::Generate(loaded.sequence, loaded.tokenizer, Tokens{1}, {.most_tokens = 32}));
  EXPECT_EQ(result.tokens, (Tokens{403, 407, 261, 378, 432, 383, 286, 261, 376, 298, 315,
                                   421, 395, 317, 426, 338, 401, 396, 267, 337, 410, 408,
                                   419, 292, 411, 322, 265, 282, 295, 433, 426, 385}));
}

TEST_P(Models, QuantizedStoriesContinueAPrompt) {
  TEST_DATA_OR_SKIP(path, "stories-q4_k_m.gguf");
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, path));
  ASSERT_OK_AND_ASSIGN(const Tokens prompt, loaded.tokenizer.Encode("Once upon a time"));
  ASSERT_OK_AND_ASSIGN(
      const models::Generation result,
      models::Generate(loaded.sequence, loaded.tokenizer, prompt, {.most_tokens = 40}));
  EXPECT_EQ(result.text,
            ", there was a little girl named Lily. She loved to play outside in the park. One day, "
            "she saw a big, red ball.");
}

// The logits' root mean square is 1.1. llama.cpp rounds attention's operands to f16, which alone
// moves them by up to 0.005.
TEST_P(Models, EachVariantGivesTheLogitsOfLlamaCpp) {
  ExpectLogits({.context = 40, .batch = 16, .precision = Precision::kHigh}, 0.005F);
  ExpectLogits({.context = 64}, 0.02F);
}

TEST_P(Models, ActivationsMayBeF16) {
  ExpectLogits({.context = 64, .activations = DType::kF16}, 0.02F);
}

// The figures are those of llama-perplexity -c 300 on this text.
TEST_P(Models, PerplexityIsThatOfLlamaCpp) {
  std::string text;
  for (int i = 0; i < 250; ++i) text += std::to_string(i * i % 1000) + (i % 2 != 0 ? "a" : "b");
  for (const int batch : {512, 100}) {
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, RandomModel("qwen2"),
                                                               {.context = 300, .batch = batch}));
    ASSERT_OK_AND_ASSIGN(const Tokens tokens, loaded.tokenizer.Encode(text));
    ASSERT_OK_AND_ASSIGN(const models::Perplexity result,
                         models::MeasurePerplexity(loaded.sequence, tokens, 1));
    EXPECT_NEAR(result.value, 361.94, 0.5);
    EXPECT_NEAR(result.standard_error, 17.24, 0.1);
    EXPECT_EQ(result.windows, 3);
    EXPECT_EQ(result.scored_tokens, 3 * 149);
  }
}

INSTANTIATE_ON_EVERY_BACKEND(Models);

}  // namespace
}  // namespace nybble::testing
