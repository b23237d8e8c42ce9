#include "models/text/tokenizer.h"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <system_error>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "models/optional_key.h"
#include "models/text/special_spellings.h"

namespace nybble::models {
namespace {

std::string Key(std::string_view name) { return std::string("tokenizer.ggml.").append(name); }

absl::StatusOr<std::optional<Token>> ReadToken(const Metadata& metadata, std::string_view name,
                                               Token count, std::optional<Token> fallback = {}) {
  if (!metadata.Has(Key(name))) return fallback < count ? fallback : std::nullopt;
  NYBBLE_ASSIGN_OR_RETURN(const std::int64_t id, metadata.Integer(Key(name)));
  // Some converters write -1, in 32 bits, for a token that the model lacks.
  if (id == -1 || id == 0xFFFFFFFF) return std::nullopt;
  if (id >= 0 && id < count) return static_cast<Token>(id);
  return DataLoss("%s is %d, but the vocabulary has %d tokens", Key(name), id, count);
}

// "<0x0A>" is a line feed.
std::string DecodeByte(const std::string& spelling) {
  std::uint8_t byte = 0;
  const bool is_byte = spelling.size() == 6 && spelling.starts_with("<0x") &&
                       std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5];
  return is_byte ? std::string(1, static_cast<char>(byte)) : spelling;
}

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::Read(const Metadata& metadata,
                                          std::string_view splitting_rule) {
  NYBBLE_ASSIGN_OR_RETURN(const std::string_view kind, metadata.Text(Key("model")));
  if (kind != "llama" && kind != "gpt2") {
    return Unimplemented("the tokenizer %s is not llama or gpt2", Quoted(kind));
  }
  NYBBLE_ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Read(metadata));
  Tokenizer tokenizer;
  tokenizer.vocabulary_ = std::make_unique<Vocabulary>(std::move(vocabulary));
  const Vocabulary& words = *tokenizer.vocabulary_;
  NYBBLE_ASSIGN_OR_RETURN(tokenizer.encoding_,
                          kind == "llama" ? ReadSentencePiece(metadata, words)
                                          : ReadBytePairs(metadata, words, splitting_rule));
  NYBBLE_RETURN_IF_ERROR(tokenizer.ReadNormalization(metadata));
  NYBBLE_RETURN_IF_ERROR(tokenizer.ReadSpecialTokens(metadata));
  return tokenizer;
}

absl::Status Tokenizer::ReadNormalization(const Metadata& metadata) {
  for (const char* name : {"normalizer.lowercase", "normalizer.strip_accents",
                           "remove_extra_whitespaces", "precompiled_charsmap", "suppress_tokens"}) {
    const auto entry = metadata.entries().find(Key(name));
    if (entry != metadata.entries().end() && IsSwitchedOn(entry->second)) {
      return Unimplemented("it sets %s, which Nybble does not apply", Key(name));
    }
  }
  NYBBLE_ASSIGN_OR_RETURN(composes_, OrElse(metadata.Boolean(Key("normalizer.nfc")), false));
  NYBBLE_ASSIGN_OR_RETURN(const bool adds_space, OrElse(metadata.Boolean(Key("add_space_prefix")),
                                                        encoding_->defaults().add_space));
  NYBBLE_ASSIGN_OR_RETURN(const std::string_view scheme,
                          OrElse(metadata.Text(Key("metaspace.prepend_scheme")), "always"));
  adds_first_space_ = adds_space && scheme != "never";
  adds_later_spaces_ = adds_space && scheme == "always";
  return absl::OkStatus();
}

std::optional<Token> Tokenizer::FindSpecial(std::string_view spelling) const {
  const std::optional<Token> token = vocabulary_->MatchSpecial(spelling, Specials::kAll);
  return token && vocabulary_->spelling(*token) == spelling ? token : std::nullopt;
}

