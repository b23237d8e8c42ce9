#ifndef NYBBLE_MODELS_TEXT_TOKEN_LIST_H_
#define NYBBLE_MODELS_TEXT_TOKEN_LIST_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "models/keys.h"
#include "models/text/pipeline.h"
#include "nybble/metadata.h"
#include "nybble/token.h"

namespace nybble::models {

// Gathers the tokens and merges of a tokenizer.json into GGUF's lists. Failures go to the keys.
class TokenList {
 public:
  void ReadModel(Keys model, const Pipeline& pipeline);
  // Also tells the pipeline what the token strips.
  void ReadAdded(Keys& added, Token token, Pipeline& pipeline);
  std::optional<Token> MarkUnknown(const std::string& spelling);

  Token size() const { return static_cast<Token>(spellings_.size()); }
  bool IsTaken(Token token) const { return token < size() && !spellings_[token].empty(); }
  std::optional<Token> Find(const std::string& spelling) const;

  void MoveTo(Metadata::Entries& entries) &&;

 private:
  bool Place(Keys& keys, const std::string& spelling, std::int64_t token);
  void ReadMerges(Keys& model);

  std::vector<std::string> spellings_;
  std::vector<std::int64_t> types_;
  absl::flat_hash_map<std::string, Token> tokens_;
  std::vector<std::string> merges_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_TOKEN_LIST_H_
