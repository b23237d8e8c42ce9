// Whole models through C. tests/models has the engine's own rules.

#include "nybble/c_api.h"
// Padding would make a struct's size ambiguous between releases.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include "nybble/c_models.h"
#pragma GCC diagnostic pop

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "tests/bindings/c/take_status.h"
#include "tests/formats/test_files.h"
#include "tests/models/test_models.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;
using enum absl::StatusCode;

// The model follows "ab", which is token 264, with "a", "ba", "!" and the end.
class CModels : public ::testing::Test {
 protected:
  void SetUp() override {
    const TempFolder folder;
    TestModel model = RecitingModel({264, 260, 263, 3 + '!', 2});
    model.keys["tokenizer.chat_template.tool_use"] = {std::string("{{ tools }}")};
    model.keys["general.sampling.temp"] = {0.5};
    const std::string path = folder.Write("m.gguf", model.Gguf());
    ASSERT_OK(Take(nybble_backend_create("mock", nullptr, &backend_)));
    ASSERT_OK(Take(nybble_language_model_load(backend_, path.c_str(), nullptr, &model_)));
    const NybbleEngineOptions options = {.struct_size = sizeof options, .context = 8};
    ASSERT_OK(Take(nybble_engine_create(model_, &options, &engine_)));
  }
  // In the order that leaves the most to the library.
  void TearDown() override {
    nybble_backend_destroy(backend_);
    nybble_language_model_destroy(model_);
    nybble_engine_destroy(engine_);
    nybble_output_list_destroy(list_);
  }

  absl::StatusOr<NybbleOutput> Generate(NybbleRequest request) {
    request.struct_size = sizeof request;
    nybble_output_list_destroy(std::exchange(list_, nullptr));
    absl::Status status = Take(nybble_engine_generate(engine_, &request, &list_));
    if (!status.ok()) return status;
    return OutputAt(0);
  }
  NybbleOutput OutputAt(std::size_t index) {
    NybbleOutput output = {sizeof output};
    EXPECT_OK(Take(nybble_output_list_get(list_, index, &output)));
    return output;
  }

  NybbleBackend* backend_ = nullptr;
  NybbleLanguageModel* model_ = nullptr;
  NybbleEngine* engine_ = nullptr;
  NybbleOutputList* list_ = nullptr;
};

TEST_F(CModels, TokensAndTextAreWrittenOnlyIfTheyFit) {
  const std::array<NybbleTextPiece, 2> pieces = {{{"abc", 2, 0}, {"<|im_end|>", 10, 1}}};
  std::array<NybbleToken, 3> tokens = {};
  std::size_t size = 0;
  ASSERT_OK(Take(nybble_tokenize(model_, pieces.data(), 2, tokens.data(), 2, &size)));
  EXPECT_EQ(size, 3);
  EXPECT_THAT(tokens, ElementsAre(0, 0, 0));
  ASSERT_OK(Take(nybble_tokenize(model_, pieces.data(), 2, tokens.data(), 3, &size)));
  EXPECT_THAT(tokens, ElementsAre(1, 264, 268));

  std::string text = "....";
  ASSERT_OK(Take(nybble_detokenize(model_, tokens.data(), 3, nullptr, 0, &size)));
  ASSERT_OK(Take(nybble_detokenize(model_, tokens.data(), 3, text.data(), size, &size)));
  EXPECT_EQ(text, " ab.");

  NybbleLanguageModelInfo info = {sizeof info};
  ASSERT_OK(Take(nybble_language_model_describe(model_, &info)));
  EXPECT_EQ(info.vocabulary_size, 269);
}