absl::Status Tokenizer::ReadSpecialTokens(const Metadata& metadata) {
  const Encoding::Defaults defaults = encoding_->defaults();
  const auto flag = [&](std::string_view name, bool fallback) {
    return OrElse(metadata.Boolean(Key(name)), fallback);
  };
  NYBBLE_ASSIGN_OR_RETURN(adds_bos_, flag("add_bos_token", defaults.add_bos));
  NYBBLE_ASSIGN_OR_RETURN(adds_eos_, flag("add_eos_token", false));
  NYBBLE_ASSIGN_OR_RETURN(bos_, ReadToken(metadata, "bos_token_id", size(), defaults.bos));
  NYBBLE_ASSIGN_OR_RETURN(eos_, ReadToken(metadata, "eos_token_id", size(), defaults.eos));
  if ((adds_bos_ && !bos_) || (adds_eos_ && !eos_)) {
    return DataLoss("the tokenizer adds a%s token, but names none",
                    adds_bos_ && !bos_ ? " BOS" : "n EOS");
  }
  if (eos_) ends_.push_back(*eos_);
  for (const char* name : {"eot_token_id", "eom_token_id", "fim_pad_token_id", "fim_rep_token_id",
                           "fim_sep_token_id"}) {
    NYBBLE_ASSIGN_OR_RETURN(const std::optional<Token> end, ReadToken(metadata, name, size()));
    if (end) ends_.push_back(*end);
  }
  for (const std::string_view spelling : kEndSpellings) {
    // Where a turn ends in "<|return|>", "<|end|>" closes only one of its messages.
    if (spelling == "<|end|>" && FindSpecial("<|return|>")) continue;
    if (const std::optional<Token> end = FindSpecial(spelling)) ends_.push_back(*end);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Tokenizer::Normalize(std::string_view plain, bool is_first) const {
  std::string text = (is_first ? adds_first_space_ : adds_later_spaces_) ? " " : "";
  if (!composes_) return std::move(text.append(plain));
  UErrorCode error =
      std::in_range<std::int32_t>(plain.size()) ? U_ZERO_ERROR : U_INPUT_TOO_LONG_ERROR;
  icu::StringByteSink<std::string> sink(&text);
  if (const icu::Normalizer2* nfc = icu::Normalizer2::getNFCInstance(error)) {
    nfc->normalizeUTF8(0, {plain.data(), static_cast<std::int32_t>(plain.size())}, sink, nullptr,
                       error);
  }
  if (U_FAILURE(error)) return Unavailable("ICU cannot normalise the text: %s", u_errorName(error));
  return text;
}

absl::StatusOr<std::vector<Token>> Tokenizer::Encode(std::string_view text,
                                                     const EncodeOptions& options) const {
  std::vector<Token> tokens;
  if (options.add_ends && adds_bos_) tokens.push_back(*bos_);
  for (bool is_first = true; !text.empty() && tokens.size() < options.most_tokens;
       is_first = false) {
    std::size_t plain = 0;
    std::optional<Token> special;
    for (; plain < text.size(); ++plain) {
      special = vocabulary_->MatchSpecial(text.substr(plain), options.specials);
      if (special) break;
    }
    if (plain != 0) {
      NYBBLE_ASSIGN_OR_RETURN(const std::string stretch,
                              Normalize(text.substr(0, plain), is_first));
      NYBBLE_RETURN_IF_ERROR(encoding_->Encode(stretch, options.most_tokens, tokens));
    }
    if (!special) break;
    tokens.push_back(*special);
    text.remove_prefix(plain + vocabulary_->spelling(*special).size());
  }
  if (options.add_ends && adds_eos_) tokens.push_back(*eos_);
  tokens.resize(std::min(tokens.size(), options.most_tokens));
  return tokens;
}

std::string Tokenizer::Decode(Token token) const {
  if (token < 0 || token >= size()) return "";
  const std::string& spelling = vocabulary_->spelling(token);
  switch (vocabulary_->type(token)) {
    case TokenType::kNormal:
      return encoding_->Decode(spelling);
    case TokenType::kUserDefined:
      return spelling;
    case TokenType::kByte:
      return DecodeByte(spelling);
    default:
      return "";
  }
}

bool Tokenizer::IsEnd(Token token) const { return std::ranges::find(ends_, token) != ends_.end(); }

}  // namespace nybble::models
