// SentencePiece's BPE: characters are joined by the scores of the tokens that they make or, in
// Gemma 4 and in a tokenizer.json, by a ranked list of merges.
//
// It has no rule for splitting text. But nothing is joined across two characters that no token has
// side by side, so cutting the text there into words changes no token.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/utf8.h"
#include "models/text/encoding.h"
#include "models/text/merging.h"
#include "models/text/ranked_merges.h"

namespace nybble::models {
namespace {

constexpr const char* kSpace = "\u2581";

class SentencePiece : public Encoding {
 public:
  explicit SentencePiece(const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), unknown_(vocabulary.FindUnknown()) {
    for (int byte = 0; byte < std::ssize(byte_tokens_); ++byte) {
      byte_tokens_[byte] = vocabulary.Find(absl::StrFormat("<0x%02X>", byte));
    }
    for (Token token = 0; token < vocabulary.size(); ++token) {
      std::optional<UChar32> previous;
      for (std::string_view rest = vocabulary.spelling(token); !rest.empty();) {
        const Character character = FirstCharacter(rest);
        if (previous) neighbours_.emplace(*previous, character.code);
        previous = character.code;
        rest.remove_prefix(character.bytes);
      }
    }
  }

  absl::Status Encode(std::string_view text, std::size_t enough,
                      std::vector<Token>& tokens) const override {
    std::string word;
    std::size_t word_bytes = 0;  // In the text, where a space is shorter.
    UChar32 previous = 0;
    while (!text.empty()) {
      const std::size_t bytes = FirstCharacter(text).bytes;
      const std::string_view spelled = text.front() == ' ' ? kSpace : text.substr(0, bytes);
      const UChar32 code = FirstCharacter(spelled).code;
      if (!word.empty() && !neighbours_.contains(std::pair(previous, code))) {
        EncodeWord(word, tokens);
        if (tokens.size() >= enough) return absl::OkStatus();
        word.clear();
        word_bytes = 0;
      }
      word += spelled;
      word_bytes += bytes;
      NYBBLE_RETURN_IF_ERROR(CheckWordLength(word_bytes));
      previous = code;
      text.remove_prefix(bytes);
    }
    EncodeWord(word, tokens);
    return absl::OkStatus();
  }

  std::string Decode(std::string_view spelling) const override {
    return absl::StrReplaceAll({spelling.data(), spelling.size()}, {{kSpace, " "}});
  }

 protected:
  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  virtual std::optional<Merge> Join(const Symbol& left, const Symbol& right) const = 0;

  void EncodeWord(std::string_view word, std::vector<Token>& tokens) const {
    std::vector<Symbol> symbols;
    for (std::string_view rest = word; !rest.empty();) {
      const std::string_view character = rest.substr(0, FirstCharacter(rest).bytes);
      symbols.push_back({character, vocabulary_.Find(character)});
      rest.remove_prefix(character.size());
    }
    const auto rule = [&](const Symbol& left, const Symbol& right) { return Join(left, right); };
    MergeSymbols(rule, symbols);
    for (const Symbol& symbol : symbols) Append(symbol, tokens);
  }

  void Append(const Symbol& symbol, std::vector<Token>& tokens) const {
    const auto token_of = [&](char byte) { return byte_tokens_[static_cast<std::uint8_t>(byte)]; };
    if (symbol.token) {
      tokens.push_back(*symbol.token);
    } else if (std::ranges::all_of(symbol.text, [&](char c) { return token_of(c).has_value(); })) {
      for (const char byte : symbol.text) tokens.push_back(*token_of(byte));
    } else if (unknown_) {
      tokens.push_back(*unknown_);
    }
  }

  const Vocabulary& vocabulary_;
  std::array<std::optional<Token>, 256> byte_tokens_;
  std::optional<Token> unknown_;
  absl::flat_hash_set<std::pair<UChar32, UChar32>> neighbours_;  // Within any token.
};

class ScoredPieces final : public SentencePiece {
 public:
  ScoredPieces(const Vocabulary& vocabulary, std::vector<double> scores)
      : SentencePiece(vocabulary), scores_(std::move(scores)) {}

