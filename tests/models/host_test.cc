// The application's host logic, on the mock.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "models/engine/generate.h"
#include "models/engine/perplexity.h"
#include "nybble/registry.h"
#include "nybble/testing/mock_control.h"
#include "nybble/testing/random_weights.h"
#include "tests/models/loaded_model.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

using absl::StatusCode;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using Stop = models::Generation::Stop;

class Llama : public ::testing::Test {
 protected:
  void TearDown() override {
    EXPECT_THAT(mock_->Mistakes(), ::testing::IsEmpty());
    EXPECT_EQ(mock_->Memory().live_bytes + mock_->Memory().pinned_bytes, 0);
  }

  std::int64_t Count(CallKind kind) const {
    return std::ranges::count(mock_->Calls(), kind, &MockCall::kind);
  }

  absl::Status LoadWithKey(const char* architecture, const char* key, const MetadataValue& value) {
    TestModel model = RandomModel(architecture);
    model.Set(key, value);
    return LoadedModel::From(*backend_, model).status();
  }

  std::unique_ptr<ComputeBackend> backend_ = *CreateBackend("mock");
  MockControl* mock_ = backend_->FindExtension<MockControl>();
};

TEST_F(Llama, EveryStepIsOneReplayAndOneWait) {
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, RandomModel("qwen3moe")));
  EXPECT_EQ(Count(CallKind::kEndCapture), 1);
  ASSERT_OK(loaded.sequence.Append(SomeTokens(9)));
  mock_->ClearLog();
  for (const models::Token token : SomeTokens(5)) ASSERT_OK(loaded.sequence.Append({&token, 1}));
  EXPECT_EQ(Count(CallKind::kReplay), 5);
  EXPECT_EQ(Count(CallKind::kSynchronize), 5);
  EXPECT_EQ(mock_->Calls().size(), 10);
}

TEST_F(Llama, ALayerIsSixFusedOperations) {
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded,
                       LoadedModel::From(*backend_, ModelVariants()["mixed_formats"]));
  EXPECT_EQ(loaded.model->layers[0].qkv.size(), 2);
  EXPECT_EQ(loaded.model->layers[1].qkv.size(), 1);
  mock_->ClearLog();
  ASSERT_OK(loaded.sequence.Append(SomeTokens(3)));
  std::string names;
  for (const MockCall& call : mock_->Calls()) {
    if (call.operation) names.append(OperationName(call.operation->kind())).append(" ");
  }
  const std::string layer = "MultiLinear Rope Attention Linear Linear Linear ";
  EXPECT_EQ(names, "Upload Dequantize " + layer + layer + "Linear ArgMax Download ");
}

TEST_F(Llama, ARefusedAppendChangesNothing) {
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, RandomModel("llama"),
                                                             {.context = 8, .batch = 2}));
  ASSERT_OK_AND_ASSIGN(const std::vector<float> expected, loaded.LogitsAfter(SomeTokens(8)));
  loaded.sequence.Truncate(4);
  EXPECT_THAT(loaded.sequence.Append(SomeTokens(5)),
              StatusIs(StatusCode::kResourceExhausted, "context is full", "8", "9"));
  EXPECT_THAT(loaded.sequence.Append({}), StatusIs(StatusCode::kInvalidArgument));
  EXPECT_THAT(loaded.sequence.Append(Tokens{1, 269}),
              StatusIs(StatusCode::kInvalidArgument, "269"));
  mock_->Inject({.operation = OperationKind::kAttention, .nth = 3});
  EXPECT_THAT(loaded.sequence.Append(SomeTokens(4)), StatusIs(StatusCode::kResourceExhausted));
  EXPECT_EQ(loaded.sequence.size(), 4);
  EXPECT_EQ(loaded.LogitsAfter(std::span<const models::Token>(SomeTokens(8)).last(4)).value(),
            expected);
}

