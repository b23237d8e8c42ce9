// Guesses of the next tokens, which must change nothing but the number of steps.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "models/engine/repeats.h"
#include "models/engine/scheduler.h"
#include "tests/formats/every_backend.h"
#include "tests/models/on_the_mock.h"
#include "tests/models/peer_models.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;

// Each letter is a token.
std::string GuessAfter(const std::string& text, models::Repeats repeats = {}) {
  for (const char letter : text) repeats.Add(letter);
  const Tokens guess = repeats.Guess(5);
  return {guess.begin(), guess.end()};
}

TEST(Repeats, CopyFromTheLongestMatchNoMoreThanItsLength) {
  EXPECT_EQ(GuessAfter(""), "");
  EXPECT_EQ(GuessAfter("abcdefg.a"), "");
  EXPECT_EQ(GuessAfter("abcdefg.ab"), "cd");
  EXPECT_EQ(GuessAfter("abcdefg.xbc123.abc"), "def");
  EXPECT_EQ(GuessAfter("ab12.ab34,ab"), "34");
  EXPECT_EQ(GuessAfter("abababab"), "ababa");
}

TEST(Repeats, KeepToAPassageWhosePairsAreCommon) {
  models::Repeats repeats;
  std::string text = "XYZabcde.";
  for (int i = 0; i < 99; ++i) text += "ab,";
  for (const char letter : text + "XY") repeats.Add(letter);
  EXPECT_THAT(repeats.Guess(5), ElementsAre('Z', 'a'));
  EXPECT_EQ(GuessAfter("Zab", repeats), "cde.a");
}

TEST(Scheduler, LendsGuessesOnlyFreePagesAndTakesThemBack) {
  models::Scheduler scheduler({.pages = 3, .sequences = 2, .batch = 99});
  for (const int id : {1, 2}) scheduler.Add(id, Tokens(14, id), 13);
  std::vector<models::Chunk> batch = scheduler.Next();
  EXPECT_EQ(scheduler.Reserve(batch[0], 7), 7);
  EXPECT_EQ(scheduler.Reserve(batch[1], 7), 2);
  for (const models::Chunk& chunk : batch) scheduler.Commit(chunk);
  EXPECT_EQ(scheduler.held_pages(), 2);
}

// Some tokens are favoured, so that the text repeats itself, though not always.
Request Repetitive(int seed, const Sampling& sampling = {}) {
  Request request = {.prompt = FixtureTokens(3 + 7 * seed),
                     .sampling = sampling,
                     .stop_at_end = false,
                     .likeliest = 2};
  request.sampling.seed = seed;
  for (Token token = 5; token < 8; ++token) request.sampling.bias[token] = 9;
  return request;
}

std::vector<Request> EachKindOfRequest() {
  std::vector<Request> requests = {
      Repetitive(0), Repetitive(1, {.temperature = 1, .top_p = 0.95F}),
      Repetitive(2, {.temperature = 0.5F, .repeat_penalty = 1.2F, .frequency_penalty = 0.1F}),
      Repetitive(3), Repetitive(4)};
  requests[1].most_tokens = 61;
  requests[3].forced = {9, 9, 9, 9, 9};
  requests[3].predict_from = 2;
  // It has a state, as a grammar does.
  requests[4].mask = [calls = 0U](std::span<const Token> generated,
                                  std::span<std::uint32_t> allowed) mutable {
    EXPECT_EQ(calls++, generated.size());
    allowed[0] &= ~(1U << (5 + calls % 3));
    return absl::OkStatus();
  };
  return requests;
}

void ExpectAlike(const Output& output, const Output& expected) {
  ASSERT_OK(output.status);
  ASSERT_EQ(output.tokens, expected.tokens);
  EXPECT_EQ(output.text, expected.text);
  EXPECT_EQ(output.finish, expected.finish);
  ASSERT_EQ(output.predictions.size(), expected.predictions.size());
  for (std::size_t i = 0; i < output.predictions.size(); ++i) {
    EXPECT_EQ(output.predictions[i].position, expected.predictions[i].position);
    ASSERT_EQ(output.predictions[i].actual.log_probability,
              expected.predictions[i].actual.log_probability);
  }
}

class Speculation : public OnEveryBackend {};

