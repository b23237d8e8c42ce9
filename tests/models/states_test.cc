// Models with a delta net, whose states cannot be cut back.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "models/engine/scheduler.h"
#include "tests/formats/every_backend.h"
#include "tests/models/on_the_mock.h"
#include "tests/models/peer_models.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;

// Its first `shared` tokens are those of every other.
Tokens TextThatParts(int shared, int length, Token own) {
  Tokens tokens(length, own);
  std::iota(tokens.begin(), tokens.begin() + shared, 1000);
  return tokens;
}

// Runs a request alone, and returns where its prompt's chunks start.
std::vector<std::int64_t> ChunkStarts(models::Scheduler& scheduler, const Tokens& prompt,
                                      int generated = 0) {
  std::vector<std::int64_t> starts;
  scheduler.Add(1, prompt, std::ssize(prompt) - 1);
  for (std::int64_t end = 0; end < std::ssize(prompt) + generated;) {
    const models::Chunk chunk = scheduler.Next().front();
    EXPECT_NE(chunk.state_source, chunk.state_destination);
    EXPECT_EQ(chunk.state_source == kZeroState, chunk.start == 0);
    if (chunk.start < std::ssize(prompt)) starts.push_back(chunk.start);
    end = chunk.end();
    scheduler.Commit(chunk);
    if (chunk.wanted != 0) scheduler.Append(1, prompt.back());
  }
  scheduler.Remove(1);
  EXPECT_EQ(scheduler.held_states(), 0);
  return starts;
}

TEST(StatePool, KeepsTheEndOfAPromptAndOfALongAnswer) {
  models::Scheduler scheduler({.pages = 99, .sequences = 1, .batch = 512, .states = 5});
  EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(50, 50, 0), 200), ElementsAre(0));
  const Tokens answered = TextThatParts(50, 270, 1049);
  EXPECT_THAT(ChunkStarts(scheduler, answered), ElementsAre(240));
  EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(46, 54, 7)), ElementsAre(32));
}

TEST(StatePool, KeepsThePlaceWhereTwoPromptsPart) {
  models::Scheduler scheduler({.pages = 99, .sequences = 1, .batch = 512, .states = 5});
  EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(40, 90, 1)), ElementsAre(0));
  EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(40, 90, 2)), ElementsAre(0, 80));
  for (Token own = 3; own < 12; ++own)
    EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(40, 90, own)), ElementsAre(32));
}

TEST(StatePool, WithNoStateToSpareAPromptIsCutAtItsLandmark) {
  models::Scheduler scheduler({.pages = 99, .sequences = 1, .batch = 512, .states = 2});
  EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(50, 50, 0)), ElementsAre(0, 32));
}

TEST(StatePool, OneChunkOfABatchHasAWaypoint) {
  models::Scheduler scheduler({.pages = 99, .sequences = 2, .batch = 512, .states = 5});
  for (const RequestId id : {1, 2}) scheduler.Add(id, TextThatParts(0, 50, id), 49);
  // A batch that is not committed may be asked for again.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const std::vector<models::Chunk> batch = scheduler.Next();
    ASSERT_EQ(batch.size(), 2);
    ASSERT_TRUE(batch[0].waypoint.has_value());
    EXPECT_EQ(batch[0].waypoint->position, 32);
    EXPECT_EQ(batch[0].end(), 50);
    EXPECT_FALSE(batch[1].waypoint.has_value());
    EXPECT_EQ(batch[1].end(), 32);
    EXPECT_EQ(scheduler.held_states(), 3);
  }
  for (const RequestId id : {1, 2}) scheduler.Remove(id);
  EXPECT_EQ(scheduler.held_states(), 0);
}

TEST(StatePool, WithoutReuseTwoAreEnoughAndNoPromptIsCut) {
  models::Scheduler scheduler(
      {.pages = 99, .sequences = 1, .batch = 512, .reuse_prefixes = false, .states = 2});
  for (int i = 0; i < 2; ++i)
    EXPECT_THAT(ChunkStarts(scheduler, TextThatParts(64, 64, 0), 20), ElementsAre(0));
}