TEST_F(Llama, AFailureOfAnyCallIsReportedAndLeaksNothing) {
  const TempFolder folder;
  const std::string path = folder.Write("m.gguf", RandomModel("qwen2").Gguf());
  const auto run = [&]() -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(LoadedModel loaded, LoadedModel::From(*backend_, path, {.context = 4}));
    const models::GenerateOptions options = {.most_tokens = 2, .sampler = {.temperature = 1}};
    NYBBLE_RETURN_IF_ERROR(
        models::Generate(loaded.sequence, loaded.tokenizer, Tokens{1, 5}, options).status());
    return models::MeasurePerplexity(loaded.sequence, SomeTokens(4), 1).status();
  };
  ASSERT_OK(run());
  std::map<CallKind, std::int64_t> counts;
  for (const MockCall& call : mock_->Calls()) ++counts[call.kind];
  counts[CallKind::kCreateStream] = 2;  // The backend keeps those that it made for packing.
  counts.erase(CallKind::kFree);
  counts.erase(CallKind::kSynchronize);  // A destructor's wait has nobody to tell.
  for (const auto& [kind, count] : counts) {
    for (std::int64_t nth = 1; nth <= count; ++nth) {
      mock_->Inject({.call = kind, .nth = nth});
      ASSERT_THAT(run(), StatusIs(StatusCode::kResourceExhausted)) << kind << " " << nth;
      ASSERT_EQ(mock_->Memory().live_bytes, 0);
      mock_->ClearFaults();
    }
  }
  mock_->Inject({.call = CallKind::kReplay, .deferred = true});
  EXPECT_THAT(run(), StatusIs(StatusCode::kResourceExhausted));
}

TEST_F(Llama, TextComesInWholeCharactersUntilTheEnd) {
  const Tokens euro = {1, 264, 3 + 0xE2, 3 + 0x82, 3 + 0xAC, 3 + 0xC3, 268, 260};
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, RecitingModel(euro)));
  const auto generate = [&](const models::GenerateOptions& options) {
    loaded.sequence.Truncate(0);
    return models::Generate(loaded.sequence, loaded.tokenizer, Tokens{1}, options).value();
  };
  std::vector<std::string> pieces;
  const auto keep = [&](std::string_view text) {
    pieces.emplace_back(text);
    return true;
  };
  const models::Generation result = generate({.most_tokens = 20, .on_text = keep});
  EXPECT_THAT(pieces, ElementsAre(" ab", "", "", "€", "", "\uFFFD"));
  EXPECT_EQ(result.text, " ab€\uFFFD");
  EXPECT_EQ(result.tokens, Tokens(euro.begin() + 1, euro.end() - 1));
  EXPECT_EQ(result.stop, Stop::kEnd);

  EXPECT_EQ(generate({.most_tokens = 7, .stop_at_end = false}).text, " ab€\uFFFDa");
  EXPECT_EQ(generate({.most_tokens = 1}).stop, Stop::kLength);
  EXPECT_EQ(generate({.most_tokens = 9, .on_text = [](auto) { return false; }}).tokens.size(), 1);
}

TEST_F(Llama, AFullContextKeepsTheTextSoFar) {
  ASSERT_OK_AND_ASSIGN(
      LoadedModel loaded,
      LoadedModel::From(*backend_, RecitingModel({1, 260, 261, 260}), {.context = 3}));
  ASSERT_OK_AND_ASSIGN(
      const models::Generation result,
      models::Generate(loaded.sequence, loaded.tokenizer, Tokens{1}, {.most_tokens = 9}));
  EXPECT_EQ(result.text, "aba");
  EXPECT_EQ(result.stop, Stop::kFullContext);
}

TEST_F(Llama, WeightsThatAreNaNGiveNoText) {
  TestModel model = RandomModel("qwen3moe");
  model.tensors["blk.0.attn_q.weight"].values.back() = NAN;
  ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, model));
  for (const double temperature : {0.0, 1.0}) {
    EXPECT_THAT(models::Generate(loaded.sequence, loaded.tokenizer, Tokens{1},
                                 {.most_tokens = 1, .sampler = {.temperature = temperature}}),
                StatusIs(StatusCode::kDataLoss, "not finite"));
  }
  EXPECT_THAT(models::MeasurePerplexity(loaded.sequence, SomeTokens(64), 1),
              StatusIs(StatusCode::kDataLoss, "not finite"));
}

