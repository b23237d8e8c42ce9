// The input is each of a folder's tokenizer files in turn, and also the text to encode.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "models/text/tokenizer.h"
#include "models/text/tokenizer_files.h"
#include "tests/formats/test_files.h"
#include "tests/fuzz/exercise.h"

namespace {

void ExerciseTokenizer(const std::string& folder, std::string_view text) {
  using nybble::models::Tokenizer;
  const auto files = nybble::models::TokenizerFiles::Read(folder);
  if (!files.ok()) return nybble::testing::CheckStatus(files.status());
  const absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Read(files->metadata, files->pipeline);
  if (!tokenizer.ok()) return nybble::testing::CheckStatus(tokenizer.status());
  const auto tokens = tokenizer->Encode(text, {.specials = nybble::models::Specials::kAll});
  if (!tokens.ok()) return;  // The file's pattern may take too many steps.
  for (const nybble::Token token : *tokens) {
    if (token < 0 || token >= tokenizer->size()) std::abort();
    tokenizer->Decode(token);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string_view text = input.substr(0, 512);
  static const nybble::testing::TempFolder folder;
  folder.Write("tokenizer.json", input);
  ExerciseTokenizer(folder.path(), text);

  folder.Write("tokenizer.json", R"({
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}})");
  for (const char* name : {"tokenizer_config.json", "generation_config.json"}) {
    const std::string path = folder.Write(name, input);
    ExerciseTokenizer(folder.path(), text);
    std::remove(path.c_str());
  }
  return 0;
}
