// The input is text for vocabularies that can spell every byte, and then a GGUF file whose own
// tokenizer must cope with the same bytes.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "models/text/tokenizer.h"
#include "models/text/utf8_stream.h"
#include "tests/formats/test_files.h"
#include "tests/fuzz/exercise.h"

namespace {

using nybble::models::Specials;
using nybble::models::Tokenizer;

// With no splitting rule it is SentencePiece.
Tokenizer WholeTokenizer(const std::string& rule) {
  std::vector<std::string> tokens = {"▁", "aa", "aaa", "ab", "▁a", "▁▁"};
  if (!rule.empty()) tokens = {"aa", "aaa", "ab", "Ġa", "ĠĠ"};
  std::vector<std::int64_t> types(tokens.size(), 1);
  for (int code = 0; code < (rule.empty() ? 256 : 256 + 68); ++code) {
    const std::string two_bytes = {static_cast<char>(0xC0 | code >> 6),
                                   static_cast<char>(0x80 | (code & 0x3F))};
    const std::string character = code < 0x80 ? std::string(1, static_cast<char>(code)) : two_bytes;
    tokens.push_back(rule.empty() ? absl::StrFormat("<0x%02X>", code) : character);
    types.push_back(rule.empty() ? 6 : 1);
  }
  tokens.insert(tokens.end(), {"<u>", "<u>>"});
  types.insert(types.end(), {4, 4});
  const std::vector<std::string> merges = {"a a", "Ġ Ġ", "aa a", "Ġ a", "a b"};
  const nybble::Metadata metadata({
      {"tokenizer.ggml.model", {std::string(rule.empty() ? "llama" : "gpt2")}},
      {"tokenizer.ggml.pre", {rule}},
      {"tokenizer.ggml.tokens", {tokens}},
      {"tokenizer.ggml.token_type", {types}},
      {"tokenizer.ggml.merges", {merges}},
      {"tokenizer.ggml.add_bos_token", {false}},
      {"tokenizer.ggml.add_space_prefix", {false}},
  });
  return Tokenizer::Read(metadata).value();
}

std::string RoundTrip(const Tokenizer& tokenizer, std::string_view text, bool parse_controls) {
  std::string decoded;
  const auto tokens =
      tokenizer.Encode(text, {.specials = parse_controls ? Specials::kAll : Specials::kMarkup});
  for (const nybble::models::Token token : tokens.value()) {
    if (token < 0 || token >= tokenizer.size()) std::abort();
    decoded += tokenizer.Decode(token);
  }
  return decoded;
}

// Valid text passes through unchanged, so the second pass checks the first.
void CheckStreaming(std::string_view text) {
  nybble::models::Utf8Stream stream;
  std::string valid;
  for (const char& byte : text) valid += stream.Push({&byte, 1});
  valid += stream.Finish();
  if (stream.Push(valid) != valid) std::abort();
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string input(reinterpret_cast<const char*>(data), size);
  static const Tokenizer sentence_piece = WholeTokenizer("");
  static const Tokenizer byte_pairs[] = {WholeTokenizer("llama-bpe"), WholeTokenizer("qwen2"),
                                         WholeTokenizer("tekken"), WholeTokenizer("smollm"),
                                         WholeTokenizer("default")};
  const std::string text = input.substr(0, 512);
  if (RoundTrip(sentence_piece, text, false) != absl::StrReplaceAll(text, {{"▁", " "}}) ||
      RoundTrip(byte_pairs[size % std::size(byte_pairs)], text, false) != text) {
    std::abort();
  }
  CheckStreaming(text);

  static const nybble::testing::TempFolder folder;
  const auto file = nybble::ModelFile::Open(folder.Write("v.gguf", input));
  if (!file.ok()) return 0;
  const absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Read(file->metadata());
  nybble::testing::CheckStatus(tokenizer.status());
  if (!tokenizer.ok()) return 0;
  RoundTrip(*tokenizer, input, size % 2 == 0);
  for (nybble::models::Token token = 0; token < tokenizer->size(); ++token)
    tokenizer->Decode(token);
  return 0;
}
