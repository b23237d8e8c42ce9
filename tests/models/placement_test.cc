// Models that are larger than their device.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "models/checkpoints/random_models.h"
#include "models/engine/placement.h"
#include "models/language_model.h"
#include "tests/formats/every_backend.h"
#include "tests/models/on_the_mock.h"
#include "tests/models/peer_models.h"

namespace nybble::testing {
namespace {

constexpr EngineOptions kSmallEngine = {.context = 64, .sequences = 3, .batch = 20};

absl::StatusOr<LoadedModel> LoadWithin(ComputeBackend& backend, const std::string& path,
                                       std::int64_t bytes, const std::string& lora = "") {
  const LanguageModelOptions options = {.lora = lora, .gpu_memory = bytes, .host_threads = 1};
  NYBBLE_ASSIGN_OR_RETURN(const auto open, models::OpenModel::Open(path, options));
  NYBBLE_ASSIGN_OR_RETURN(const LanguageModel model, open.Load(backend, options, kSmallEngine));
  NYBBLE_ASSIGN_OR_RETURN(Engine engine, Engine::Create(model, kSmallEngine));
  return LoadedModel{model, std::move(engine)};
}

// The least limit for each way in which the model can be placed, from the one with most on the
// host.
std::vector<std::int64_t> TightLimits(ComputeBackend& backend, const std::string& path,
                                      const std::string& lora = "") {
  const auto open = models::OpenModel::Open(path, {.lora = lora}).value();
  const auto host = CreateBackend("cpu", {.threads = 1}).value();
  const auto device_bytes = [&](std::int64_t limit) {
    return models::Place(backend, host.get(), open.checkpoint, limit, kSmallEngine)
        .value_or(Placement())
        .device_bytes;
  };
  constexpr std::int64_t kAmple = 1 << 26;
  std::vector<std::int64_t> limits;
  for (std::int64_t low = 1; device_bytes(low) != device_bytes(kAmple);) {
    const std::int64_t before = device_bytes(low);
    std::int64_t high = kAmple;
    while (high - low > 1)
      (device_bytes((low + high) / 2) == before ? low : high) = (low + high) / 2;
    limits.push_back(low = high);
  }
  return limits;
}

class PlacedModels : public OnEveryBackend {};

TEST_P(PlacedModels, GiveTheLogitsOfTransformersHoweverTheyLie) {
  if (GetParam() == "cpu") {
    EXPECT_EQ(
        LoadWithin(*backend_, Fixture("models/llama"), 1).value().model.placement().host_bytes, 0);
    return;
  }
  for (const auto& [name, lora] :
       {std::pair<std::string, std::string>("llama", Fixture("models/llama_lora")),
        {"gemma3", ""},
        {"gemma4_experts", ""},
        {"gemma4_per_layer", ""},
        {"gpt_oss", ""},
        {"ministral3", ""},
        {"qwen3_moe_awq", ""},
        {"qwen35", ""},
        {"qwen35_experts", ""}}) {
    const std::string path = Fixture("models/" + name);
    const std::vector<std::int64_t> limits = TightLimits(*backend_, path, lora);
    ASSERT_GE(limits.size(), 2) << name;
    for (const std::int64_t limit : limits) {
      SCOPED_TRACE(absl::StrFormat("%s in %d bytes", name, limit));
      ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadWithin(*backend_, path, limit, lora));
      EXPECT_EQ(loaded.model.placement().host_bytes == 0, limit == limits.back());
      ASSERT_OK_AND_ASSIGN(
          const float distance,
          DistanceInABatch(loaded,
                           PeerLogits().at(name).at(lora.empty() ? "transformers" : "adapted")));
      EXPECT_LT(distance, kDefaultBound);
    }
  }
}

INSTANTIATE_ON_EVERY_BACKEND(PlacedModels);

class Placing : public OnTheMock {};

TEST_F(Placing, MovesExpertsBeforeLayersAndKeepsToTheLimit) {
  const std::string path = Fixture("models/mixtral");
  std::vector<std::tuple<bool, int, int>> seen;
  for (const std::int64_t limit : TightLimits(*backend_, path)) {
    mock_->ResetPeak();
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadWithin(*backend_, path, limit));
    ASSERT_OK(DistanceInABatch(loaded, {}));
    EXPECT_LE(mock_->Memory().peak_bytes, limit);
    const Placement& placement = loaded.model.placement();
    seen.emplace_back(placement.host_bytes != 0, placement.host_expert_layers,
                      placement.host_layers);
  }
  EXPECT_EQ(seen, (decltype(seen){
                      {true, 2, 1}, {true, 2, 0}, {true, 1, 0}, {true, 0, 0}, {false, 0, 0}}));
}