TEST_F(CModels, TellTemplatesAndGrammarsOfTheirTokens) {
  NybbleLanguageModelInfo model = {sizeof model};
  ASSERT_OK(Take(nybble_language_model_describe(model_, &model)));
  EXPECT_THAT((std::array{model.bos, model.eos}), ElementsAre(1, 2));

  const std::array<NybbleTextPiece, 2> pieces = {{{"ab", 2, 0}, {"<|im_end|>", 10, 1}}};
  std::array<NybbleToken, 2> tokens = {};
  std::size_t size = 0;
  ASSERT_OK(Take(nybble_tokenize_exactly(model_, pieces.data(), 2, 0, tokens.data(), 2, &size)));
  EXPECT_THAT(tokens, ElementsAre(264, 268));
  ASSERT_OK(Take(nybble_tokenize_exactly(model_, pieces.data(), 2, 1, nullptr, 0, &size)));
  EXPECT_EQ(size, 1);

  NybbleTokenInfo token = {sizeof token};
  ASSERT_OK(Take(nybble_token_describe(model_, 268, &token)));
  EXPECT_TRUE(token.is_special && token.is_end);
  ASSERT_OK(Take(nybble_token_describe(model_, 264, &token)));
  EXPECT_FALSE(token.is_special || token.is_end);
  EXPECT_THAT(Take(nybble_token_describe(model_, 269, &token)), StatusIs(kInvalidArgument, "269"));

  const auto text_from = [&](auto function, auto argument) {
    std::string text(20, '.');
    EXPECT_OK(Take(function(model_, argument, text.data(), text.size(), &size)));
    return text.substr(0, size);
  };
  EXPECT_EQ(text_from(nybble_token_spelling, 264), "▁ab");
  EXPECT_EQ(text_from(nybble_token_bytes, 264), " ab");
  EXPECT_EQ(text_from(nybble_chat_template, "tool_use"), "{{ tools }}");
  EXPECT_EQ(text_from(nybble_chat_template, nullptr), "");
}

TEST_F(CModels, ASuggestionLeavesTheOtherFieldsAlone) {
  NybbleRequest request = {.struct_size = sizeof request, .temperature = 2, .top_k = 7};
  ASSERT_OK(Take(nybble_suggest_sampling(model_, &request)));
  EXPECT_EQ(request.temperature, 0.5);
  EXPECT_EQ(request.top_k, 7);
}

TEST_F(CModels, EachWayToFinish) {
  const auto result = [&](const NybbleRequest& request) {
    const NybbleOutput output = Generate(request).value();
    return std::pair(std::string(output.text, output.text_size), output.finish);
  };
  using ::testing::Pair;
  const char* const stop = "b";
  EXPECT_THAT(result({.text = "ab"}), Pair("aba!", NYBBLE_FINISH_END));
  EXPECT_THAT(result({.text = "ab", .most_tokens = 1}), Pair("a", NYBBLE_FINISH_LENGTH));
  EXPECT_THAT(result({.text = "ab", .most_tokens = -1}), Pair("", NYBBLE_FINISH_LENGTH));
  EXPECT_THAT(result({.text = "ab", .stop = &stop, .stop_count = 1}),
              Pair("a", NYBBLE_FINISH_STOP));
  EXPECT_EQ(result({.text = "ab", .ignore_end = 1}).second, NYBBLE_FINISH_CONTEXT);
}

TEST_F(CModels, ADraftModelGuesses) {
  nybble_engine_destroy(std::exchange(engine_, nullptr));
  const NybbleEngineOptions options = {
      .struct_size = sizeof options, .draft_tokens = 2, .draft_model = model_};
  ASSERT_OK(Take(nybble_engine_create(model_, &options, &engine_)));
  ASSERT_OK_AND_ASSIGN(const NybbleOutput output, Generate({.text = "ab"}));
  EXPECT_STREQ(output.text, "aba!");
  NybbleEngineInfo info = {sizeof info};
  ASSERT_OK(Take(nybble_engine_describe(engine_, &info)));
  EXPECT_THAT((std::array{output.drafted_tokens, output.accepted_tokens, info.drafted_tokens,
                          info.accepted_tokens}),
              ::testing::Each(2));
}

TEST_F(CModels, ABiasAMaskAndForcedTokensChoose) {
  const NybbleToken prompt = 264;
  const NybbleToken forced = 5;
  const NybbleTokenValue bias = {9, 1e5};
  const auto mask = [](void* calls, const NybbleToken* /*generated*/, std::size_t generated_count,
                       std::uint32_t* allowed, std::size_t words) -> NybbleCode {
    ++*static_cast<int*>(calls);
    if (generated_count == 3) return NYBBLE_NOT_FOUND;
    if (generated_count == 2) std::fill_n(allowed, words, 0), allowed[0] = 1 << 7;
    return NYBBLE_OK;
  };
  int calls = 0;
  NybbleRequest request = {.tokens = &prompt,
                           .token_count = 1,
                           .most_tokens = 3,
                           .bias = &bias,
                           .bias_count = 1,
                           .mask = mask,
                           .mask_context = &calls,
                           .forced = &forced,
                           .forced_count = 1};
  ASSERT_OK_AND_ASSIGN(const NybbleOutput output, Generate(request));
  EXPECT_THAT(std::vector(output.tokens, output.tokens + output.token_count), ElementsAre(5, 9, 7));
  EXPECT_EQ(calls, 2);
  request.most_tokens = 4;
  EXPECT_THAT(Generate(request), StatusIs(kNotFound));
}