// A seed decides every draw, so the same tokens for each seed are the same distribution.
TEST_P(Speculation, GivesTheVeryTokensOfPlainDecoding) {
  // The first two have windows, and the first a cap on its logits.
  for (const auto& [name, drafter] :
       {std::pair("gemma4_per_layer", "gemma3"), {"gpt_oss", "llama"}, {"llama", "gemma3"}}) {
    const EngineOptions plain = {
        .context = 90, .sequences = 5, .batch = 40, .batch_invariant = true};
    ASSERT_OK_AND_ASSIGN(
        LoadedModel loaded,
        LoadedModel::From(*backend_, Fixture(std::string("models/") + name), plain));
    const std::vector<Request> requests = EachKindOfRequest();
    std::vector<Output> expected(requests.size());
    for (std::size_t i = 0; i < requests.size(); ++i) {
      ASSERT_OK_AND_ASSIGN(expected[i], loaded.engine.Generate(requests[i]));
    }
    for (const bool has_model : {false, true}) {
      SCOPED_TRACE(std::string(name) + (has_model ? " with a model" : " from repeats"));
      EngineOptions options = plain;
      options.draft_tokens = 7;
      options.cache_tokens = 192;
      if (has_model) {
        ASSERT_OK_AND_ASSIGN(
            options.draft_model,
            LanguageModel::Load(*backend_, Fixture(std::string("models/") + drafter)));
      }
      ASSERT_OK_AND_ASSIGN(loaded.engine, Engine::Create(loaded.model, options));
      for (const Request& request : requests) ASSERT_OK(loaded.engine.Submit(request));
      for (const auto& [id, output] : loaded.Drain()) {
        ExpectAlike(output, expected[id - 1]);
        EXPECT_EQ(output.drafted_tokens == 0, requests[id - 1].mask != nullptr);
      }
      ExpectAlike(loaded.engine.Generate(requests[2]).value(), expected[2]);
      const EngineUsage usage = loaded.engine.Usage();
      EXPECT_GT(usage.accepted_tokens, 20);
      EXPECT_GT(usage.drafted_tokens, usage.accepted_tokens + 20);
      EXPECT_GT(usage.preemptions, 0);
    }
  }
}

// This takes the kernels for a few rows, which `batch_invariant` leaves out.
TEST_P(Speculation, ChecksGuessesWithTheLogitsOfTransformers) {
  for (const std::string name : {"llama", "gemma3", "gpt_oss"}) {
    ASSERT_OK_AND_ASSIGN(const LanguageModel model,
                         LanguageModel::Load(*backend_, Fixture("models/" + name)));
    ASSERT_OK_AND_ASSIGN(
        Engine engine,
        Engine::Create(model,
                       {.context = 64, .sequences = 2, .draft_tokens = 5, .draft_model = model}));
    // The bias falls with each token of the text, and the penalty then passes over those that came.
    const Tokens text = FixtureTokens();
    Request request = {.prompt = {text.begin(), text.begin() + 10},
                       .most_tokens = 31,
                       .sampling = {.presence_penalty = 1e4},
                       .stop_at_end = false,
                       .logits = true};
    for (int i = 10; i < 40; ++i)
      request.sampling.bias[text[i]] = static_cast<float>(50 * (41 - i));
    ASSERT_OK_AND_ASSIGN(const Output output, engine.Generate(request));
    EXPECT_GE(output.accepted_tokens, 24);
    EXPECT_LT(Distance(LastLogits(output), PeerLogits().at(name).at("transformers")), kDefaultBound)
        << name;
  }
}

INSTANTIATE_ON_EVERY_BACKEND(Speculation);

class Guesses : public OnTheMock {
 protected:
  LanguageModel Load(const TestModel& model) {
    return LoadedModel::From(*backend_, model).value().model;
  }
};

// A hole in the draft's cache, or another seed, would make it guess wrongly.
TEST_F(Guesses, AModelGuessesItsOwnDrawsRightly) {
  const LanguageModel model = Load(RandomModel("qwen3"));
  ASSERT_OK_AND_ASSIGN(Engine engine,
                       Engine::Create(model, {.batch_invariant = true, .draft_model = model}));
  for (const int reused : {0, 16}) {
    ASSERT_OK_AND_ASSIGN(
        const Output output,
        engine.Generate({.prompt = SomeTokens(20),
                         .most_tokens = 41,
                         .sampling = {.temperature = 1, .seed = 7, .repeat_penalty = 3},
                         .stop_at_end = false}));
    EXPECT_THAT((std::vector{output.reused_tokens, output.drafted_tokens, output.accepted_tokens}),
                ElementsAre(reused, 32, 32));
  }
}