TEST_F(Llama, AHalfFinishedDownloadDoesNotRun) {
  for (const float filler : {0.0F, NAN}) {
    TestModel model = RandomModel("llama");
    std::ranges::fill(model.tensors["blk.1.ffn_up.weight"].values, filler);
    EXPECT_THAT(LoadedModel::From(*backend_, model).status(),
                StatusIs(StatusCode::kDataLoss, "blk.1.ffn_up.weight", "download"));
  }
}

TEST_F(Llama, AKeyIsHonouredHarmlessOffOrRefused) {
  using Keys = std::map<std::string, MetadataValue>;
  for (const auto& [key, value] : Keys{{"attention.causal", {false}},
                                       {"logit_scale", {0.125}},
                                       {"attn_logit_softcapping", {50.0}},
                                       {"rope.scaling.yarn_ext_factor", {0.5}},
                                       {"invented_next_year", {true}}}) {
    EXPECT_THAT(LoadWithKey("llama", key.c_str(), value),
                StatusIs(StatusCode::kUnimplemented, key));
  }
  for (const auto& [key, value] : Keys{{"attention.causal", {true}},
                                       {"logit_scale", {1.0}},
                                       {"attn_logit_softcapping", {0.0}},
                                       {"vocab_size", {std::int64_t{269}}},
                                       {"invented_next_year", {false}}}) {
    EXPECT_OK(LoadWithKey("llama", key.c_str(), value)) << key;
  }
}

TEST_F(Llama, WhatIsNotBuiltIsNamedBeforeAnythingIsPacked) {
  EXPECT_THAT(LoadedModel::From(*backend_, RandomModel("gemma3")).status(),
              StatusIs(StatusCode::kUnimplemented, "gemma3", "qwen3moe"));
  EXPECT_THAT(LoadWithKey("llama", "rope.scaling.type", {std::string("longrope")}),
              StatusIs(StatusCode::kUnimplemented, "longrope"));
  EXPECT_THAT(LoadWithKey("llama", "attention.key_length", {std::int64_t{12}}),
              StatusIs(StatusCode::kUnimplemented, "12"));
  EXPECT_THAT(LoadWithKey("llama", "block_count", {std::int64_t{1}}),
              StatusIs(StatusCode::kUnimplemented, "blk.1.", "no place"));
  const TempFolder folder;
  EXPECT_THAT(LoadedModel::From(*backend_, folder.Write("m.safetensors", Safetensors({}))).status(),
              StatusIs(StatusCode::kUnimplemented, "GGUF"));
  mock_->Disable(Format::kF16);
  EXPECT_THAT(LoadedModel::From(*backend_, ModelVariants()["mixed_formats"]).status(),
              StatusIs(StatusCode::kUnimplemented, "blk.0.attn_v.weight"));
  EXPECT_EQ(Count(CallKind::kPack), 0);
}

TEST_F(Llama, EveryTensorMustBeThereInItsShape) {
  const TestModel whole = RandomModel("qwen3moe");
  for (const auto& [name, tensor] : whole.tensors) {
    TestModel model = whole;
    std::vector<std::uint64_t> extents = tensor.extents;
    ++extents.front();
    model.AddRandom(name, extents, 1);
    EXPECT_THAT(LoadedModel::From(*backend_, model).status(),
                StatusIs(StatusCode::kDataLoss, name));
    if (name == "output.weight") continue;
    model.tensors.erase(name);
    EXPECT_THAT(LoadedModel::From(*backend_, model).status(),
                StatusIs(StatusCode::kNotFound, name));
  }
  TestModel divisors = ModelVariants()["rope_divisors"];
  divisors.tensors["rope_freqs.weight"].values[2] = 0;
  EXPECT_THAT(LoadedModel::From(*backend_, divisors).status(),
              StatusIs(StatusCode::kDataLoss, "divisor of 0"));
}

