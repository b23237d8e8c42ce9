// Layers with a window keep only their window's pages.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "models/checkpoints/random_models.h"
#include "models/engine/cache_size.h"
#include "models/engine/scheduler.h"
#include "tests/formats/every_backend.h"
#include "tests/models/on_the_mock.h"
#include "tests/models/peer_models.h"

namespace nybble::testing {
namespace {

// Stands for a layer's cache. Each row holds the text that led to its token.
class TextsInPages {
 public:
  void Store(std::span<const models::Page> table, const Tokens& text, std::int64_t from,
             std::int64_t end) {
    for (; from < end; ++from) rows_[RowOf(table, from)] = {text.begin(), text.begin() + from + 1};
  }
  bool Holds(std::span<const models::Page> table, const Tokens& text, std::int64_t from,
             std::int64_t end) {
    for (from = std::max<std::int64_t>(from, 0); from < end; ++from) {
      if (!std::ranges::equal(rows_[RowOf(table, from)], std::span(text).first(from + 1)))
        return false;
    }
    return true;
  }
  std::int64_t pages() const { return rows_.rbegin()->first / models::kPageTokens + 1; }
  bool has_strays() const { return rows_.begin()->first < 0; }

 private:
  static std::int64_t RowOf(std::span<const models::Page> table, std::int64_t position) {
    return table[position / models::kPageTokens] * models::kPageTokens +
           position % models::kPageTokens;
  }

  std::map<std::int64_t, Tokens> rows_;
};

// Requests that begin alike come, are cancelled and are preempted, in pools as small as may be.
TEST(WindowPages, EveryTokenSeesItsOwnTextAndEveryRequestEnds) {
  std::int64_t preemptions = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    const int window = 1 + below(40);
    const int window_pages = (window + 15) / 16 + 2 + below(3) * below(8);
    models::Scheduler scheduler({.pages = 9 + below(30),
                                 .sequences = 4,
                                 .batch = 4 + below(60),
                                 .window = window,
                                 .window_pages = window_pages});
    TextsInPages global, local;
    std::map<RequestId, Tokens> texts;
    RequestId last = 0;
    for (int step = 0; last < 12 || !texts.empty(); ++step) {
      ASSERT_LT(step, 5000);
      if (last < 12 && (texts.empty() || below(6) == 0)) {
        Tokens& text = texts[++last] = Tokens(1 + below(100), 7);
        if (below(2) == 0) text[below(std::ssize(text))] = static_cast<Token>(last);
        scheduler.Add(last, text, std::ssize(text) - 1);
      }
      const std::vector<models::Chunk> batch = scheduler.Next();
      ASSERT_FALSE(batch.empty());
      for (const models::Chunk& chunk : batch) {
        ASSERT_FALSE(chunk.tokens.empty());
        global.Store(chunk.pages, texts[chunk.id], chunk.start, chunk.end());
        local.Store(chunk.window_pages, texts[chunk.id], chunk.start, chunk.end());
      }
      for (const models::Chunk& chunk : batch) {
        ASSERT_TRUE(global.Holds(chunk.pages, texts[chunk.id], 0, chunk.end()));
        ASSERT_TRUE(local.Holds(chunk.window_pages, texts[chunk.id], chunk.start - window + 1,
                                chunk.end()));
        scheduler.Commit(chunk);
        if (below(30) == 0 || texts[chunk.id].size() == 140) {
          scheduler.Remove(chunk.id);
          texts.erase(chunk.id);
        } else if (chunk.wanted != 0) {
          scheduler.Append(chunk.id, texts[chunk.id].emplace_back(7));
        }
      }
    }
    EXPECT_EQ(scheduler.held_pages() + scheduler.held_window_pages(), 0);
    EXPECT_LE(local.pages(), window_pages);
    EXPECT_FALSE(local.has_strays());
    preemptions += scheduler.preemptions();
  }
  EXPECT_GT(preemptions, 20);
}

class WindowedModels : public OnEveryBackend {};

// An engine whose batch is as long as its cache has one pool, in which nothing slides.
TEST_P(WindowedModels, GiveTheSameBitsAsWithEveryPageKept) {
  const Tokens tokens = FixtureTokens(300);
  for (const char* name : {"mistral", "gemma4_per_layer", "gpt_oss"}) {
    SCOPED_TRACE(name);
    EngineOptions options = {
        .context = 320, .sequences = 2, .batch = 640, .cache_tokens = 640, .batch_invariant = true};
    ASSERT_OK_AND_ASSIGN(LoadedModel whole,
                         LoadedModel::From(*backend_, PathsOf(name).front(), options));
    const Logits expected = LastLogits(whole.engine.Generate(Scoring(tokens, 0)).value());
    options.batch = 40;
    ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(whole.model, options));
    const RequestId other = engine.Submit({.prompt = Tokens(70, 3), .stop_at_end = false}).value();
    ASSERT_OK_AND_ASSIGN(const Output first, engine.Generate(Scoring(tokens, 40)));
    EXPECT_EQ(LastLogits(first), expected);
    engine.Cancel(other);
    // The end of a text is still there to go on from, but its middle is gone.
    ASSERT_OK_AND_ASSIGN(const Output again, engine.Generate(Scoring(tokens, 0)));
    EXPECT_EQ(again.reused_tokens, 288);
    EXPECT_EQ(LastLogits(again), expected);
    ASSERT_OK_AND_ASSIGN(const Output anew, engine.Generate(Scoring(tokens, 250)));
    EXPECT_EQ(anew.reused_tokens, 0);
    EXPECT_EQ(LastLogits(anew), expected);
  }
}

INSTANTIATE_ON_EVERY_BACKEND(WindowedModels);

class WindowMemory : public OnTheMock {};

// Each of its six layers takes 64 bytes a token, and one is global.
TEST_F(WindowMemory, GrowsWithTheContextOnlyInGlobalLayers) {
  ASSERT_OK_AND_ASSIGN(const auto model, LanguageModel::Load(*backend_, Fixture("models/gemma3")));
  const auto bytes_for = [&](std::int64_t context) {
    const Engine engine = Engine::Create(model, {.context = context, .sequences = 1}).value();
    return mock_->Memory().live_bytes;
  };
  const std::int64_t shorter = bytes_for(4096);
  EXPECT_NEAR(static_cast<double>(bytes_for(8192) - shorter) / 4096, 64, 1);
}

// Its global layers take 80 KiB a token, and its local ones 800. With one pool, 50 GiB would hold
// 60,000 tokens.
TEST_F(WindowMemory, LetsGemma4HaveItsWholeContext) {
  const models::Model model = {.config = models::RandomCheckpoint("gemma4-31b").value().config};
  mock_->SetMemoryLimit(std::int64_t{50} << 30);
  ASSERT_OK_AND_ASSIGN(const models::CacheTokens tokens,
                       models::ChooseCacheSize(*backend_, model, {}));
  EXPECT_GE(tokens.global, 262'144);
  EXPECT_GE(tokens.local, 16 * 1024);
  EXPECT_LE(tokens.global * 80 + tokens.local * 800, 45 << 20);
}

}  // namespace
}  // namespace nybble::testing