TEST_F(Guesses, AnyNumberOfThemIsOneReplayOfOneGraph) {
  const LanguageModel model = Load(RecitingModel({10, 11, 10}));
  ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(model, {.draft_tokens = 7}));
  ASSERT_OK(engine.Submit({.prompt = {10, 11, 10}, .most_tokens = 30}));
  mock_->ClearLog();
  std::vector<std::size_t> counts;
  while (!engine.IsIdle()) counts.push_back(engine.Step().value().front().tokens.size());
  EXPECT_THAT(counts, ElementsAre(1, 3, 6, 8, 8, 4));
  EXPECT_EQ(Count(CallKind::kEndCapture), 1);
  EXPECT_EQ(Count(CallKind::kReplay), 4);
}

TEST_F(Guesses, NoneIsGivenPastAStopStringOrTheEnd) {
  const LanguageModel model = Load(RecitingModel({10, 260, 261, 3 + '!', 2, 260}));
  ASSERT_OK_AND_ASSIGN(Engine engine,
                       Engine::Create(model, {.draft_tokens = 9, .draft_model = model}));
  EXPECT_THAT(engine.Generate({.prompt = {10}}).value().tokens, ElementsAre(260, 261, 3 + '!', 2));
  ASSERT_OK_AND_ASSIGN(const Output stopped, engine.Generate({.prompt = {10}, .stop = {"b!"}}));
  EXPECT_THAT(stopped.tokens, ElementsAre(260, 261, 3 + '!'));
  EXPECT_EQ(stopped.text, "a");
  EXPECT_EQ(engine.Usage().held_tokens, 0);
}

TEST_F(Guesses, AWrongOneThatGivesNaNFailsNothing) {
  TestModel poisoned = RecitingModel({10, 11, 12, 13, 2});
  poisoned.tensors["token_embd.weight"].values[32 * 20 + 3] = NAN;
  ASSERT_OK_AND_ASSIGN(
      Engine engine,
      Engine::Create(Load(poisoned), {.draft_model = Load(RecitingModel({10, 11, 20, 21}))}));
  EXPECT_THAT(engine.Generate({.prompt = {10}}).value().tokens, ElementsAre(11, 12, 13, 2));
}

TEST_F(Guesses, TheVocabulariesMayDifferInTheirPadding) {
  TestModel padded = RecitingModel({10, 11, 12, 2});
  for (const char* name : {"token_embd.weight", "output.weight"}) {
    padded.tensors[name].extents[1] = 272;
    padded.tensors[name].values.resize(std::size_t{32} * 272);
  }
  const LanguageModel wide = Load(padded);
  const LanguageModel narrow = Load(RecitingModel({10, 11, 12, 2}));
  ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(wide, {.draft_model = narrow}));
  EXPECT_THAT(
      engine.Generate({.prompt = {271, 10}, .sampling = {.bias = {{270, -1}}}}).value().tokens,
      ElementsAre(11, 12, 2));
  padded.tensors["output.weight"].values[32 * 270 + 1] = 2;  // It follows 11 with that token.
  ASSERT_OK_AND_ASSIGN(engine, Engine::Create(narrow, {.draft_model = Load(padded)}));
  EXPECT_THAT(engine.Generate({.prompt = {10}}).value().tokens, ElementsAre(11, 12, 2));
}

TEST_F(Guesses, WhatCannotTakeThemIsRefusedByName) {
  const LanguageModel model = Load(RandomModel("llama"));
  const LanguageModel recurrent = LanguageModel::Load(*backend_, Fixture("models/qwen35")).value();
  TestModel other = RandomModel("llama");
  std::get<Texts>(other.keys["tokenizer.ggml.tokens"].value)[265] = "bb";
  using enum absl::StatusCode;
  EXPECT_THAT(Engine::Create(model, {.draft_tokens = 16}),
              StatusIs(kInvalidArgument, "draft_tokens"));
  EXPECT_THAT(Engine::Create(model, {.draft_model = Load(other)}),
              StatusIs(kInvalidArgument, "vocabulary", "265"));
  EXPECT_THAT(Engine::Create(recurrent, {.draft_tokens = 1}),
              StatusIs(kUnimplemented, "recurrent"));
  EXPECT_THAT(Engine::Create(model, {.draft_model = recurrent}),
              StatusIs(kUnimplemented, "recurrent"));
}

TEST_F(Guesses, TheCacheLeavesRoomForTheDraftModels) {
  const LanguageModel model = Load(RandomModel("llama"));
  const LanguageModel draft = Load(RandomModel("qwen3"));  // A token takes twice as much.
  mock_->SetMemoryLimit(mock_->Memory().live_bytes + (1 << 20));
  ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(model, {.batch = 64, .draft_model = draft}));
  EXPECT_LT(engine.options().cache_tokens, 64 * 64);
  EXPECT_OK(engine.Generate({.prompt = {1}, .most_tokens = 20}));
}

}  // namespace
}  // namespace nybble::testing
