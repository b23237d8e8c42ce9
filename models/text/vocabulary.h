#ifndef NYBBLE_MODELS_TEXT_VOCABULARY_H_
#define NYBBLE_MODELS_TEXT_VOCABULARY_H_

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "nybble/metadata.h"
#include "nybble/token.h"

namespace nybble::models {

// GGUF's values.
enum class TokenType : std::uint8_t {
  kNormal = 1,
  kUnknown = 2,
  kControl = 3,
  kUserDefined = 4,
  kUnused = 5,
  kByte = 6,
};

// Which tokens a text may spell out whole. Each level has those of the one before.
enum class Specials : std::uint8_t {
  kNone,    // Only added tokens that are plain text, such as runs of spaces.
  kMarkup,  // Added tokens such as "<tool_call>" too.
  kAll,     // Control tokens such as "<|im_start|>" too.
};

// The tokens of a GGUF file, as it spells them.
class Vocabulary {
 public:
  static absl::StatusOr<Vocabulary> Read(const Metadata& metadata);

  Token size() const { return static_cast<Token>(spellings_.size()); }
  const std::string& spelling(Token token) const { return spellings_[token]; }
  TokenType type(Token token) const { return types_[token]; }

  // It never finds markup or a control token, so that no text is merged into one.
  std::optional<Token> Find(std::string_view spelling) const;
  std::optional<Token> FindUnknown() const;

  // The longest token that `text` starts with, of those that are matched whole.
  std::optional<Token> MatchSpecial(std::string_view text, Specials allowed) const;

 private:
  std::vector<std::string> spellings_;
  std::vector<TokenType> types_;
  absl::flat_hash_map<std::string, Token> tokens_;
  struct Special {
    Token token;
    Specials level;  // The lowest that matches it.
  };
  std::vector<Special> specials_;    // In order of spelling.
  std::bitset<256> special_starts_;  // Their first bytes.
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_TEXT_VOCABULARY_H_
