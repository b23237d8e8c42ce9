// One model over several mock devices.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "nybble/registry.h"
#include "nybble/testing/mock_communicator.h"
#include "nybble/testing/mock_control.h"
#include "tests/models/peer_models.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

struct ModelRank {
  ComputeBackend& backend;
  Communicator communicator;

  int number() const { return communicator.rank(); }
  MockControl& mock() const { return *backend.FindExtension<MockControl>(); }

  absl::StatusOr<LoadedModel> Load(const std::string& name,
                                   const EngineOptions& options = {.context = 64, .batch = 50},
                                   const std::string& lora = "") const {
    NYBBLE_ASSIGN_OR_RETURN(const auto model,
                            LanguageModel::Load(backend, Fixture("models/" + name),
                                                {.lora = lora, .communicator = communicator}));
    NYBBLE_ASSIGN_OR_RETURN(Engine engine, Engine::Create(model, options));
    return LoadedModel{model, std::move(engine)};
  }
};

// Runs `body` on a thread for each rank. None may make a mistake.
void OnRanks(int count, const std::function<void(const ModelRank&)>& body) {
  std::vector<std::unique_ptr<ComputeBackend>> owners;
  std::vector<ComputeBackend*> backends(count);
  for (ComputeBackend*& backend : backends)
    backend = owners.emplace_back(CreateBackend("mock").value()).get();
  ASSERT_OK_AND_ASSIGN(const std::vector<Communicator> communicators, JoinMockDevices(backends));
  std::vector<std::jthread> threads(count);
  for (int rank = 0; rank < count; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const ModelRank own = {*backends[rank], communicators[rank]};
      body(own);
      EXPECT_THAT(own.mock().Mistakes(), ::testing::IsEmpty());
    });
  }
}

TEST(ModelRanks, TwoAndFourGiveTheLogitsOfTransformers) {
  for (const int count : {2, 4}) {
    OnRanks(count, [&](const ModelRank& rank) {
      for (const auto& [name, expected] : PeerLogits()) {
        if (count == 4 && name.starts_with("phi3")) continue;  // They have two heads.
        const bool is_adapted = expected.contains("adapted");
        ASSERT_OK_AND_ASSIGN(LoadedModel loaded,
                             rank.Load(name, {.context = 64, .batch = 50},
                                       is_adapted ? Fixture("models/" + name + "_lora") : ""));
        ASSERT_OK_AND_ASSIGN(
            const float distance,
            DistanceInABatch(loaded, expected.at(is_adapted ? "adapted" : "transformers")));
        EXPECT_LT(distance, kDefaultBound) << name << " on " << count;
      }
    });
  }
}

// GGUF has the value heads in another order, so a rank needs other key heads.
TEST(ModelRanks, ShareTheDeltaNetsOfAGgufFile) {
  for (const int count : {2, 4}) {
    OnRanks(count, [](const ModelRank& rank) {
      ASSERT_OK_AND_ASSIGN(LoadedModel loaded, rank.Load("qwen35.gguf"));
      EXPECT_LT(DistanceInABatch(loaded, PeerLogits().at("qwen35").at("transformers")).value(),
                kDefaultBound);
    });
  }
}

TEST(ModelRanks, CheckGuessesTogether) {
  OnRanks(2, [](const ModelRank& rank) {
    EngineOptions options = {.context = 64, .batch = 50, .batch_invariant = true};
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, rank.Load("mixtral.gguf", options));
    const Request request = {.prompt = {5, 6}, .most_tokens = 40, .stop_at_end = false};
    ASSERT_OK_AND_ASSIGN(const Output expected, loaded.engine.Generate(request));
    options.draft_model = loaded.model;
    EXPECT_THAT(Engine::Create(loaded.model, options),
                StatusIs(absl::StatusCode::kUnimplemented, "whole"));
    options.draft_model = LanguageModel::Load(rank.backend, Fixture("models/mixtral.gguf")).value();
    ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(loaded.model, options));
    const RequestId id = engine.Submit(request).value();
    Output whole = engine.Step().value().front();
    // The draft model fails on one rank alone.
    if (rank.number() == 1) rank.mock().Inject({.call = CallKind::kRun, .nth = 3});
    while (!whole.is_finished()) whole.Append(engine.Step().value().front());
    EXPECT_EQ(whole.id, id);
    EXPECT_EQ(whole.tokens, expected.tokens);
    EXPECT_GT(whole.accepted_tokens, 20);
  });
}

