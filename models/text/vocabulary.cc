#include "models/text/vocabulary.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <set>
#include <span>
#include <utility>

#include "base/status.h"
#include "models/optional_key.h"
#include "models/text/special_spellings.h"

namespace nybble::models {
namespace {

// The tokens that keys such as tokenizer.ggml.eos_token_id name.
std::set<std::int64_t> NamedTokens(const Metadata& metadata) {
  std::set<std::int64_t> named;
  for (const auto& [key, value] : metadata.entries()) {
    if (!key.starts_with("tokenizer.ggml.") || !key.ends_with("_token_id")) continue;
    if (const auto* id = std::get_if<std::int64_t>(&value.value)) named.insert(*id);
  }
  return named;
}

// Empty for a token that is only ever merged into. A key may name an ordinary token, such as "!"
// for padding, so that alone makes none special.
std::optional<Specials> LevelOf(std::string_view spelling, TokenType type, bool is_named) {
  if (type == TokenType::kControl || type == TokenType::kUnknown || IsSurelyControl(spelling) ||
      (is_named && IsBracketed(spelling) && type != TokenType::kByte)) {
    return Specials::kAll;
  }
  if (type != TokenType::kUserDefined) return std::nullopt;
  return IsBracketed(spelling) ? Specials::kMarkup : Specials::kNone;
}

}  // namespace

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
  const std::set<std::int64_t> named = NamedTokens(metadata);
  Vocabulary vocabulary;
  vocabulary.spellings_.assign(spellings.begin(), spellings.end());
  vocabulary.tokens_.reserve(spellings.size());
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::int64_t code = types.empty() ? 1 : types[token];
    const auto type = code >= 1 && code <= 6 ? static_cast<TokenType>(code) : TokenType::kUnused;
    vocabulary.types_.push_back(type);
    if (spellings[token].empty()) continue;
    const std::optional<Specials> level = LevelOf(spellings[token], type, named.contains(token));
    if (!level || level == Specials::kNone) vocabulary.tokens_[spellings[token]] = token;
    if (!level) continue;
    vocabulary.specials_.push_back({token, *level});
    vocabulary.special_starts_.set(static_cast<std::uint8_t>(spellings[token].front()));
  }
  std::ranges::sort(vocabulary.specials_, {}, [&](const Special& special) {
    return std::pair(std::string_view(spellings[special.token]), special.token);
  });
  return vocabulary;
}

std::optional<Token> Vocabulary::Find(std::string_view spelling) const {
  const auto found = tokens_.find(absl::string_view(spelling.data(), spelling.size()));
  return found != tokens_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<Token> Vocabulary::FindUnknown() const {
  const auto found = std::ranges::find(types_, TokenType::kUnknown);
  if (found == types_.end()) return std::nullopt;
  return static_cast<Token>(found - types_.begin());
}

std::optional<Token> Vocabulary::MatchSpecial(std::string_view text, Specials allowed) const {
  std::optional<Token> longest;
  if (text.empty() || !special_starts_[static_cast<std::uint8_t>(text.front())]) return longest;
  std::span<const Special> candidates = specials_;  // Those that start with the bytes so far.
  for (std::size_t i = 0; i < text.size(); ++i) {
    candidates = std::ranges::equal_range(
        candidates, text.substr(i, 1), {},
        [&](const Special& each) { return std::string_view(spellings_[each.token]).substr(i, 1); });
    if (candidates.empty()) break;
    const auto [token, level] = candidates.front();
    if (spellings_[token].size() == i + 1 && level <= allowed) longest = token;
  }
  return longest;
}

}  // namespace nybble::models
