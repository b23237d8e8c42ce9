#include "models/text/tokenizer.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text.h"
#include "base/utf8.h"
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

std::map<std::string, std::string, std::less<>> ReadChatTemplates(const Metadata& metadata) {
  constexpr std::string_view kKey = "tokenizer.chat_template";
  std::map<std::string, std::string, std::less<>> templates;
  for (const auto& [key, value] : metadata.entries()) {
    const auto* text = std::get_if<std::string>(&value.value);
    if (text == nullptr || !key.starts_with(kKey)) continue;
    templates[key.substr(std::min(key.size(), kKey.size() + 1))] = *text;
  }
  return templates;
}

bool HasArchitecture(const Metadata& metadata, std::string_view architecture) {
  return metadata.Text("general.architecture").value_or("") == architecture;
}

// No key says that a SentencePiece vocabulary is Phi-3's. Some copies have Llama's architecture.
bool IsPhi3(const Metadata& metadata) {
  std::string name(metadata.Text("general.name").value_or(""));
  absl::AsciiStrToLower(&name);
  return HasArchitecture(metadata, "phi3") || name.find("phi3") != std::string::npos ||
         name.find("phi-3") != std::string::npos;
}

std::string_view SkipWhiteSpace(std::string_view text) {
  while (!text.empty()) {
    const Character character = FirstCharacter(text);
    if (character.code < 0 || !u_isUWhiteSpace(character.code)) break;
    text.remove_prefix(character.bytes);
  }
  return text;
}

// Without the white space at its end.
std::string_view TrimWhiteSpace(std::string_view text) {
  std::size_t kept = 0;
  for (std::string_view rest = SkipWhiteSpace(text); !rest.empty(); rest = SkipWhiteSpace(rest)) {
    rest.remove_prefix(FirstCharacter(rest).bytes);
    kept = text.size() - rest.size();
  }
  return text.substr(0, kept);
}

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::Read(const Metadata& metadata,
                                          std::string_view splitting_rule) {
  NYBBLE_ASSIGN_OR_RETURN(const std::string_view kind, metadata.Text(Key("model")));
  if (kind != "llama" && kind != "gemma4" && kind != "gpt2") {
    return Unimplemented("the tokenizer %s is not llama, gemma4 or gpt2", Quoted(kind));
  }
  Tokenizer tokenizer;
  NYBBLE_RETURN_IF_ERROR(tokenizer.ReadVocabulary(metadata));
  const Vocabulary& words = *tokenizer.vocabulary_;
  NYBBLE_ASSIGN_OR_RETURN(tokenizer.encoding_,
                          kind == "llama"    ? ReadSentencePiece(metadata, words)
                          : kind == "gemma4" ? ReadRankedPieces(metadata, words)
                                             : ReadBytePairs(metadata, words, splitting_rule));
  NYBBLE_ASSIGN_OR_RETURN(tokenizer.normalizer_,
                          Normalizer::Read(metadata, tokenizer.encoding_->defaults().add_space));
  NYBBLE_RETURN_IF_ERROR(tokenizer.ReadSpecialTokens(metadata));
  if (kind != "llama" || !IsPhi3(metadata)) return tokenizer;
  for (Token token = 0; token < words.size(); ++token) {
    if (std::ranges::count(kSpaceKeepingSpellings, words.spelling(token)) == 0) {
      tokenizer.strip_after_.insert(token);
    }
  }
  return tokenizer;
}

absl::StatusOr<Tokenizer> Tokenizer::Read(const Metadata& metadata, const Pipeline& pipeline) {
  Tokenizer tokenizer;
  NYBBLE_RETURN_IF_ERROR(tokenizer.ReadVocabulary(metadata));
  const Vocabulary& words = *tokenizer.vocabulary_;
  NYBBLE_ASSIGN_OR_RETURN(Splitter splitter,
                          Splitter::Create(pipeline.patterns, pipeline.takes_whole_pieces));
  NYBBLE_ASSIGN_OR_RETURN(tokenizer.encoding_,
                          pipeline.is_byte_level
                              ? ReadJsonBytePairs(metadata, words, std::move(splitter))
                              : ReadJsonPieces(metadata, words));
  tokenizer.normalizer_ = Normalizer(pipeline.normalizer);
  tokenizer.ends_ = pipeline.ends;
  tokenizer.strip_before_ = {pipeline.strip_before.begin(), pipeline.strip_before.end()};
  tokenizer.strip_after_ = {pipeline.strip_after.begin(), pipeline.strip_after.end()};
  tokenizer.decodes_added_ = !pipeline.is_byte_level;
  NYBBLE_RETURN_IF_ERROR(tokenizer.ReadSpecialTokens(metadata));
  return tokenizer;
}