class RecurrentModels : public OnEveryBackend {
 protected:
  absl::StatusOr<LoadedModel> Load(const EngineOptions& options) {
    return LoadedModel::From(*backend_, Fixture("models/qwen35.gguf"), options);
  }
  static float Error(const Output& output) {
    return Distance(LastLogits(output), PeerLogits().at("qwen35").at("transformers"));
  }
};

TEST_P(RecurrentModels, GoOnFromTheStateOfACancelledRequest) {
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, Load({.context = 64, .sequences = 1}));
  Tokens other = FixtureTokens();
  other[33] = 0;
  ASSERT_OK_AND_ASSIGN(const RequestId id,
                       loaded.engine.Submit({.prompt = other, .stop_at_end = false}));
  for (int step = 0; step < 14; ++step) ASSERT_OK(loaded.engine.Step());
  loaded.engine.Cancel(id);
  EXPECT_EQ(loaded.Drain()[id].finish, Finish::kCancelled);
  for (const int steps : {0, 3}) {
    ASSERT_OK_AND_ASSIGN(const Output output,
                         loaded.engine.Generate(Scoring(FixtureTokens(), steps)));
    EXPECT_EQ(output.reused_tokens, 32);
    EXPECT_LT(Error(output), kDefaultBound);
  }
}

TEST_P(RecurrentModels, KeepAStateOnTheWayAmongOtherSequences) {
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, Load({.context = 64, .sequences = 3}));
  // Only the second is long enough for a landmark.
  for (const int steps : {20, 0, 25})
    ASSERT_OK(loaded.engine.Submit(Scoring(FixtureTokens(), steps)));
  ASSERT_OK_AND_ASSIGN(const std::vector<Output> first, loaded.engine.Step());
  const auto whole = std::ranges::find_if(first, &Output::is_finished);
  ASSERT_NE(whole, first.end());
  EXPECT_LT(Error(*whole), kDefaultBound);

  ASSERT_OK_AND_ASSIGN(const RequestId again, loaded.engine.Submit(Scoring(FixtureTokens(), 0)));
  auto rest = loaded.Drain();
  EXPECT_EQ(rest[again].reused_tokens, 32);
  ASSERT_EQ(rest.size(), 3);
  for (const auto& [id, output] : rest) EXPECT_LT(Error(output), kDefaultBound) << id;
}

// Twelve make a padded batch on a GPU, once one has ended.
TEST_P(RecurrentModels, ManyDecodeTogetherOrAreReadAgain) {
  for (const int cache_tokens : {1024, 208}) {
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, Load({.context = 64,
                                                   .sequences = 12,
                                                   .cache_tokens = cache_tokens,
                                                   .reuse_prefixes = false}));
    for (int steps = 27; steps < 39; ++steps)
      ASSERT_OK(loaded.engine.Submit(Scoring(FixtureTokens(), steps)));
    for (const auto& [id, output] : loaded.Drain()) {
      ASSERT_OK(output.status);
      EXPECT_LT(Error(output), kDefaultBound) << id;
    }
    EXPECT_EQ(loaded.engine.Usage().preemptions != 0, cache_tokens == 208);
  }
}

INSTANTIATE_ON_EVERY_BACKEND(RecurrentModels);

class RecurrentMemory : public OnTheMock {};

TEST_F(RecurrentMemory, FewerRunAtOnceWhereTheirStatesDoNotFit) {
  const std::string path = Fixture("models/qwen35");
  std::int64_t fewest = 500;
  for (std::int64_t limit = 16 << 20; limit > 0; limit -= 1 << 20) {
    const auto model = LanguageModel::Load(*backend_, path, {.gpu_memory = limit, .context = 64});
    if (!model.ok()) break;
    const auto engine = Engine::Create(*model, {.context = 64, .sequences = 500});
    if (!engine.ok()) break;
    fewest = std::min(fewest, engine->options().sequences);
    EXPECT_LE(mock_->Memory().live_bytes, limit);
  }
  EXPECT_LT(fewest, 50);
}

}  // namespace
}  // namespace nybble::testing
