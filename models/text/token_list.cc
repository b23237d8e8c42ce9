#include "models/text/token_list.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/text.h"
#include "models/text/special_spellings.h"
#include "models/text/vocabulary.h"

namespace nybble::models {
namespace {

// Four times the largest vocabulary of today. It bounds the memory that one wild id can take.
constexpr std::int64_t kMostListedTokens = 1 << 20;

constexpr std::int64_t CodeOf(TokenType type) { return static_cast<std::int64_t>(type); }

}  // namespace

bool TokenList::Place(Keys& keys, const std::string& spelling, std::int64_t token) {
  if (token < 0 || token >= kMostListedTokens) {
    keys.Fail(DataLoss("the id of token %s is not from 0 to 2^20 - 1", Quoted(spelling)));
    return false;
  }
  if (token >= size()) {
    spellings_.resize(token + 1);
    types_.resize(token + 1, CodeOf(TokenType::kUnused));
  }
  if (!spellings_[token].empty() && spellings_[token] != spelling) {
    keys.Fail(DataLoss("%s and %s are both token %d", Quoted(spellings_[token]), Quoted(spelling),
                       token));
    return false;
  }
  spellings_[token] = spelling;
  tokens_[spelling] = static_cast<Token>(token);
  return true;
}

void TokenList::ReadModel(Keys model, const Pipeline& pipeline) {
  Keys vocabulary = model.Within("vocab");
  for (const std::string& spelling : vocabulary.Names()) {
    const Token token = vocabulary.Size(spelling, {}, 0);
    if (!vocabulary.status().ok() || !Place(vocabulary, spelling, token)) return;
    const bool is_byte = !pipeline.is_byte_level && spelling.size() == 6 &&
                         spelling.starts_with("<0x") && spelling.ends_with('>');
    types_[token] = CodeOf(is_byte ? TokenType::kByte : TokenType::kNormal);
  }
  ReadMerges(model);
}

// Older files have "left right", and newer ones ["left", "right"].
void TokenList::ReadMerges(Keys& model) {
  const MetadataValue* stored = model.Find("merges");
  if (stored == nullptr) return model.Fail(DataLoss("it has no model.merges"));
  std::vector<std::string> merges;
  if (const auto* pairs = std::get_if<std::vector<MetadataValue>>(&stored->value)) {
    for (const MetadataValue& each : *pairs) {
      const auto* pair = std::get_if<std::vector<std::string>>(&each.value);
      if (pair == nullptr || pair->size() != 2) return model.Fail(DataLoss("a merge is no pair"));
      std::string merge = pair->front() + " " + pair->back();
      // No text has a space left by the time that it is merged.
      if (std::ranges::count(merge, ' ') == 1) merges.push_back(std::move(merge));
    }
  } else {
    merges = model.Texts("merges");
  }
  // A merge that is listed twice has its later rank.
  absl::flat_hash_set<std::string> seen;
  for (auto merge = merges.rbegin(); merge != merges.rend(); ++merge) {
    if (seen.insert(*merge).second) merges_.push_back(std::move(*merge));
  }
  std::ranges::reverse(merges_);
}

void TokenList::ReadAdded(Keys& added, Token token, Pipeline& pipeline) {
  const std::string spelling = added.Text("content");
  token = Find(spelling).value_or(token);
  if (spelling.empty() || !Place(added, spelling, token)) return;
  const bool is_special = added.Flag("special", false);
  const bool is_hidden = is_special && std::ranges::count(kShownSpellings, spelling) == 0;
  types_[token] = CodeOf(is_hidden ? TokenType::kControl : TokenType::kUserDefined);
  added.Refuse("single_word");
  // It would be looked for with the space that every stretch of text is given.
  const NormalizerSteps& steps = pipeline.normalizer;
  if (!is_special && steps.adds_first_space && !steps.spares_spaced_text)
    added.Refuse("normalized");
  if (added.Flag("lstrip", false)) pipeline.strip_before.push_back(token);
  if (added.Flag("rstrip", false)) pipeline.strip_after.push_back(token);
}

std::optional<Token> TokenList::MarkUnknown(const std::string& spelling) {
  const std::optional<Token> token = Find(spelling);
  if (token) types_[*token] = CodeOf(TokenType::kUnknown);
  return token;
}

std::optional<Token> TokenList::Find(const std::string& spelling) const {
  const auto found = tokens_.find(spelling);
  return found != tokens_.end() && !spelling.empty() ? std::optional(found->second) : std::nullopt;
}

void TokenList::MoveTo(Metadata::Entries& entries) && {
  entries["tokenizer.ggml.tokens"] = {std::move(spellings_)};
  entries["tokenizer.ggml.token_type"] = {std::move(types_)};
  entries["tokenizer.ggml.merges"] = {std::move(merges_)};
}

}  // namespace nybble::models
