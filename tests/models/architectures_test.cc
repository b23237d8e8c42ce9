// Each architecture on every backend, beside transformers and llama.cpp.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tests/formats/every_backend.h"
#include "tests/models/loaded_model.h"
#include "tests/models/peer_models.h"

namespace nybble::testing {
namespace {

class Architectures : public OnEveryBackend {
 protected:
  absl::StatusOr<Logits> LogitsOf(const std::string& path, const std::string& lora = "",
                                  int count = 40) {
    NYBBLE_ASSIGN_OR_RETURN(const auto model, LanguageModel::Load(*backend_, path, {.lora = lora}));
    NYBBLE_ASSIGN_OR_RETURN(
        Engine engine,
        Engine::Create(
            model, {.context = count, .sequences = 1, .batch = 16, .precision = Precision::kHigh}));
    NYBBLE_ASSIGN_OR_RETURN(const Output output, engine.Generate(Scoring(FixtureTokens(count), 3)));
    return LastLogits(output);
  }
};

TEST_P(Architectures, GiveTheLogitsOfTransformersAndEachFeatureMatters) {
  ASSERT_EQ(PeerLogits().size(), 16);
  for (const auto& [name, expected] : PeerLogits()) {
    for (const std::string& path : PathsOf(name)) {
      SCOPED_TRACE(path);
      ASSERT_OK_AND_ASSIGN(const Logits logits, LogitsOf(path));
      EXPECT_LT(Distance(logits, expected.at("transformers")), kHighBound);
      for (const auto& [kind, other] : expected) {
        if (!kind.starts_with("without")) continue;
        EXPECT_GT(Distance(logits, other), 4 * kHighBound) << kind;
      }
    }
  }
}

TEST_P(Architectures, GiveTheLogitsOfLlamaCppWhereItHeedsTheFile) {
  const std::map<std::string, std::string> lapses = {{"gpt_oss", "without unrounded ramp"},
                                                     {"phi3_window", "without any window"}};
  for (const auto& [name, expected] : PeerLogits()) {
    if (!expected.contains("llama.cpp")) continue;
    ASSERT_OK_AND_ASSIGN(const Logits logits, LogitsOf(PathsOf(name).back()));
    const Logits& like = lapses.contains(name) ? expected.at(lapses.at(name)) : logits;
    EXPECT_LT(Distance(like, expected.at("llama.cpp")), kHighBound) << name;
  }
}

// With few pages some are read twice, and later ones take the pages of earlier ones.
TEST_P(Architectures, GiveThemInABatchAndFromCachedPages) {
  for (const auto& [name, expected] : PeerLogits()) {
    for (const bool reuses : {false, true}) {
      const std::string path = reuses ? PathsOf(name).back() : PathsOf(name).front();
      SCOPED_TRACE(path);
      ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, path,
                                                                 {.context = 64,
                                                                  .batch = 50,
                                                                  .cache_tokens = reuses ? 96 : 176,
                                                                  .reuse_prefixes = reuses}));
      ASSERT_OK_AND_ASSIGN(const float distance,
                           DistanceInABatch(loaded, expected.at("transformers")));
      EXPECT_LT(distance, kDefaultBound);
    }
  }
}

TEST_P(Architectures, LongRopeTakesItsShortTableInAShortContext) {
  for (const std::string& path : PathsOf("phi3")) {
    ASSERT_OK_AND_ASSIGN(const Logits logits, LogitsOf(path, "", 32));
    EXPECT_LT(Distance(logits, PeerLogits().at("phi3").at("short")), kHighBound) << path;
  }
}

// GGUF's Llama has the rows of q and k in another order, in the model and in the adapter.
TEST_P(Architectures, AnAdapterGivesTheLogitsOfPeft) {
  for (const auto& [name, lora] : {std::pair("llama", "llama_lora"),
                                   {"llama", "llama_lora.gguf"},
                                   {"gemma4_per_layer", "gemma4_per_layer_lora"}}) {
    for (const std::string& path : PathsOf(name)) {
      ASSERT_OK_AND_ASSIGN(const Logits logits,
                           LogitsOf(path, Fixture(std::string("models/") + lora)));
      EXPECT_LT(Distance(logits, PeerLogits().at(name).at("adapted")), kHighBound)
          << path << " with " << lora;
    }
  }
}

TEST_P(Architectures, AnAdapterOfADeltaNetNeedsItsOwnKindOfModel) {
  const std::string lora = Fixture("models/qwen35_lora");
  ASSERT_OK_AND_ASSIGN(const Logits logits, LogitsOf(PathsOf("qwen35").front(), lora));
  EXPECT_LT(Distance(logits, PeerLogits().at("qwen35").at("adapted")), kHighBound);
  EXPECT_THAT(LogitsOf(PathsOf("qwen35").back(), lora),
              StatusIs(absl::StatusCode::kUnimplemented, "delta net"));
}

// Only some of a batch's rows are capped. Each request's token must be what the cap would give it.
TEST_P(Architectures, EveryKindOfDrawSeesCappedLogits) {
  const Logits& all = PeerLogits().at("gemma4_per_layer").at("transformers");
  const Logits expected(all.end() - std::ssize(all) / kScoredPositions, all.end());
  const auto best = static_cast<Token>(std::ranges::max_element(expected) - expected.begin());
  const auto worst = static_cast<Token>(std::ranges::min_element(expected) - expected.begin());
  double sum = 0;
  for (const float logit : expected) sum += std::exp(logit);
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded,
                       LoadedModel::From(*backend_, PathsOf("gemma4_per_layer").front()));
  const auto submit = [&](Request request) {
    request.prompt = FixtureTokens();
    request.most_tokens = 1;
    return loaded.engine.Submit(request).value();
  };
  const RequestId scored = submit({.stop_at_end = false, .log_probabilities = true});
  const RequestId greedy = submit({.stop_at_end = false});
  const RequestId biased =
      submit({.sampling = {.bias = {{worst, expected[best] - expected[worst] + 0.1F}}},
              .stop_at_end = false});
  std::map<RequestId, Output> outputs = loaded.Drain();
  ASSERT_THAT(outputs[scored].predictions, ::testing::SizeIs(1));
  EXPECT_NEAR(outputs[scored].predictions[0].actual.log_probability, expected[best] - std::log(sum),
              kDefaultBound);
  EXPECT_EQ(outputs[greedy].tokens, Tokens{best});
  EXPECT_EQ(outputs[biased].tokens, Tokens{worst});
}

TEST_P(Architectures, BatchInvarianceRepeatsTheirLogits) {
  for (const char* name : {"gemma4_experts", "gemma4_per_layer", "gpt_oss", "ministral3", "qwen35",
                           "qwen35_experts"}) {
    std::vector<Logits> results;
    for (const auto& [batch, steps] : {std::pair(512, 0), {7, 30}}) {
      ASSERT_OK_AND_ASSIGN(
          LoadedModel loaded,
          LoadedModel::From(*backend_, PathsOf(name).front(),
                            {.context = 64, .batch = batch, .batch_invariant = true}));
      ASSERT_OK(loaded.engine.Submit({.prompt = FixtureTokens(steps + 1), .stop_at_end = false}));
      ASSERT_OK_AND_ASSIGN(const Output output,
                           loaded.engine.Generate(Scoring(FixtureTokens(), steps)));
      results.push_back(LastLogits(output));
    }
    EXPECT_EQ(results[0], results[1]) << name;
  }
}

INSTANTIATE_ON_EVERY_BACKEND(Architectures);

}  // namespace
}  // namespace nybble::testing
