// What a file must be to load as a model.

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

#include "models/checkpoints/random_models.h"
#include "models/checkpoints/sources.h"
#include "models/language_model.h"
#include "nybble/testing/random_weights.h"
#include "tests/models/on_the_mock.h"

namespace nybble::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

class Llama : public OnTheMock {
 protected:
  // It also computes a token, which some values of a key could spoil.
  absl::Status LoadAndRun(const TestModel& model) {
    NYBBLE_ASSIGN_OR_RETURN(LoadedModel loaded, LoadedModel::From(*backend_, model));
    return loaded.LogitsAfter({1}).status();
  }
  absl::Status LoadWithKey(const char* architecture, const char* key, const MetadataValue& value) {
    TestModel model = RandomModel(architecture);
    model.Set(key, value);
    return LoadAndRun(model);
  }
};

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
  EXPECT_THAT(LoadedModel::From(*backend_, RandomModel("mamba")).status(),
              StatusIs(StatusCode::kUnimplemented, "mamba", "gemma3", "qwen3moe"));
  EXPECT_THAT(LoadWithKey("llama", "rope.scaling.type", {std::string("longrope")}),
              StatusIs(StatusCode::kUnimplemented, "longrope"));
  EXPECT_THAT(LoadWithKey("llama", "attention.key_length", {std::int64_t{514}}),
              StatusIs(StatusCode::kUnimplemented, "514"));
  EXPECT_THAT(LoadWithKey("llama", "block_count", {std::int64_t{1}}),
              StatusIs(StatusCode::kUnimplemented, "blk.1.", "no place"));
  const TempFolder folder;
  EXPECT_THAT(LoadedModel::From(*backend_, folder.Write("m.safetensors", Safetensors({}))).status(),
              StatusIs(StatusCode::kNotFound, "config.json"));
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
      return LoadAndRun(model);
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
      // An absurd magnitude may be too much for the cache, which the step then reports.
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

// The figures are from transformers' _compute_yarn_parameters.
TEST(Yarn, HonoursItsLesserKeys) {
  TestModel model = ModelVariants()["yarn"];
  model.Set("rope.freq_base", {10000.0});
  model.Set("rope.scaling.yarn_beta_fast", {16.0});
  model.Set("rope.scaling.yarn_beta_slow", {2.0});
  model.Set("rope.scaling.yarn_truncate", {false});
  model.Set("rope.scaling.yarn_attn_factor", {1.25});
  ASSERT_OK_AND_ASSIGN(const auto outline, models::ReadGgufOutline(Metadata(model.keys)));
  const models::RopeConfig& rope = outline.config.layers.back().rope;
  EXPECT_THAT(rope.divisors,
              ::testing::Pointwise(::testing::FloatNear(1e-4F),
                                   {1.0F, 1.0F, 1.3216F, 2.9291F, 4.0F, 4.0F, 4.0F, 4.0F}));
  EXPECT_EQ(rope.magnitude, 1.25F);
}

std::int64_t ParametersOf(const models::Checkpoint& checkpoint) {
  std::int64_t parameters = 0;
  for (const auto& [name, source] : checkpoint.tensors) {
    parameters += source.info().rows() * source.info().inputs;
  }
  return parameters;
}