  Defaults defaults() const override {
    return {.add_bos = true, .add_space = true, .bos = 1, .eos = 2};
  }

 private:
  std::optional<Merge> Join(const Symbol& left, const Symbol& right) const override {
    const auto token = vocabulary().Find({left.text.data(), left.text.size() + right.text.size()});
    if (!token) return std::nullopt;
    return Merge{scores_[*token], *token};
  }

  std::vector<double> scores_;
};

class RankedPieces : public SentencePiece {
 public:
  RankedPieces(const Vocabulary& vocabulary, RankedMerges merges)
      : SentencePiece(vocabulary), merges_(std::move(merges)) {}

  Defaults defaults() const override { return {.add_bos = true}; }

 private:
  std::optional<Merge> Join(const Symbol& left, const Symbol& right) const override {
    return merges_(left, right);
  }

  RankedMerges merges_;
};

// A run of line feeds joins nothing around it, and stays whole if it is a token.
class RankedLines final : public RankedPieces {
 public:
  using RankedPieces::RankedPieces;

  absl::Status Encode(std::string_view text, std::size_t enough,
                      std::vector<Token>& tokens) const override {
    while (!text.empty() && tokens.size() < enough) {
      const bool is_run = text.front() == '\n';
      const std::string_view part =
          text.substr(0, is_run ? text.find_first_not_of('\n') : text.find('\n'));
      if (const auto whole = is_run ? vocabulary().Find(part) : std::nullopt) {
        tokens.push_back(*whole);
      } else {
        NYBBLE_RETURN_IF_ERROR(SentencePiece::Encode(part, enough, tokens));
      }
      text.remove_prefix(part.size());
    }
    return absl::OkStatus();
  }
};

absl::StatusOr<std::vector<double>> ReadScores(const Metadata& metadata, Token count) {
  constexpr std::string_view kKey = "tokenizer.ggml.scores";
  if (!metadata.Has(kKey)) return std::vector<double>(count);
  if (const auto integers = metadata.Integers(kKey); integers.ok()) {
    return std::vector<double>(integers->begin(), integers->end());
  }
  NYBBLE_ASSIGN_OR_RETURN(const auto reals, metadata.Reals(kKey));
  return std::vector(reals.begin(), reals.end());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Encoding>> ReadSentencePiece(const Metadata& metadata,
                                                            const Vocabulary& vocabulary) {
  NYBBLE_ASSIGN_OR_RETURN(std::vector<double> scores, ReadScores(metadata, vocabulary.size()));
  if (std::ssize(scores) != vocabulary.size()) {
    return DataLoss("the vocabulary has %d tokens, but %d scores", vocabulary.size(),
                    scores.size());
  }
  const auto nan = std::ranges::find_if(scores, [](double score) { return std::isnan(score); });
  if (nan != scores.end()) return DataLoss("the score of token %d is NaN", nan - scores.begin());
  return std::make_unique<ScoredPieces>(vocabulary, std::move(scores));
}

absl::StatusOr<std::unique_ptr<Encoding>> ReadRankedPieces(const Metadata& metadata,
                                                           const Vocabulary& vocabulary) {
  NYBBLE_ASSIGN_OR_RETURN(RankedMerges merges, RankedMerges::Read(metadata, vocabulary));
  return std::make_unique<RankedLines>(vocabulary, std::move(merges));
}

absl::StatusOr<std::unique_ptr<Encoding>> ReadJsonPieces(const Metadata& metadata,
                                                         const Vocabulary& vocabulary) {
  NYBBLE_ASSIGN_OR_RETURN(RankedMerges merges, RankedMerges::Read(metadata, vocabulary));
  return std::make_unique<RankedPieces>(vocabulary, std::move(merges));
}

}  // namespace nybble::models