TEST_F(Llama, NoValueOfAKeyDoesHarm) {
  const std::vector<MetadataValue> never_right = {{std::int64_t{-1}}, {-1.0},       {double{NAN}},
                                                  {double{INFINITY}}, {Texts{"x"}}, {true}};
  const std::vector<MetadataValue> extreme = {{std::int64_t{0}},
                                              {std::int64_t{1}},
                                              {std::int64_t{0x7FFFFFFF}},
                                              {std::numeric_limits<std::int64_t>::max()},
                                              {~std::uint64_t{0}},
                                              {1e-37},
                                              {1e38}};
  TestModel base = RandomModel("qwen3moe");
  base.keys.erase("qwen3moe.feed_forward_length");  // Experts leave it unread.
  base.Set("rope.dimension_count", {std::int64_t{16}});
  base.Set("rope.scaling.type", {std::string("yarn")});
  base.Set("rope.scaling.factor", {4.0});
  base.Set("rope.scaling.original_context_length", {std::int64_t{16}});
  for (const auto& entry : base.keys) {
    if (!entry.first.starts_with("qwen3moe.")) continue;
    const auto load = [&](const MetadataValue& value) {
      TestModel model = base;
      model.keys[entry.first] = value;
      return LoadedModel::From(*backend_, model).status();
    };
    for (const MetadataValue& value : never_right) {
      EXPECT_THAT(load(value).ToString(), ::testing::HasSubstr(entry.first));
    }
    for (const MetadataValue& value : extreme) {
      EXPECT_THAT(
          load(value).code(),
          ::testing::AnyOf(StatusCode::kOk, StatusCode::kDataLoss, StatusCode::kInvalidArgument,
                           StatusCode::kNotFound, StatusCode::kUnimplemented))
          << entry.first;
      // An absurd magnitude may be too much for the cache, which the load then reports.
      EXPECT_THAT(mock_->Mistakes(),
                  ::testing::Each(StatusIs(StatusCode::kInvalidArgument, "f16 caches")));
      mock_->ClearLog();
    }
  }
}

TEST_F(Llama, AContextBeyondMemoryIsNamed) {
  EXPECT_THAT(LoadedModel::From(*backend_, RandomModel("llama"), {.context = 1 << 30}).status(),
              StatusIs(StatusCode::kResourceExhausted, "context of 1073741824"));
}

// llama-bench gives the size of Llama-3-8B in Q4_K_M as 4.58 GiB, and its parameters as 8.03
// billion.
// The figures are from transformers' _compute_yarn_parameters.
TEST(Yarn, HonoursItsLesserKeys) {
  TestModel model = ModelVariants()["yarn"];
  model.Set("rope.freq_base", {10000.0});
  model.Set("rope.scaling.yarn_beta_fast", {16.0});
  model.Set("rope.scaling.yarn_beta_slow", {2.0});
  model.Set("rope.scaling.yarn_truncate", {false});
  model.Set("rope.scaling.yarn_attn_factor", {1.25});
  ASSERT_OK_AND_ASSIGN(const models::Config config, models::ReadConfig(Metadata(model.keys)));
  EXPECT_THAT(config.rope.divisors,
              ::testing::Pointwise(::testing::FloatNear(1e-4F),
                                   {1.0F, 1.0F, 1.3216F, 2.9291F, 4.0F, 4.0F, 4.0F, 4.0F}));
  EXPECT_EQ(config.rope.magnitude, 1.25F);
}

