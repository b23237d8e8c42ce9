#ifndef NYBBLE_MODELS_TEXT_TOKENIZER_FILES_H_
#define NYBBLE_MODELS_TEXT_TOKENIZER_FILES_H_

#include <string>

#include "absl/status/statusor.h"
#include "models/text/pipeline.h"
#include "nybble/metadata.h"

namespace nybble::models {

// The tokenizer of a Hugging Face folder.
struct TokenizerFiles {
  // It needs tokenizer.json. It also reads tokenizer_config.json, special_tokens_map.json,
  // generation_config.json, config.json and the chat templates, where the folder has them.
  static absl::StatusOr<TokenizerFiles> Read(const std::string& folder);

  // The vocabulary, the special tokens and the chat templates, under the keys of a GGUF file.
  Metadata metadata;
  Pipeline pipeline;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_TOKENIZER_FILES_H_