TEST_F(CModels, PredictionsPointIntoTheirList) {
  ASSERT_OK_AND_ASSIGN(
      const NybbleOutput output,
      Generate({.text = "ab", .most_tokens = 1, .likeliest = 2, .logits = 1, .predict_from = 1}));
  ASSERT_EQ(output.prediction_count, 2);
  NybblePrediction prediction = {sizeof prediction};
  ASSERT_OK(Take(nybble_output_list_get_prediction(list_, 0, 1, &prediction)));
  EXPECT_EQ(prediction.position, 2);
  ASSERT_EQ(prediction.likeliest_count, 2);
  EXPECT_EQ(prediction.likeliest[0].token, 260);
  ASSERT_EQ(prediction.logit_count, 269);
  double sum = 0;
  for (int i = 0; i < 269; ++i) sum += std::exp(double{prediction.logits[i]});
  EXPECT_NEAR(prediction.actual.value, prediction.logits[260] - std::log(sum), 1e-4);
  EXPECT_THAT(Take(nybble_output_list_get_prediction(list_, 0, 2, &prediction)),
              StatusIs(kInvalidArgument));
}

TEST_F(CModels, StepsGiveEachRequestsOutput) {
  const NybbleRequest request = {.struct_size = sizeof request, .text = "ab"};
  std::array<std::int64_t, 2> ids = {};
  for (std::int64_t& id : ids) ASSERT_OK(Take(nybble_engine_submit(engine_, &request, &id)));
  nybble_engine_cancel(engine_, ids[0]);
  ASSERT_OK(Take(nybble_engine_step(engine_, &list_)));
  ASSERT_EQ(nybble_output_list_size(list_), 2);
  EXPECT_EQ(OutputAt(0).id, ids[0]);
  EXPECT_EQ(OutputAt(0).finish, NYBBLE_FINISH_CANCELLED);
  EXPECT_EQ(OutputAt(0).code, NYBBLE_CANCELLED);
  EXPECT_EQ(OutputAt(1).finish, NYBBLE_FINISH_NOT_YET);
  EXPECT_STREQ(OutputAt(1).text, "a");

  NybbleEngineInfo info = {sizeof info};
  ASSERT_OK(Take(nybble_engine_describe(engine_, &info)));
  EXPECT_THAT((std::array{info.context, info.waiting, info.running, info.held_tokens}),
              ElementsAre(8, 0, 1, 16));
  EXPECT_FALSE(info.is_idle);
}

TEST_F(CModels, BadInputNamesItsCause) {
  const NybbleToken token = 1;
  const char* const no_stop = nullptr;
  EXPECT_THAT(Generate({}), StatusIs(kInvalidArgument, "prompt"));
  EXPECT_THAT(Generate({.text = "a", .tokens = &token, .token_count = 1}),
              StatusIs(kInvalidArgument, "tokens"));
  EXPECT_THAT(Generate({.token_count = 1}), StatusIs(kInvalidArgument, "tokens"));
  EXPECT_THAT(Generate({.text = "a", .stop = &no_stop, .stop_count = 1}),
              StatusIs(kInvalidArgument, "stop"));
  EXPECT_THAT(Generate({.text = "a", .top_k = std::int64_t{1} << 32}),
              StatusIs(kInvalidArgument, "top_k"));
  EXPECT_THAT(Generate({.text = "a", .temperature = -1}),
              StatusIs(kInvalidArgument, "temperature"));
  EXPECT_THAT(Take(nybble_engine_step(nullptr, &list_)), StatusIs(kInvalidArgument, "engine"));
}

}  // namespace
}  // namespace nybble::testing