TEST(RandomLlama3, HasThePublishedSize) {
  ASSERT_OK_AND_ASSIGN(const models::Checkpoint checkpoint, models::RandomLlama3());
  EXPECT_NEAR(checkpoint.bytes() / 0x1p30, 4.58, 0.005);
  std::int64_t parameters = 0;
  for (const auto& [name, source] : checkpoint.tensors) {
    parameters += source.info().outputs * source.info().inputs;
  }
  EXPECT_EQ(parameters, 8'030'261'248);
}

TEST(JoinRows, KeepsActOrderAndRefusesAnother) {
  const WeightsInfo info = {Format::kInt4, 2, 64, 1, {.size = 32}, 64};
  const WeightsSource source = RandomWeights(info).value();
  std::vector<float> rows(128), joined(128);
  ASSERT_OK(source.DecodeRows(0, rows));
  ASSERT_OK(models::JoinRows(source, source).value().DecodeRows(2, joined));
  EXPECT_EQ(joined, rows);
  EXPECT_THAT(models::JoinRows(source, RandomWeights(info, {.seed = 9}).value()),
              StatusIs(StatusCode::kInvalidArgument, "unlike"));
}

TEST(JoinRows, ReadsAcrossTheSeam) {
  const std::vector<float> first = {1, 2, 3};
  const std::vector<float> second = {4, 5};
  const auto column = [](std::span<const float> values) {
    return *WeightsSource::Borrow({Format::kF32, std::ssize(values), 1}, std::as_bytes(values));
  };
  ASSERT_OK_AND_ASSIGN(const WeightsSource joined, models::JoinRows(column(first), column(second)));
  for (int row = 0; row < 4; ++row) {
    std::vector<float> values(2);
    ASSERT_OK(joined.DecodeRows(row, values));
    EXPECT_THAT(values, ElementsAre(row + 1, row + 2));
  }
}

// How often each token is drawn, where their probabilities are 0.2, 0.5, 0 and 0.3.
std::vector<double> Shares(const models::SamplerOptions& options) {
  constexpr int kDraws = 10'000;
  const std::vector<float> logits = {std::log(2.0F), std::log(5.0F), -INFINITY, std::log(3.0F)};
  models::Sampler sampler(options);
  std::vector<double> shares(logits.size());
  for (int i = 0; i < kDraws; ++i) shares[sampler.Sample(logits).value()] += 1.0 / kDraws;
  return shares;
}

auto AreAbout(const std::vector<double>& shares) {
  return ::testing::Pointwise(DoubleNear(0.015), shares);
}

TEST(Sampler, DrawsInProportion) {
  EXPECT_THAT(Shares({.temperature = 1}), AreAbout({0.2, 0.5, 0, 0.3}));
  EXPECT_THAT(Shares({.temperature = 0.5}), AreAbout({4 / 38.0, 25 / 38.0, 0, 9 / 38.0}));
  EXPECT_THAT(Shares({.temperature = 1e300}), AreAbout({1 / 3.0, 1 / 3.0, 0, 1 / 3.0}));
  EXPECT_THAT(Shares({.temperature = 1e-300}), AreAbout({0, 1, 0, 0}));
  EXPECT_THAT(Shares({}), AreAbout({0, 1, 0, 0}));
}

TEST(Sampler, TopPKeepsTheFewestThatReachIt) {
  EXPECT_THAT(Shares({.temperature = 1, .top_p = 0}), AreAbout({0, 1, 0, 0}));
  EXPECT_THAT(Shares({.temperature = 1, .top_p = 0.51}), AreAbout({0, 0.625, 0, 0.375}));
  EXPECT_THAT(Shares({.temperature = 1, .top_p = 0.81}), AreAbout({0.2, 0.5, 0, 0.3}));
  EXPECT_THAT(Shares({.temperature = 0.5, .top_p = 0.6}), AreAbout({0, 1, 0, 0}));
}

TEST(Sampler, FollowsItsSeed) {
  EXPECT_EQ(Shares({.temperature = 1, .seed = 7}), Shares({.temperature = 1, .seed = 7}));
  EXPECT_NE(Shares({.temperature = 1, .seed = 7}), Shares({.temperature = 1, .seed = 8}));
}

}  // namespace
}  // namespace nybble::testing