absl::Status Tokenizer::ReadVocabulary(const Metadata& metadata) {
  NYBBLE_ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Read(metadata));
  vocabulary_ = std::make_unique<Vocabulary>(std::move(vocabulary));
  return absl::OkStatus();
}

std::optional<Token> Tokenizer::FindSpecial(std::string_view spelling) const {
  const std::optional<Token> token = vocabulary_->MatchSpecial(spelling, Specials::kAll);
  return token && vocabulary_->spelling(*token) == spelling ? token : std::nullopt;
}

absl::Status Tokenizer::ReadSpecialTokens(const Metadata& metadata) {
  chat_templates_ = ReadChatTemplates(metadata);
  const Encoding::Defaults defaults = encoding_->defaults();
  const auto flag = [&](std::string_view name, bool fallback) {
    return OrElse(metadata.Boolean(Key(name)), fallback);
  };
  NYBBLE_ASSIGN_OR_RETURN(adds_bos_, flag("add_bos_token", defaults.add_bos));
  // Gemma 4 needs its BOS, but some of its files say that it takes none.
  if (HasArchitecture(metadata, "gemma4") && defaults.add_bos) adds_bos_ = true;
  NYBBLE_ASSIGN_OR_RETURN(adds_eos_, flag("add_eos_token", false));
  NYBBLE_ASSIGN_OR_RETURN(bos_, ReadToken(metadata, "bos_token_id", size(), defaults.bos));
  NYBBLE_ASSIGN_OR_RETURN(eos_, ReadToken(metadata, "eos_token_id", size(), defaults.eos));
  if ((adds_bos_ && !bos_) || (adds_eos_ && !eos_)) {
    return DataLoss("the tokenizer adds a%s token, but names none",
                    adds_bos_ && !bos_ ? " BOS" : "n EOS");
  }
  if (FindSpecial("<|return|>")) {
    for (const std::string_view spelling : kFrameSpellings) {
      if (const std::optional<Token> frame = FindSpecial(spelling)) shown_.push_back(*frame);
    }
  }
  return ReadEnds(metadata);
}

