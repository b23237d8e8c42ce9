// Tokenizers from folders. make_tokenizers.py wrote the fixtures, with the tokenizers package.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "models/text/pattern_syntax.h"
#include "models/text/tokenizer_files.h"
#include "tests/models/copied_folder.h"
#include "tests/models/test_tokenizers.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

absl::StatusOr<models::Tokenizer> TokenizerOfFolder(const std::string& folder) {
  NYBBLE_ASSIGN_OR_RETURN(const auto files, models::TokenizerFiles::Read(folder));
  return models::Tokenizer::Read(files.metadata, files.pipeline);
}

class JsonForms : public ::testing::TestWithParam<std::string> {};

TEST_P(JsonForms, GiveTheTokensOfTheTokenizersPackage) {
  const std::string folder = Fixture("tokenizers/" + GetParam());
  TempFolder().Write("seed.tokenizer_json", ReadFile(folder + "/tokenizer.json"));
  ASSERT_OK_AND_ASSIGN(const models::Tokenizer tokenizer, TokenizerOfFolder(folder));
  ASSERT_OK_AND_ASSIGN(const Metadata cases, ReadJsonMetadata(folder + "/cases.json"));
  ASSERT_OK_AND_ASSIGN(const auto texts, cases.Texts("texts"));
  ASSERT_OK_AND_ASSIGN(const auto expected, cases.Texts("tokens"));
  for (std::size_t i = 0; i < texts.size(); ++i) {
    ASSERT_OK_AND_ASSIGN(const Tokens tokens,
                         tokenizer.Encode(texts[i], {.specials = models::Specials::kAll}));
    ASSERT_EQ(absl::StrJoin(tokens, " "), expected[i]) << ::testing::PrintToString(texts[i]);
  }
}

INSTANTIATE_TEST_SUITE_P(, JsonForms,
                         ::testing::Values("smollm", "qwen", "llama3", "phi4", "llama2", "mistral",
                                           "always_spaced", "gemma"),
                         [](const auto& form) { return form.param; });

TEST(TokenizerJson, DecodesAllButControlTokens) {
  for (const auto& [form, text] :
       {std::pair("gemma", "the  cat<think>"), {"qwen", "the▁▁cat<think>"}}) {
    ASSERT_OK_AND_ASSIGN(const auto tokenizer,
                         TokenizerOfFolder(Fixture(std::string("tokenizers/") + form)));
    const auto tokens =
        tokenizer.Encode("the▁▁cat<think></s>", {.specials = models::Specials::kAll});
    EXPECT_EQ(Decode(tokenizer, tokens.value()), text);
  }
}

TEST(TokenizerJson, PlainTextSpellsNoSpecialToken) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, TokenizerOfFolder(Fixture("tokenizers/gemma")));
  const TextPiece piece = {"</s><mask>"};
  EXPECT_EQ(Decode(tokenizer, tokenizer.EncodePrompt({&piece, 1}).value()), piece.text);
}

TEST(TokenizerJson, ItsCompanionsNameItsEndsAndAddTokens) {
  const CopiedFolder folder("tokenizers/qwen");
  folder.Write("config.json", R"({"bos_token_id": 9, "eos_token_id": 10})");
  EXPECT_TRUE(TokenizerOfFolder(folder.path()).value().IsEnd(10));
  const std::string settings = R"({"bos_token": {"content": "<s>"}, "eos_token": "<unk>",
      "added_tokens_decoder": {"300": {"content": "<audio>", "special": true}}})";
  folder.Write("seed.tokenizer_json", settings);
  folder.Write("tokenizer_config.json", settings);
  folder.Write("generation_config.json", R"({"eos_token_id": [11, 12, 999999]})");
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, TokenizerOfFolder(folder.path()));
  EXPECT_EQ(tokenizer.bos(), 1);
  EXPECT_FALSE(tokenizer.adds_bos());
  for (const Token token : {0, 11, 12}) EXPECT_TRUE(tokenizer.IsEnd(token)) << token;
  EXPECT_FALSE(tokenizer.IsEnd(10));
  EXPECT_EQ(tokenizer.Encode("<audio>", {.specials = models::Specials::kAll}).value(), Tokens{300});
}

