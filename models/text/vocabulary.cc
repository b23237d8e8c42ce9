#include "models/text/vocabulary.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <span>
#include <utility>

#include "base/status.h"
#include "models/optional_key.h"

namespace nybble::models {

absl::StatusOr<Vocabulary> Vocabulary::Read(const Metadata& metadata) {
  NYBBLE_ASSIGN_OR_RETURN(const auto spellings, metadata.Texts("tokenizer.ggml.tokens"));
  NYBBLE_ASSIGN_OR_RETURN(const auto types,
                          OrElse(metadata.Integers("tokenizer.ggml.token_type"), {}));
  if (spellings.empty() || spellings.size() > std::numeric_limits<Token>::max()) {
    return DataLoss("the vocabulary has %d tokens", spellings.size());
  }
  if (!types.empty() && types.size() != spellings.size()) {
    return DataLoss("the vocabulary has %d tokens, but %d types", spellings.size(), types.size());
  }
  Vocabulary vocabulary;
  vocabulary.spellings_.assign(spellings.begin(), spellings.end());
  vocabulary.tokens_.reserve(spellings.size());
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::int64_t code = types.empty() ? 1 : types[token];
    const auto type = code >= 1 && code <= 6 ? static_cast<TokenType>(code) : TokenType::kUnused;
    vocabulary.types_.push_back(type);
    if (spellings[token].empty()) continue;
    const bool controls = type == TokenType::kControl || type == TokenType::kUnknown;
    if (!controls) vocabulary.tokens_[spellings[token]] = token;
    if (controls || type == TokenType::kUserDefined) vocabulary.specials_.push_back(token);
  }
  std::ranges::sort(vocabulary.specials_, {}, [&](Token token) {
    return std::pair(std::string_view(spellings[token]), token);
  });
  return vocabulary;
}

std::optional<Token> Vocabulary::Find(std::string_view spelling) const {
  const auto found = tokens_.find(absl::string_view(spelling.data(), spelling.size()));
  return found != tokens_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<Token> Vocabulary::MatchSpecial(std::string_view text, bool controls) const {
  std::optional<Token> longest;
  std::span<const Token> candidates = specials_;  // Those that start with the bytes so far.
  for (std::size_t i = 0; i < text.size() && !candidates.empty(); ++i) {
    candidates = std::ranges::equal_range(candidates, text.substr(i, 1), {}, [&](Token token) {
      return std::string_view(spellings_[token]).substr(i, 1);
    });
    if (candidates.empty() || spellings_[candidates.front()].size() != i + 1) continue;
    if (controls || types_[candidates.front()] == TokenType::kUserDefined) {
      longest = candidates.front();
    }
  }
  return longest;
}

}  // namespace nybble::models