absl::Status Tokenizer::ReadEnds(const Metadata& metadata) {
  if (eos_) ends_.push_back(*eos_);
  for (const char* name : {"eot_token_id", "eom_token_id", "fim_pad_token_id", "fim_rep_token_id",
                           "fim_sep_token_id"}) {
    NYBBLE_ASSIGN_OR_RETURN(const std::optional<Token> end, ReadToken(metadata, name, size()));
    if (end) ends_.push_back(*end);
  }
  for (const std::string_view spelling : kEndSpellings) {
    const std::optional<Token> end = FindSpecial(spelling);
    // Where a turn ends in "<|return|>", "<|end|>" closes only one of its messages.
    if (!end || std::ranges::count(shown_, *end) != 0) continue;
    // Gemma ends with "<eos>", and has "</s>" among the tags of HTML that it adds.
    const bool is_html = spelling == "</s>" && vocabulary_->type(*end) == TokenType::kUserDefined &&
                         FindSpecial("<eos>");
    if (!is_html) ends_.push_back(*end);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Token>> Tokenizer::Encode(std::string_view text,
                                                     const EncodeOptions& options) const {
  return EncodeAround(text, options, [&](std::string_view rest) {
    return vocabulary_->MatchSpecial(rest, options.specials);
  });
}

absl::StatusOr<std::vector<Token>> Tokenizer::EncodePrompt(std::span<const TextPiece> pieces,
                                                           std::size_t most_tokens,
                                                           bool add_ends) const {
  struct Stretch {
    std::size_t end;
    bool is_template;
  };
  std::string text;
  std::vector<Stretch> stretches;
  for (const TextPiece& piece : pieces) {
    if (piece.text.empty()) continue;
    text += piece.text;
    if (!stretches.empty() && stretches.back().is_template == piece.is_template) {
      stretches.pop_back();
    }
    stretches.push_back({text.size(), piece.is_template});
  }
  auto stretch = stretches.begin();
  const auto match = [&](std::string_view rest) {
    const std::size_t at = text.size() - rest.size();
    while (stretch->end <= at) ++stretch;
    // Added tokens that are plain text may lie across pieces.
    const std::optional<Token> plain = vocabulary_->MatchSpecial(rest, Specials::kNone);
    if (!stretch->is_template) return plain;
    const std::size_t left = stretch->end - at;
    if (plain && vocabulary_->spelling(*plain).size() > left) return plain;
    return vocabulary_->MatchSpecial(rest.substr(0, left), Specials::kAll);
  };
  const std::size_t with_spare = std::max(most_tokens, most_tokens + 1);
  NYBBLE_ASSIGN_OR_RETURN(
      std::vector<Token> tokens,
      EncodeAround(text, {.add_ends = add_ends, .most_tokens = with_spare}, match));
  if (add_ends && adds_bos_ && tokens.size() > 1 && tokens[0] == tokens[1])
    tokens.erase(tokens.begin());
  if (add_ends && tokens.empty() && bos_) tokens = {*bos_};
  tokens.resize(std::min(tokens.size(), most_tokens));
  return tokens;
}

absl::StatusOr<std::vector<Token>> Tokenizer::EncodeAround(
    std::string_view text, const EncodeOptions& options,
    absl::FunctionRef<std::optional<Token>(std::string_view rest)> match) const {
  std::vector<Token> tokens;
  if (options.add_ends && adds_bos_) tokens.push_back(*bos_);
  bool strips_start = false;
  for (bool is_first = true; !text.empty() && tokens.size() < options.most_tokens;
       is_first = false) {
    std::size_t plain = 0;
    std::optional<Token> special;
    for (; plain < text.size(); ++plain) {
      special = match(text.substr(plain));
      if (special) break;
    }
    std::string_view before = text.substr(0, plain);
    if (strips_start) before = SkipWhiteSpace(before);
    if (special && strip_before_.contains(*special)) before = TrimWhiteSpace(before);
    if (!before.empty()) {
      NYBBLE_ASSIGN_OR_RETURN(const std::string stretch, normalizer_.Normalize(before, is_first));
      NYBBLE_RETURN_IF_ERROR(encoding_->Encode(stretch, options.most_tokens, tokens));
    }
    if (!special) break;
    tokens.push_back(*special);
    text.remove_prefix(plain + vocabulary_->spelling(*special).size());
    strips_start = strip_after_.contains(*special);
  }
  if (options.add_ends && adds_eos_) tokens.push_back(*eos_);
  tokens.resize(std::min(tokens.size(), options.most_tokens));
  return tokens;
}

std::string Tokenizer::Decode(Token token) const {
  if (token < 0 || token >= size()) return "";
  const std::string& spelling = vocabulary_->spelling(token);
  if (std::ranges::count(shown_, token) != 0) return spelling;
  switch (vocabulary_->type(token)) {
    case TokenType::kNormal:
      return encoding_->Decode(spelling);
    case TokenType::kUserDefined:
      return decodes_added_ ? encoding_->Decode(spelling) : spelling;
    case TokenType::kByte:
      return DecodeByte(spelling);
    default:
      return "";
  }
}

bool Tokenizer::IsEnd(Token token) const { return std::ranges::find(ends_, token) != ends_.end(); }

std::string Tokenizer::Spelling(Token token) const {
  return token >= 0 && token < size() ? vocabulary_->spelling(token) : "";
}

std::string_view Tokenizer::chat_template(std::string_view name) const {
  const auto found = chat_templates_.find(name);
  return found != chat_templates_.end() ? found->second : std::string_view();
}

bool Tokenizer::IsSpecial(Token token) const {
  const std::string spelling = Spelling(token);
  return FindSpecial(spelling) && !vocabulary_->Find(spelling);
}

}  // namespace nybble::models