TEST(TokenizerJson, ChatTemplatesGetTheKeysOfGguf) {
  const CopiedFolder folder("tokenizers/qwen");
  const auto read = [&](const std::string& ending) {
    const auto files = models::TokenizerFiles::Read(folder.path()).value();
    return std::string(files.metadata.Text("tokenizer.chat_template" + ending).value_or("none"));
  };
  EXPECT_EQ(read(""), "none");
  folder.Write("tokenizer_config.json", R"({"chat_template": "one"})");
  EXPECT_EQ(read(""), "one");
  folder.Write("tokenizer_config.json", R"({"chat_template": [
      {"name": "default", "template": "two"}, {"name": "tool_use", "template": "three"}]})");
  EXPECT_EQ(read("") + read(".tool_use"), "twothree");
  folder.Write("chat_template.jinja", "\xEF\xBB\xBF{{ four }}\n");
  folder.Write("additional_chat_templates/tool_use.jinja", "five");
  EXPECT_EQ(read("") + read(".tool_use"), "{{ four }}\nfive");
  folder.Write("chat_template.jinja", std::string("\xFF\xFE{\0{\0", 6));
  EXPECT_THAT(TokenizerOfFolder(folder.path()).status(),
              StatusIs(absl::StatusCode::kDataLoss, "chat_template.jinja", "UTF-8"));
}

TEST(TokenizerJson, WhatIsNotBuiltIsRefusedByName) {
  for (const auto& [form, before, after, named] :
       {std::tuple("qwen", R"("NFC")", R"("NFKC")", "NFKC"),
        {"qwen", R"("BPE")", R"("Unigram")", "Unigram"},
        {"qwen", R"("Isolated")", R"("Contiguous")", "Split"},
        {"qwen", R"("add_prefix_space":false)", R"("add_prefix_space":true)", "ByteLevel"},
        {"qwen", R"("dropout":null)", R"("dropout":0.1)", "dropout"},
        {"qwen", R"("single_word":false)", R"("single_word":true)", "single_word"},
        {"qwen", R"(\\p{N}|)", R"(\\p{N}*|)", "empty"},
        {"qwen", R"(\\p{N}|)", R"(\\w|)", "\\w"},
        {"mistral", R"("split":false)", R"("split":true)", "Metaspace"},
        {"gemma", R"("byte_fallback":true)", R"("byte_fallback":false)", "byte fallback"},
        {"gemma", "TemplateProcessing", "BertProcessing", "BertProcessing"}}) {
    const CopiedFolder folder(std::string("tokenizers/") + form);
    folder.Edit("tokenizer.json", before, after);
    EXPECT_THAT(TokenizerOfFolder(folder.path()).status(),
                StatusIs(absl::StatusCode::kUnimplemented, named));
  }
  for (const char* pattern : {R"(\p{N}{1,3}+)", "[a&&b]", "[[:alpha:]]", R"([^\S])", "a\\"}) {
    EXPECT_THAT(models::ForPcre2(pattern), StatusIs(absl::StatusCode::kUnimplemented, "pattern"));
  }
}

TEST(TokenizerJson, DamageIsNamed) {
  EXPECT_THAT(TokenizerOfFolder(TempFolder().path()).status(),
              StatusIs(absl::StatusCode::kNotFound, "tokenizer.json"));
  for (const auto& [before, after, named] : {std::tuple(R"("<s>":1)", R"("<s>":2)", "both token 2"),
                                             {R"("<s>":1)", R"("<s>":2000000000)", "2^20"},
                                             {R"("merges":[)", R"("merges":[["a"],)", "no pair"},
                                             {R"("merges":[)", R"("merges":)", "invalid JSON"}}) {
    const CopiedFolder folder("tokenizers/qwen");
    folder.Edit("tokenizer.json", before, after);
    EXPECT_THAT(TokenizerOfFolder(folder.path()).status(),
                StatusIs(absl::StatusCode::kDataLoss, "tokenizer.json", named));
  }
}

TEST(TokenizerJson, APatternThatRunsAwayIsStopped) {
  const CopiedFolder folder("tokenizers/qwen");
  folder.Edit("tokenizer.json", R"("Regex":")", R"("Regex":"(a+)+[bc]|)");
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, TokenizerOfFolder(folder.path()));
  EXPECT_THAT(tokenizer.Encode(Repeat("a", 100)),
              StatusIs(absl::StatusCode::kResourceExhausted, "cannot split"));
}

}  // namespace
}  // namespace nybble::testing
