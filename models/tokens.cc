// What a `LanguageModel` tells chat templates and grammars of its tokens.

#include "base/status.h"
#include "models/language_model.h"

namespace nybble {

absl::StatusOr<std::vector<Token>> LanguageModel::TokenizeExactly(std::span<const TextPiece> pieces,
                                                                  std::size_t most_tokens) const {
  return CatchOutOfMemory(
      [&] { return state_->tokenizer->EncodePrompt(pieces, most_tokens, /*add_ends=*/false); });
}

absl::StatusOr<TokenInfo> LanguageModel::Describe(Token token) const {
  return CatchOutOfMemory([&]() -> absl::StatusOr<TokenInfo> {
    NYBBLE_RETURN_IF_ERROR(state_->model.CheckTokens({&token, 1}));
    const models::Tokenizer& tokenizer = *state_->tokenizer;
    return TokenInfo{.spelling = tokenizer.Spelling(token),
                     .bytes = tokenizer.Decode(token),
                     .is_special = tokenizer.IsSpecial(token),
                     .is_end = tokenizer.IsEnd(token)};
  });
}

std::optional<Token> LanguageModel::bos() const { return state_->tokenizer->bos(); }
std::optional<Token> LanguageModel::eos() const { return state_->tokenizer->eos(); }

std::string_view LanguageModel::chat_template(std::string_view name) const {
  return state_->tokenizer->chat_template(name);
}

}  // namespace nybble