TEST(ModelRanks, HoldAPartEachAndGiveTheTokensOfOne) {
  std::vector<Tokens> texts;
  std::vector<std::int64_t> bytes;
  for (const int count : {1, 2, 4}) {
    OnRanks(count, [&](const ModelRank& rank) {
      ASSERT_OK_AND_ASSIGN(LoadedModel loaded, rank.Load("mixtral.gguf"));
      const Request request = {.prompt = {5, 6},
                               .most_tokens = 40,
                               .sampling = {.temperature = 1, .seed = 1},
                               .stop_at_end = false};
      ASSERT_OK_AND_ASSIGN(const Output output, loaded.engine.Generate(request));
      // Without a seed they must still draw alike.
      EXPECT_OK(loaded.engine.Generate(
          {.prompt = {5}, .most_tokens = 9, .sampling = {.temperature = 1}}));
      if (rank.number() != count - 1) return;
      texts.push_back(output.tokens);
      bytes.push_back(loaded.model.placement().device_bytes);
    });
  }
  ASSERT_THAT(texts, ::testing::SizeIs(3));
  EXPECT_THAT(texts, ::testing::Each(texts.front()));
  // The layers' matrices take 30 KiB. Padding, and key heads that two ranks keep, cost a little.
  EXPECT_GT(bytes[0] - bytes[1], 13 << 10);
  EXPECT_GT(bytes[0] - bytes[2], 20 << 10);
}

TEST(ModelRanks, BatchInvarianceRepeatsTheLogits) {
  OnRanks(4, [](const ModelRank& rank) {
    std::vector<Logits> results;
    for (const auto& [batch, steps] : {std::pair(512, 0), {7, 9}}) {
      ASSERT_OK_AND_ASSIGN(
          LoadedModel loaded,
          rank.Load("gemma4_experts", {.context = 64, .batch = batch, .batch_invariant = true}));
      results.push_back(
          LastLogits(loaded.engine.Generate(Scoring(FixtureTokens(), steps)).value()));
    }
    EXPECT_EQ(results[0], results[1]);
    EXPECT_LT(Distance(results[0], PeerLogits().at("gemma4_experts").at("transformers")),
              kDefaultBound);
  });
}

TEST(ModelRanks, WhatFailsOnOneFailsOnAll) {
  OnRanks(2, [](const ModelRank& rank) {
    const bool is_unlucky = rank.number() == 1;
    EXPECT_THAT(rank.Load(is_unlucky ? "absent" : "llama").status(),
                StatusIs(absl::StatusCode::kNotFound, "absent"));
    if (is_unlucky) rank.mock().Inject({.call = CallKind::kPack});
    EXPECT_FALSE(rank.Load("llama").ok());
    EXPECT_THAT(rank.Load("llama", {.batch = is_unlucky ? 0 : 9}).status(),
                StatusIs(absl::StatusCode::kInvalidArgument, "batch"));
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, rank.Load("mixtral"));
    for (const OperationKind kind :
         {OperationKind::kUpload, OperationKind::kRope, OperationKind::kSample}) {
      if (is_unlucky) rank.mock().Inject({.operation = kind});
      EXPECT_EQ(loaded.engine.Generate({.prompt = {7, 8}}).status().code(),
                absl::StatusCode::kResourceExhausted);
    }
    rank.mock().ClearLog();  // A rank that has failed sends what it never computed.
    EXPECT_LT(DistanceInABatch(loaded, PeerLogits().at("mixtral").at("transformers")).value(),
              kDefaultBound);
  });
}

TEST(ModelRanks, ThatGoTheirOwnWaysAreToldSo) {
  OnRanks(2, [](const ModelRank& rank) {
    const int own = rank.number();
    const auto differ_in = [](const char* what) {
      return StatusIs(absl::StatusCode::kFailedPrecondition, what);
    };
    EXPECT_THAT(rank.Load("llama", {.batch = 8 + own}).status(), differ_in("options"));
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, rank.Load("llama"));
    EXPECT_THAT(loaded.engine.Generate({.prompt = Tokens(1 + own, 7)}).status(),
                differ_in("requests"));
    EXPECT_THAT(loaded.engine.Generate({.prompt = {7}, .forced = {own}}).status(),
                differ_in("tokens"));
  });
}

TEST(ModelRanks, TheSmallestMemorySizesEveryCache) {
  std::vector<std::int64_t> tokens(2);
  OnRanks(2, [&](const ModelRank& rank) {
    if (rank.number() == 1) rank.mock().SetMemoryLimit(400'000);
    ASSERT_OK_AND_ASSIGN(const LoadedModel loaded,
                         rank.Load("llama", {.context = 128, .batch = 64}));
    tokens[rank.number()] = loaded.engine.options().cache_tokens;
  });
  EXPECT_EQ(tokens[0], tokens[1]);
  EXPECT_LT(tokens[0], 64 * 128);
}

}  // namespace
}  // namespace nybble::testing