TEST_F(Placing, GoesByFreeMemoryByDefault) {
  const std::string path = Fixture("models/mixtral");
  mock_->SetMemoryLimit(TightLimits(*backend_, path).back() - 1);
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadWithin(*backend_, path, 0));
  EXPECT_GT(loaded.model.placement().host_bytes, 0);
  EXPECT_LT(DistanceInABatch(loaded, PeerLogits().at("mixtral").at("transformers")).value(),
            kDefaultBound);
}

TEST_F(Placing, LeavesRoomForADraftModelsCache) {
  const std::string path = Fixture("models/mixtral");
  ASSERT_OK_AND_ASSIGN(const LanguageModel draft, LanguageModel::Load(*backend_, path));
  const std::int64_t draft_bytes = mock_->Memory().live_bytes;
  // As memory shrinks, weights go to the host before the two caches stop fitting.
  for (std::int64_t bytes = 16 << 20;; bytes -= bytes / 64) {
    mock_->SetMemoryLimit(draft_bytes + bytes);
    ASSERT_OK_AND_ASSIGN(
        const LanguageModel model,
        LanguageModel::Load(*backend_, path, {.context = 16384, .draft_model = &draft}));
    ASSERT_OK(Engine::Create(model, {.context = 16384, .sequences = 1, .draft_model = draft}));
    if (model.placement().host_bytes != 0) break;
  }
}

TEST_F(Placing, IfNothingFitsTheSizesComeBeforeAnyLoading) {
  const auto large = models::RandomCheckpoint("llama3-8b").value();
  const auto host = CreateBackend("cpu", {.threads = 1}).value();
  EXPECT_THAT(models::Place(*backend_, host.get(), large, 256 << 20, {.context = 4096}).status(),
              StatusIs(absl::StatusCode::kResourceExhausted, "must hold",
                       "16.0 MiB of cache for 4096 tokens", "room for 256.0 MiB"));
  EXPECT_THAT(LoadWithin(*backend_, Fixture("models/llama"), 1000).status(),
              StatusIs(absl::StatusCode::kResourceExhausted, "room for"));
  EXPECT_EQ(Count(CallKind::kPack), 0);
}

TEST_F(Placing, TheDriversShareCountsTowardsALimit) {
  constexpr std::int64_t kMiB = 1 << 20;
  const auto open = models::OpenModel::Open(Fixture("models/llama"), {}).value();
  const auto left_of = [&](std::int64_t limit) {
    return models::Place(*backend_, nullptr, open.checkpoint, limit * kMiB, kSmallEngine)
               .value()
               .limit_bytes /
           kMiB;
  };
  EXPECT_EQ(left_of(2048), 2048 - 128);
  ASSERT_OK_AND_ASSIGN(const Buffer context, backend_->Allocate(3 * kMiB));
  EXPECT_EQ(left_of(2048), 2048 - 128 - 3);
  EXPECT_EQ(left_of(300), 256);
  EXPECT_EQ(left_of(100), 100);
}

TEST_F(Placing, AnEngineCannotPassTheLimit) {
  const std::string path = Fixture("models/llama");
  ASSERT_OK_AND_ASSIGN(const LoadedModel loaded,
                       LoadWithin(*backend_, path, TightLimits(*backend_, path).back()));
  EXPECT_THAT(
      Engine::Create(loaded.model, {.sequences = 3, .batch = 20, .cache_tokens = 80}).status(),
      StatusIs(absl::StatusCode::kResourceExhausted, "80 tokens"));
}

TEST_F(Placing, AFailureOnTheWayEndsOnlyItsRequest) {
  const std::string path = Fixture("models/gemma4_experts");
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded,
                       LoadWithin(*backend_, path, TightLimits(*backend_, path).front()));
  for (const bool deferred : {false, true}) {
    for (int nth = 1; nth <= 20; ++nth) {
      mock_->Inject({.call = CallKind::kRun, .nth = nth, .deferred = deferred});
      EXPECT_FALSE(
          loaded.engine.Generate({.prompt = {7, 8}, .most_tokens = 2, .stop_at_end = false}).ok())
          << nth;
    }
  }
  mock_->ClearLog();  // Work that follows a deferred failure reads what that never wrote.
  EXPECT_LT(DistanceInABatch(loaded, PeerLogits().at("gemma4_experts").at("transformers")).value(),
            kDefaultBound);
}

}  // namespace
}  // namespace nybble::testing