// llama-bench gives the size of Llama-3-8B in Q4_K_M as 4.58 GiB, and its parameters as 8.03
// billion. gpt-oss-20b has 20.91 billion, Gemma 4 31B 30.7, and Qwen3.5-35B-A3B 35.
TEST(RandomCheckpoints, HaveThePublishedSizes) {
  ASSERT_OK_AND_ASSIGN(const models::Checkpoint llama, models::RandomCheckpoint("llama3-8b"));
  EXPECT_NEAR(llama.bytes() / 0x1p30, 4.58, 0.005);
  EXPECT_EQ(ParametersOf(llama), 8'030'261'248);
  EXPECT_NEAR(ParametersOf(models::RandomCheckpoint("gpt-oss-20b").value()) / 1e9, 20.91, 0.005);
  EXPECT_NEAR(ParametersOf(models::RandomCheckpoint("gemma4-31b").value()) / 1e9, 30.7, 0.05);
  EXPECT_NEAR(ParametersOf(models::RandomCheckpoint("qwen3.5-35b-a3b").value()) / 1e9, 35, 0.5);
}

// Packing is the step after every tensor has found its place.
TEST_F(Llama, RandomCheckpointsFitTheirArchitectures) {
  for (const Format format : AllFormats()) mock_->Disable(format);
  for (const char* name : {"llama3-8b", "gemma4-31b", "gpt-oss-20b", "qwen3.5-35b-a3b"}) {
    EXPECT_THAT(models::Load(*backend_, models::RandomCheckpoint(name).value()).status(),
                StatusIs(StatusCode::kUnimplemented, "token_embd.weight"));
  }
}

// Google's configuration gives it a query_pre_attn_scalar of 168.
TEST(Gemma3, TheLargestScalesItsScoresByItsWidth) {
  TestModel model = RandomModel("gemma3");
  model.Set("embedding_length", {std::int64_t{5376}});
  model.Set("attention.head_count", {std::int64_t{32}});
  model.Set("attention.key_length", {std::int64_t{128}});
  EXPECT_EQ(models::ReadGgufOutline(Metadata(model.keys)).value().config.score_scale, std::nullopt);
  model.Set("block_count", {std::int64_t{62}});
  EXPECT_THAT(models::ReadGgufOutline(Metadata(model.keys)).value().config.score_scale,
              ::testing::Optional(::testing::FloatEq(1 / std::sqrt(168.0F))));
}

TEST_F(Llama, ExpertsMayHaveATensorEach) {
  TestModel model = ModelVariants()["mixtral"];
  const std::vector<float> expected =
      LoadedModel::From(*backend_, model).value().LogitsAfter(SomeTokens(9)).value();
  const TestModel::Tensor stack = model.tensors.extract("blk.1.ffn_up_exps.weight").mapped();
  const auto size = std::ssize(stack.values) / 4;
  for (int expert = 0; expert < 4; ++expert) {
    const auto first = stack.values.begin() + expert * size;
    model.tensors[absl::StrFormat("blk.1.ffn_up.%d.weight", expert)] = {
        {stack.extents[0], stack.extents[1]}, {first, first + size}};
  }
  EXPECT_EQ(LoadedModel::From(*backend_, model).value().LogitsAfter(SomeTokens(9)).value(),
            expected);
  model.tensors["blk.1.ffn_up.2.weight"].format = Format::kF16;
  EXPECT_THAT(LoadedModel::From(*backend_, model).status(),
              StatusIs(StatusCode::kUnimplemented, "ffn_up.2", "format"));
  model.tensors.erase("blk.1.ffn_up.2.weight");
  EXPECT_THAT(LoadedModel::From(*backend_, model).status(),
              StatusIs(StatusCode::kDataLoss, "2 x 48 x 32"));
}

// Each is a launch on a GPU.
TEST_F(Llama, ALayerTakesFewOperations) {
  using enum OperationKind;
  using Kinds = std::vector<OperationKind>;
  for (const auto& [name, feed_forward] :
       {std::pair("llama", Kinds{kLinear, kLinear}),
        {"qwen3moe", {kLinear, kRoute, kGroupedLinear, kGroupedLinear, kCombine}}}) {
    ASSERT_OK_AND_ASSIGN(LoadedModel loaded, LoadedModel::From(*backend_, RandomModel(name)));
    mock_->ClearLog();
    ASSERT_OK(loaded.engine.Generate({.prompt = {1, 2}, .most_tokens = 1}));
    Kinds expected = {kFill, kUpload, kDequantize};
    for (int layer = 0; layer < 2; ++layer) {
      expected.insert(expected.end(), {kMultiLinear, kRope, kPagedAttention, kLinear});
      expected.insert(expected.end(), feed_forward.begin(), feed_forward.end());
    }
    expected.insert(expected.end(), {kLinear, kSample});
    Kinds kinds;
    for (const MockCall& call : mock_->Calls()) {
      if (call.operation &&
          (kinds.empty() || kinds.back() != kUpload || call.operation->kind() != kUpload)) {
        kinds.push_back(call.operation->kind());
      }
    }
    EXPECT_EQ(kinds, expected) << name;
  }
}

TEST_F(Llama, TheOutputMayHaveABias) {
  TestModel model = RandomModel("qwen2");
  std::vector<float> expected =
      LoadedModel::From(*backend_, model).value().LogitsAfter({1}).value();
  model.AddRandom("output.bias", {expected.size()}, 1);
  std::ranges::transform(expected, model.tensors["output.bias"].values, expected.begin(),
                         std::plus());
  EXPECT_THAT(LoadedModel::From(*backend_, model).value().LogitsAfter({1}).value(),
              ::testing::Pointwise(::testing::FloatNear(1e-5F), expected));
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

}  // namespace
}  // namespace nybble::testing
